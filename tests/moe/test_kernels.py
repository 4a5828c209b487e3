"""What only the kernels have: their paths by scale group, their plans and their refusals."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import ShapeDtypeStruct as Shape

from jaxaclnn import Int4Weights, TpuGroupedMatmulTiles, grouped_matmul
from jaxaclnn.dispatch import KERNELS_NEED_JAX
from tests.backends import has_chip, kernel_params
from tests.moe.harness import TPU_TILES, assert_both_matmuls, each_kernel, sizes_for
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
    ("size", "groups"), [(32, 11), (64, 5), (96, 5), (128, 3), (256, 2), (384, 2), (640, 1)]
)
def test_scale_groups(backend, size, groups, rng):
    assert_both_matmuls(backend, rng, "int4", [5, 9], (17, size * groups, 24), groups, True)


@pytest.mark.parametrize("backend", kernel_params("tpu", replace(TPU_TILES, fuse_combine=False)))
def test_the_tpus_combine_outside_the_kernel(backend, rng):
    assert_both_matmuls(backend, rng, "int4", [40, 30], (75, 32, 24))


@pytest.mark.interpreted
@pytest.mark.parametrize("platform", ["tpu"])
@pytest.mark.parametrize("sizes", [[1, 0, 2], [150, 0, 20]], ids=["decode", "prefill"])
def test_default_tiles(platform, sizes, rng):
    name = f"pallas_{platform}" + ("" if has_chip(platform) else "_interpret")
    assert_both_matmuls(name, rng, "int4", sizes, (sum(sizes) + 3, 256, 72), 2)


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


def trace(implementation, k=256, groups=1, floats=False):
    packed = Int4Weights(Shape((2, k, 1), "i4"), Shape((2, groups, 8), "f4"))
    x, weights = (
        Shape((4, k), "f4" if floats else "i1"),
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
    ],
)
def test_invalid_tiles(tiles, name, value):
    with refused(name):
        tiles(**{name: value})
