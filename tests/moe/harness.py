"""The back ends of the shared suite, and the sizes at which each is put to the test."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxaclnn import (
    GpuGroupedMatmulTiles,
    Int4Weights,
    TpuGroupedMatmulTiles,
    grouped_matmul,
    grouped_matmul_finalize_routing,
)
from tests.ascend.harness import ASCEND
from tests.backends import is_interpreted, kernel_params
from tests.moe import oracle
from tests.moe.oracle import SMALL_TILES
from tests.support import TRANSFORMATIONS, assert_close, assert_transforms, f64

TPU_TILES = TpuGroupedMatmulTiles(rows=32, block_rows=64, depth=256, dot_depth=128)
GPU_TILES = GpuGroupedMatmulTiles(rows=16, depth=128, stages=2, blocks=3)

# A new back end joins the whole suite by joining one of these lists.
PORTABLE = [pytest.param(SMALL_TILES, id="xla"), pytest.param("reference", id="reference")]
KERNELS = [*kernel_params("tpu", TPU_TILES), *kernel_params("gpu", GPU_TILES)]

each_backend = pytest.mark.parametrize("backend", [*PORTABLE, *KERNELS, ASCEND])
each_float_backend = pytest.mark.parametrize("backend", PORTABLE)
each_kernel = pytest.mark.parametrize("backend", KERNELS)
# An interpreter cannot be exported; tests/compiled exports the kernels for their chips.
each_backend_and_transformation = pytest.mark.parametrize(
    ("backend", "transformation"),
    [
        pytest.param(*backend.values, name, id=f"{name}-{backend.id}", marks=backend.marks)
        for backend in [*PORTABLE, *KERNELS, ASCEND]
        for name in TRANSFORMATIONS
        if not (name == "export" and is_interpreted(*backend.values))
    ],
)


class Sizes(NamedTuple):
    m: int
    k: int  # which 2 and 3 divide
    n: int


def sizes_for(backend):
    """Sizes that span several of the back end's tiles and fit none."""
    if isinstance(backend, TpuGroupedMatmulTiles):
        return Sizes(139, 300, 1064)
    if isinstance(backend, GpuGroupedMatmulTiles):
        return Sizes(69, 384, 296)
    return Sizes(29, 192, 72) if backend == "ascend" else Sizes(29, 18, 40)


def small_weights(backend, k, n, groups):
    """k, n and the number of scale groups, or the least that CANN takes."""
    return (192, 72, 1) if backend == "ascend" else (k, n, groups)


def fitted(backend, x, weights):
    """A tiny call as it is, or for CANN with zeros along k and its 8 columns repeated."""
    if backend != "ascend":
        return x, weights
    spare = 192 - weights.shape[1]
    words = np.pad(np.tile(weights.packed, 9), ((0, 0), (0, spare), (0, 0)))
    return np.pad(np.int8(x), ((0, 0), (0, spare))), Int4Weights(words, np.tile(weights.scale, 9))


def tolerance(backend):
    """CANN rounds partial products to float16."""
    return 2e-3 if backend == "ascend" else 1e-5


def on_any_routing(backend):
    """Calls `check(sizes, rng)` with the sizes of four groups, which may total more than m."""
    m = sizes_for(backend).m
    count = 1 if is_interpreted(backend) else settings.default.max_examples

    def run(check):
        @settings(max_examples=count)
        @example([m // 4, 0, m // 2 + 3, 1], 0)
        @example([-1, 2, m // 2, m], 1)
        @given(st.lists(st.integers(-1, m * 4 // 9), min_size=4, max_size=4), st.integers(0, 999))
        def drawn(sizes, seed):
            check(sizes, np.random.default_rng(seed))

        drawn()

    return run


def assert_transforms_on(backend, transformation, *case):
    """`assert_transforms`. The GPU interpreter's threads see x64 only if it is on for all."""
    was_on = jax.config.jax_enable_x64
    if transformation == "x64" and is_interpreted(backend):
        jax.config.update("jax_enable_x64", True)
    try:
        assert_transforms(transformation, *case, tolerance(backend))
    finally:
        jax.config.update("jax_enable_x64", was_on)


def assert_both_matmuls(backend, rng, kind, sizes, shape, groups=1, offset=False):
    """Checks random calls of both native functions, with every argument given."""
    m, k, n = shape
    weights, real = oracle.draw_weights(rng, kind, (len(sizes), k, n), groups, offset)
    x = oracle.draw_rows(rng, kind, (m, k))
    index, x_scale, routing_weights = oracle.draw_routing(rng, sizes, m, 7)
    shared = rng.standard_normal((3, n)).astype(jnp.bfloat16)

    plain = grouped_matmul(x, weights, sizes, x_scale=x_scale, implementation=backend)
    assert_close(plain, oracle.matmul(x, real, sizes, x_scale), tolerance(backend))
    assert not np.asarray(plain)[np.isnan(x_scale)].any()

    want = oracle.finalize(x, real, sizes, index, 7, x_scale, routing_weights)
    want[2:5] += 0.5 * f64(shared)
    options = {"x_scale": x_scale, "routing_weights": routing_weights, "implementation": backend}
    options |= {"shared": shared, "shared_weight": 0.5, "shared_offset": 2}
    got = grouped_matmul_finalize_routing(x, weights, sizes, index, num_rows=7, **options)
    assert got.dtype == np.float32
    assert_close(got, want, tolerance(backend))
