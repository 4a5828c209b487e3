"""What holds on the CPU back end alone. tests/cpu varies the number of threads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaclnn import paged_attention, varlen_attention
from tests.attention import pages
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


SINKS, SLOPES = np.linspace(-1, 1, 8, dtype="f4"), np.linspace(0.01, 0.1, 8, dtype="f4")


@pytest.mark.parametrize("backend", cpu_params())
@pytest.mark.parametrize(
    ("dtype", "heads", "options"),
    [
        ("float32", (2, 2), {}),
        ("float32", (2, 2), {"local_window_size": (5, 0), "sinks": SINKS[:2]}),
        ("float32", (3, 1), {"local_window_size": (128, 0), "logit_softcap": 3.0}),
        ("float16", (4, 2), {"local_window_size": (37, 0), "alibi_slopes": SLOPES[:4]}),
        ("bfloat16", (8, 1), {"local_window_size": (70, 0), "sinks": SINKS}),
    ],
)
def test_a_rows_bits_depend_on_no_later_token(backend, dtype, heads, options, rng):
    """Each beginning of a sequence lies between two others, and before padding."""
    options = options | {"is_causal": True, "return_lse": True, "implementation": backend}
    attend = jax.jit(lambda *call: varlen_attention(*call, **options))
    sizes = {"heads": heads, "widths": (33, 41), "dtype": jnp.dtype(dtype)}
    own, others = draw(rng, [270], **sizes)[:3], draw(rng, [330], rows=(340, 340), **sizes)[:3]
    whole = [np.asarray(x) for x in attend(*own, offsets([270]))]
    for length in (*range(1, 70), *range(120, 140), *range(250, 270)):
        first = length % 23
        rows, packed = slice(first, first + length), [x.copy() for x in others]
        for x, part in zip(packed, own, strict=True):
            x[rows] = part[:length]
        got = attend(*packed, offsets([first, length, 30]))
        assert_same_bits([np.asarray(x)[rows] for x in got], [x[:length] for x in whole])


@pytest.mark.parametrize("backend", cpu_params())
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_paged_sequences_bits_depend_on_neither_batch_nor_pages(backend, dtype, rng):
    options = {"local_window_size": (300, 0), "alibi_slopes": SLOPES[:6], "sinks": SINKS[:6]}
    options |= {"return_lse": True, "implementation": backend}
    attend = jax.jit(lambda *call: paged_attention(*call, **options))
    sizes = {"heads": (6, 2), "widths": (33, 64), "dtype": jnp.dtype(dtype)}
    case = pages.draw(rng, [1, 50, 1, 2], [530, 390, 7, 129], 16, rows=60, most=34, **sizes)
    q, keys, values, table, cu, lengths = case.call
    together, order = attend(*case.call), rng.permutation(len(keys))
    for number, length in enumerate(lengths):
        rows, moved = slice(*cu[number : number + 2]), np.argsort(order).take(table, mode="clip")
        call = q[rows], keys[order], values[order], moved[number][None]
        alone = attend(*call, offsets([len(q[rows])]), length[None])
        assert_same_bits(alone, tuple(np.asarray(x)[rows] for x in together))
