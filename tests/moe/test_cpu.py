"""What holds on the CPU back end alone. tests/cpu varies the number of threads."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from jaxaclnn import grouped_matmul_finalize_routing
from tests.backends import cpu_params
from tests.moe.oracle import FORMATS, draw_rows, draw_weights
from tests.support import assert_same_bits

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize("backend", cpu_params())
@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        *((kind, kind) for kind in ("int4", "int8", "mxfp4", "nvfp4", np.float32, jnp.bfloat16)),
        *itertools.product(FORMATS, (np.float32, jnp.bfloat16)),
    ],
)
def test_a_tokens_bits_do_not_depend_on_the_batch(backend, kind, rows, rng):
    """An expert with few rows and one with many take different loops."""
    tokens, experts, k = 230, 3, 384
    weights, _ = draw_weights(rng, kind, (experts, k, 296), groups=3, offset=True)
    x = draw_rows(rng, rows, (tokens, k))
    x_scale, routing_weights = rng.standard_normal((2, experts, tokens), "f4")

    def first(count):
        """The first `count` tokens, each sent to every expert."""
        index = np.tile(np.arange(count), experts)
        options = {"x_scale": x_scale[:, :count].ravel(), "implementation": backend}
        options |= {"routing_weights": routing_weights[:, :count].ravel(), "num_rows": count}
        return grouped_matmul_finalize_routing(
            x[index], weights, [count] * experts, index, **options
        )

    together = np.asarray(first(tokens))
    for count in (1, 5, 20):
        assert_same_bits(first(count), together[:count])
