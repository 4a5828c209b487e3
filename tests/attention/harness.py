"""Runs attention forward and backward on each back end."""

import functools

import jax
import numpy as np
import pytest

from jaxaclnn import AttentionTiles, varlen_attention

SMALL_TILES = AttentionTiles(((8, 8), (3, 5)), overhead=1)

# A new back end joins the whole suite by joining this list.
each_backend = pytest.mark.parametrize(
    "backend", [pytest.param(SMALL_TILES, id="xla"), "reference"]
)


@functools.cache
def _compiled(options):
    def step(q, k, v, dy, offsets, arrays):
        def forward(q, k, v):
            return varlen_attention(q, k, v, *offsets, return_lse=True, **arrays, **dict(options))

        out, pull_back, lse = jax.vjp(forward, q, k, v, has_aux=True)
        return out, lse, *pull_back(dy)

    return jax.jit(step)


def run(backend, q, k, v, dy, *offsets, **options):
    """(out, lse, dq, dk, dv) with traced offsets, compiled once for each set of options."""
    arrays = {name: x for name, x in options.items() if hasattr(x, "shape")}
    static = tuple((name, x) for name, x in options.items() if name not in arrays)
    step = _compiled((*static, ("implementation", backend)))
    return tuple(map(np.asarray, step(q, k, v, dy, tuple(map(np.asarray, offsets)), arrays)))


def expected(result):
    return result.out, result.lse, result.dq, result.dk, result.dv


def column(values):
    return np.asarray(values, np.float32).reshape(-1, 1, 1)


def flat_ramp(queries, keys=None):
    """Zero queries, so that each row is the mean of the key numbers that it sees."""
    keys = queries if keys is None else keys
    return column([0] * queries), column([0] * keys), column(range(keys)), column([1] * queries)
