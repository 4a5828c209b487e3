"""The ranges and steps that drive the TPU kernels, against a dense mask, and their tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxaclnn import TpuAttentionTiles
from jaxaclnn.attention.formula.ranges import key_ranges, transposed
from jaxaclnn.attention.problem import Band, Problem
from jaxaclnn.attention.tpu import stream
from tests.attention.oracle import offsets
from tests.support import refused

LENGTHS = st.lists(st.integers(0, 300), min_size=3, max_size=3)
TOTAL, TILE = 1024, 256


@jax.jit(static_argnums=0)
def plan(band, cu_q, cu_kv):
    ranges = key_ranges(Problem(cu_q, cu_kv, 1.0, band), TOTAL)
    both = ranges, transposed(ranges, TOTAL)
    return [(x, stream.runs(x, TILE, TILE)) for x in both]


@pytest.mark.parametrize("band", [Band(), Band(None, 0, True), Band(40, 7), Band(90, -5, True)])
@given(q_lengths=LENGTHS, kv_lengths=LENGTHS)
def test_steps_cover_what_is_seen_and_little_else(band, q_lengths, kv_lengths):
    cu_q, cu_kv, seen = offsets(q_lengths), offsets(kv_lengths), np.zeros((TOTAL, TOTAL), bool)
    for b, (rows, keys) in enumerate(zip(q_lengths, kv_lengths, strict=True)):
        i, j = np.ogrid[:rows, :keys]
        ahead = j - i - (keys - rows) * band.bottom_right
        before, after = (TOTAL if side is None else side for side in (band.before, band.after))
        seen[cu_q[b] : cu_q[b + 1], cu_kv[b] : cu_kv[b + 1]] = (-before <= ahead) & (ahead <= after)

    plans = jax.tree.map(np.asarray, plan(band, jnp.asarray(cu_q), jnp.asarray(cu_kv)))
    for mask, (ranges, runs) in zip((seen, seen.T), plans, strict=True):
        other = np.arange(TOTAL)
        inside = (other >= ranges.start[:, None]) & (other < ranges.stop[:, None])
        np.testing.assert_array_equal(inside, mask)
        for tile, part in enumerate(np.split(mask, TOTAL // TILE)):
            (needed,) = np.nonzero(part.any(0))
            starts = runs.first[tile] + TILE * np.arange(runs.steps[tile])
            assert bool(starts.size) == bool(needed.size)
            if needed.size:
                assert 0 <= needed[0] - starts[0] < 128 and 0 <= needed[-1] - starts[-1] < TILE
            for start in starts:
                whole = part[:, start : start + TILE].sum() == TILE * TILE
                assert runs.covers(tile, start, TILE) == whole


@pytest.mark.parametrize(
    ("name", "value"),
    [("forward", (128, 100)), ("backward", (4096, 128)), ("forward", 128), ("backward_heads", 0)],
)
def test_tiles_that_a_tpu_cannot_take(name, value):
    with refused(name):
        TpuAttentionTiles(**{name: value})
