"""Runs attention forward and backward on each back end."""

import functools
from typing import NamedTuple

import jax
import numpy as np
import pytest

from jaxaclnn import (
    AmpereAttentionTiles,
    AttentionTiles,
    GpuAttentionTiles,
    TpuAttentionTiles,
    varlen_attention,
)
from tests.ascend.harness import ASCEND
from tests.attention import oracle
from tests.backends import cpu_params, each, each_with_transformation, is_for_gpu, kernel_params
from tests.support import assert_trees_close

SMALL_TILES = AttentionTiles(((8, 8), (3, 5)), overhead=1)

BACKENDS = [
    pytest.param(SMALL_TILES, id="xla"),
    pytest.param("reference", id="reference"),
    *cpu_params(),
    ASCEND,
    *kernel_params("tpu", TpuAttentionTiles((128, 128), (128, 128))),
    *kernel_params("gpu", GpuAttentionTiles(128, 128, 64, stages=2, blocks=2)),
    *kernel_params("ampere", AmpereAttentionTiles((128, 64), (128, 64), (64, 64))),
]


class Traits(NamedTuple):
    """How a test adapts to a back end."""

    dtype: str = "float32"  # the most precise that it takes
    tolerance: float = 1e-5
    low_types: tuple = ("float16", "bfloat16")
    stretch: int = 1  # what makes a length of 10 span more than a tile
    tables: bool = True  # whether it takes dense masks, biases and drop masks
    largest_head: int = 2**31
    dropout: float = 0.2  # for tests that are about something else

    def draw(self, rng, *lengths, **options):
        return oracle.draw(rng, *lengths, **{"dtype": self.dtype} | options)

    def cast(self, *arrays):
        return tuple(x.astype(self.dtype) for x in arrays)

    def longer(self, sizes):
        return [self.stretch * int(size) for size in sizes]

    def assert_close(self, got, want):
        if not isinstance(got, tuple | list):
            got, want = [got], [np.asanyarray(want)]
        assert_trees_close(got, want, self.tolerance)


def traits(backend):
    if isinstance(backend, TpuAttentionTiles):
        return Traits(low_types=("bfloat16",), stretch=13, tables=False, largest_head=256)
    if is_for_gpu(backend):
        return Traits("float16", 2e-3, stretch=13, tables=False, largest_head=256)
    if backend == "cpu":
        return Traits(stretch=13)
    if backend == "ascend":
        return Traits(largest_head=768, dropout=0.0)
    return Traits()


each_backend = each(BACKENDS)
each_backend_and_transformation = each_with_transformation(BACKENDS)
each_backend_with_tables = each(BACKENDS, lambda backend: traits(backend).tables)


@functools.cache
def _compiled(options):
    def step(q, k, v, dy, offsets, arrays):
        def forward(q, k, v):
            return varlen_attention(q, k, v, *offsets, return_lse=True, **arrays, **dict(options))

        out, pull_back, lse = jax.vjp(forward, q, k, v, has_aux=True)
        return out, lse, *pull_back(dy)

    return jax.jit(step)


def _is_traced(option):
    return any(hasattr(leaf, "shape") for leaf in jax.tree.leaves(option))


def run(backend, q, k, v, dy, *offsets, **options):
    """(out, lse, dq, dk, dv) with traced offsets, compiled once for each set of options."""
    arrays = {name: x for name, x in options.items() if _is_traced(x)}
    static = tuple((name, x) for name, x in options.items() if name not in arrays)
    step = _compiled((*static, ("implementation", backend)))
    return tuple(map(np.asarray, step(q, k, v, dy, tuple(map(np.asarray, offsets)), arrays)))


def expected(result):
    return result.out, result.lse, result.dq, result.dk, result.dv


def column(values):
    return np.asarray(values, np.float32).reshape(-1, 1, 1)


def flat_ramp(backend, queries, keys=None):
    """Zero queries, so that each row is the mean of the key numbers that it sees."""
    keys = queries if keys is None else keys
    arrays = [0] * queries, [0] * keys, range(keys), [1] * queries
    return traits(backend).cast(*map(column, arrays))
