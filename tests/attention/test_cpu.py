"""What holds on the CPU back end alone. tests/cpu varies the number of threads."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxaclnn import varlen_attention
from tests.attention.oracle import draw, offsets
from tests.backends import cpu_params
from tests.support import assert_same_bits

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize("backend", cpu_params())
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {"is_causal": True, "alibi_slopes": np.float32([0.1, 0.01] * 3)}),
        ("bfloat16", {"local_window_size": (150, 7), "sinks": np.ones(6, "f4")}),
    ],
)
def test_a_sequences_bits_do_not_depend_on_the_batch(backend, dtype, options, rng):
    lengths, options = [37, 301, 1, 0, 530], options | {"return_lse": True}
    *arrays, _ = draw(rng, lengths, heads=(6, 2), widths=(40, 24), dtype=jnp.dtype(dtype))
    cu = offsets(lengths)
    together = varlen_attention(*arrays, cu, **options, implementation=backend)
    for number in (1, 2):
        rows = slice(cu[number], cu[number + 1])
        own = (x[rows] for x in arrays)
        alone = varlen_attention(*own, [0, lengths[number]], **options, implementation=backend)
        assert_same_bits(alone, tuple(np.asarray(x)[rows] for x in together))
