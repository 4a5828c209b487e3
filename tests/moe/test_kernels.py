"""What only the kernels have: their paths by scale group, their plans and their refusals."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import ShapeDtypeStruct as Shape

from jaxaclnn import (
    GpuGroupedMatmulTiles,
    Int4Weights,
    Int8Weights,
    TpuGroupedMatmulTiles,
    chips,
    grouped_matmul,
)
from jaxaclnn.dispatch import KERNELS_NEED_JAX
from jaxaclnn.moe.gpu import tiles as gpu
from jaxaclnn.moe.problem import Problem
from jaxaclnn.moe.tpu import tiles as tpu
from tests.backends import has_chip, kernel_params
from tests.moe.harness import GPU_TILES, TPU_TILES, assert_both_matmuls, each_kernel, sizes_for
from tests.support import refused

needs_kernels = pytest.mark.skipif(
    jax.__version_info__ < KERNELS_NEED_JAX, reason="this jax is refused before anything else"
)


@each_kernel
@pytest.mark.sampled
def test_several_tiles_along_every_axis(backend, rng):
    shape = sizes_for(backend)
    assert_both_matmuls(backend, rng, "int4", [3, 0, shape.m // 2], shape)


@each_kernel
@pytest.mark.parametrize(
    ("size", "groups"),
    [(32, 11), (64, 5), (192, 3), (128, 3), (256, 2), (384, 2), (640, 1), (768, 1)],
)
def test_scale_groups(backend, size, groups, rng):
    assert_both_matmuls(backend, rng, "int4", [5, 9], (17, size * groups, 24), groups, True)


@pytest.mark.parametrize("backend", kernel_params("tpu", replace(TPU_TILES, fuse_combine=False)))
def test_the_tpus_combine_outside_the_kernel(backend, rng):
    assert_both_matmuls(backend, rng, "int4", [40, 30], (75, 32, 24))


@pytest.mark.parametrize("backend", kernel_params("tpu", TPU_TILES))
def test_the_tpus_scale_groups_that_straddle_registers(backend, rng):
    assert_both_matmuls(backend, rng, "int4", [5, 9], (17, 96 * 9, 24), 9, True)


@pytest.mark.parametrize("backend", kernel_params("gpu", replace(GPU_TILES, split="columns")))
@pytest.mark.parametrize(("kind", "k", "groups"), [("int4", 301, 1), ("int8", 192, 3)])
def test_the_gpus_warpgroups_side_by_side(backend, kind, k, groups, rng):
    assert_both_matmuls(backend, rng, kind, [3, 0, 21], (27, k, 808), groups, True)


@pytest.mark.interpreted
@pytest.mark.parametrize("platform", ["tpu", "gpu"])
@pytest.mark.parametrize("sizes", [[1, 0, 2], [150, 0, 20]], ids=["decode", "prefill"])
def test_default_tiles(platform, sizes, rng):
    shape = sum(sizes) + 3, 256, 72
    backend = f"pallas_{platform}" + ("" if has_chip(platform) else "_interpret")
    assert_both_matmuls(backend, rng, "int4", sizes, shape, 2)


@needs_kernels
@given(st.lists(st.sampled_from([0, 0, 1, 31, 32, 70]), min_size=5, max_size=5))
def test_the_tpu_visits_each_row_once_and_no_empty_expert(sizes):
    from jaxaclnn.moe.tpu.kernel import plan_visits

    offsets = np.minimum(np.cumsum([0, *sizes]), 150).astype("i4")
    visits, working, total = jax.device_get(
        jax.jit(plan_visits, static_argnums=(1, 2))(offsets, 150, 32)
    )
    steps = list(zip(*visits, strict=True))[:total]
    walked = [(e, 32 * block + i) for e, block, start, stop in steps for i in range(start, stop)]
    assert walked == [(e, row) for e in range(5) for row in range(offsets[e], offsets[e + 1])]
    assert set(visits.block[:total]) == set(range(5))
    assert working == sum(start < stop for *_, start, stop in steps)
    assert working == 0 or np.diff(offsets)[visits.expert].all()


@needs_kernels
@given(st.lists(st.sampled_from([0, 0, 1, 7, 16, 41]), min_size=5, max_size=5))
def test_the_gpus_tiles_hold_each_row_once_and_no_empty_expert(sizes):
    from jaxaclnn.moe.gpu.kernel import plan_tiles

    offsets = np.minimum(np.cumsum([0, *sizes]), 90).astype("i4")
    row_tiles, (count, _) = jax.device_get(
        jax.jit(plan_tiles, static_argnums=(1, 2))(offsets, 90, 16)
    )
    held = [
        [(e, row) for row in range(max(top, start), min(top + 16, stop))]
        for e, top, start, stop in row_tiles[:count]
    ]
    assert len(held) == count and all(held) and not (row_tiles[:, 1] % 8).any()
    rows = [(e, row) for e in range(5) for row in range(offsets[e], offsets[e + 1])]
    assert [pair for tile in held for pair in tile] == rows


@pytest.mark.parametrize("kind", [Int4Weights, Int8Weights])
def test_default_tiles_are_never_refused(kind):
    sizes = itertools.product((1, 50, 100, 300, 9000), (32, 64, 128, 192, 256, 1536))
    for (m, size), has_bias, has_offset in itertools.product(sizes, (False, True), (False, True)):
        scale = Shape((8, 1536 // size, 2048), "f4")
        weights = kind(Shape((8, 1536, 2048), "i1"), scale, scale if has_offset else None)
        problem = Problem(Shape((m, 1536), "i1"), weights, None, bias=scale if has_bias else None)
        assert gpu.misfit(problem, gpu.default_tiles(chips.H100, problem)) is None
        assert tpu.refusal(chips.Chip("TPU7x"), problem) is None


def trace(implementation, m=4, k=256, groups=1, floats=False):
    packed = Int4Weights(Shape((2, k, 1), "i4"), Shape((2, groups, 8), "f4"))
    x, weights = (
        Shape((m, k), "f4" if floats else "i1"),
        Shape((2, k, 8), "f4") if floats else packed,
    )
    jax.eval_shape(
        lambda *xw: grouped_matmul(*xw, [1, 3], implementation=implementation), x, weights
    )


@needs_kernels
@pytest.mark.parametrize(
    ("implementation", "call", "reason"),
    [
        ("pallas_tpu_interpret", {"floats": True}, "not floats"),
        ("pallas_tpu_interpret", {"groups": 64}, "64 scale groups of 4 rows"),
        ("pallas_tpu_interpret", {"k": 2**18, "groups": 4}, "VMEM"),
        (TpuGroupedMatmulTiles(block_rows=2**15, interpret=True), {}, "VMEM"),
        ("pallas_gpu_interpret", {"floats": True}, "not floats"),
        ("pallas_gpu_interpret", {"groups": 16}, "scale groups of 16 rows"),
        ("pallas_gpu_interpret", {"m": 2**23}, "32-bit offsets"),
        (GpuGroupedMatmulTiles(stages=16, interpret=True), {}, "shared memory"),
        (GpuGroupedMatmulTiles(rows=64, interpret=True), {"groups": 2}, "registers"),
        (GpuGroupedMatmulTiles(rows=40, interpret=True), {}, "come in 16s"),
    ],
)
def test_refusals(implementation, call, reason):
    with pytest.raises(NotImplementedError, match=reason):
        trace(implementation, **call)


@pytest.mark.parametrize(
    ("tiles", "name", "value"),
    [
        (TpuGroupedMatmulTiles, "rows", 48),
        (TpuGroupedMatmulTiles, "block_rows", 64),
        (TpuGroupedMatmulTiles, "depth", 0),
        (TpuGroupedMatmulTiles, "fuse_combine", "yes"),
        (GpuGroupedMatmulTiles, "rows", 12),
        (GpuGroupedMatmulTiles, "split", "depth"),
        (GpuGroupedMatmulTiles, "depth", 96),
        (GpuGroupedMatmulTiles, "stages", 1),
        (GpuGroupedMatmulTiles, "blocks", 0),
    ],
)
def test_invalid_tiles(tiles, name, value):
    with refused(name):
        tiles(**{name: value})
