"""What only the kernels have: their paths by scale group, their plans and their refusals."""

import functools
import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import ShapeDtypeStruct as Shape

from benchmarks.static.formats import FORMATS, Experts
from jaxaclnn import (
    AclnnError,
    AmpereGroupedMatmulTiles,
    Fp4Weights,
    GpuGroupedMatmulTiles,
    Int4Weights,
    Int8Weights,
    TpuGroupedMatmulTiles,
    grouped_matmul,
)
from jaxaclnn.core import compat
from jaxaclnn.dispatch import chips
from jaxaclnn.moe.ampere import tiles as ampere
from jaxaclnn.moe.hopper.backend import FORWARD as HOPPER_FORWARD
from jaxaclnn.moe.hopper.tiles import default_tiles, tile_refusal
from jaxaclnn.moe.problem import Problem
from jaxaclnn.moe.tpu.backend import FORWARD as TPU_FORWARD
from jaxaclnn.moe.weights import described
from tests.backends import has_chip, kernel_params
from tests.moe import oracle
from tests.moe.harness import (
    AMPERE_TILES,
    GPU_TILES,
    TPU_TILES,
    assert_both_matmuls,
    each_kernel,
    traits,
    wanted_gradients,
)
from tests.moe.oracle import draw_rows, draw_weights
from tests.moe.test_formats import assert_both_passes
from tests.support import assert_close, assert_trees_close, refused

needs_kernels = pytest.mark.skipif(
    not compat.HAS_KERNELS, reason="this jax is refused before anything else"
)


@each_kernel
@pytest.mark.sampled
def test_several_tiles_along_every_axis(backend, rng):
    shape = traits(backend).sizes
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


@each_kernel
@pytest.mark.sampled
def test_bfloat16_experts_of_several_steps(backend, rng):
    k, n = (1032, 1064) if isinstance(backend, TpuGroupedMatmulTiles) else (136, 296)
    assert_float_experts(backend, rng, jnp.bfloat16, k, n)


@pytest.mark.parametrize("backend", kernel_params("gpu", replace(GPU_TILES, split="columns")))
def test_the_gpus_float16_experts_with_warpgroups_side_by_side(backend, rng):
    assert_float_experts(backend, rng, jnp.float16, 136, 296)


@pytest.mark.parametrize("backend", kernel_params("ampere", AmpereGroupedMatmulTiles(128, 64, 2)))
def test_float16_experts_with_two_warps_along_the_rows(backend, rng):
    assert_float_experts(backend, rng, jnp.float16, 131, 141)


def assert_float_experts(backend, rng, dtype, k, n):
    """Whole and partial tiles, an empty expert, and NaN in a neighbour's rows and the padding."""
    sizes, ones = [3, 205, 0, 6], np.ones(219)
    (weights, real), x = draw_weights(rng, dtype, (4, k, n)), draw_rows(rng, dtype, (219, k))
    d_out = rng.standard_normal((219, n)).astype("f4")
    for array in (x, d_out):
        array[:3] = array[214:] = np.nan
    multiply = functools.partial(grouped_matmul, implementation=backend)

    out, pull_back = jax.vjp(lambda *xw: multiply(*xw, sizes), x, weights)
    assert_close(out, oracle.matmul(x, real, sizes))
    want = wanted_gradients(dtype, x, real, sizes, np.arange(219), ones, ones, d_out)
    d_x, d_weights = pull_back(d_out)
    assert_trees_close([d_x, d_weights], want[:2])
    assert not d_weights[2].any() and not d_x[214:].any()


@pytest.mark.parametrize(
    "backend", [*kernel_params("gpu", GPU_TILES), *kernel_params("ampere", AMPERE_TILES)]
)
@pytest.mark.parametrize(
    ("kind", "n"), [pytest.param("int8", 600, marks=pytest.mark.sampled), (jnp.bfloat16, 570)]
)
def test_the_gpus_combine_in_panels(backend, kind, n, rng, monkeypatch):
    from jaxaclnn.moe.gpu import combine, products

    widths, sum_panel = [], combine.sum_panel
    monkeypatch.setattr(products, "SMALL_SCRATCH", 0)
    monkeypatch.setattr(
        combine, "sum_panel", lambda rows, *x: (widths.append(rows.shape[1]), sum_panel(rows, *x))
    )
    assert_both_matmuls(backend, rng, kind, [4, 0, 7], (13, 64, n))
    assert widths == [256, 128]  # the second panel is like the first, and is not traced again


@pytest.mark.stand_in("interpreter")
@pytest.mark.parametrize("platform", ["tpu", "gpu", "ampere"])
@pytest.mark.parametrize("sizes", [[1, 0, 2], [150, 0, 20]], ids=["decode", "prefill"])
def test_default_tiles(platform, sizes, rng):
    shape = sum(sizes) + 3, 256, 72
    backend = f"pallas_{platform}" + ("" if has_chip(platform) else "_interpret")
    assert_both_matmuls(backend, rng, "int4", sizes, shape, 2)


@pytest.mark.stand_in("interpreter")
@pytest.mark.parametrize("platform", ["gpu", "ampere"])
@pytest.mark.parametrize("sizes", [[1, 0, 2], [150, 0, 20]], ids=["decode", "prefill"])
def test_default_tiles_for_decoded_weights(platform, sizes, rng):
    backend = f"pallas_{platform}" + ("" if has_chip(platform) else "_interpret")
    assert_both_matmuls(backend, rng, "mxfp4", sizes, (sum(sizes) + 3, 160, 72))


@needs_kernels
@given(st.lists(st.sampled_from([0, 0, 1, 31, 32, 70]), min_size=5, max_size=5))
def test_the_tpu_visits_each_row_once_and_no_empty_expert(sizes):
    from jaxaclnn.moe.tpu.passes import plan_visits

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
@given(st.lists(st.sampled_from([0, 0, 1, 31, 32, 70]), min_size=5, max_size=5))
def test_the_tpus_weight_gradient_visits_each_row_once_and_every_expert(sizes):
    from jaxaclnn.moe.tpu.gradient import plan_every_expert

    offsets = np.minimum(np.cumsum([0, *sizes]), 160).astype("i4")
    visits = jax.device_get(jax.jit(plan_every_expert, static_argnums=(1, 2))(offsets, 160, 32))
    steps = zip(*visits, strict=True)
    walked = [(e, 32 * block + i) for e, block, start, stop in steps for i in range(start, stop)]
    assert walked == [(e, row) for e in range(5) for row in range(offsets[e], offsets[e + 1])]
    assert [e for e, _ in itertools.groupby(visits.expert)] == list(range(5))
    assert set(visits.block) <= set(range(5))


@needs_kernels
@given(st.lists(st.sampled_from([0, 0, 1, 7, 16, 41]), min_size=5, max_size=5))
def test_the_gpus_tiles_hold_each_row_once_and_no_empty_expert(sizes):
    from jaxaclnn.moe.gpu.schedule import plan_tiles

    offsets = np.minimum(np.cumsum([0, *sizes]), 90).astype("i4")
    row_tiles, (*_, count), *_ = jax.device_get(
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
        weights = described(
            kind(Shape((8, 1536, 2048), "i1"), scale, scale if has_offset else None)
        )
        problem = Problem(Shape((m, 1536), "i1"), weights, None, bias=scale if has_bias else None)
        assert tile_refusal(default_tiles(chips.H100, problem), chips.H100, problem) is None
        for chip in (chips.A100, chips.Chip("NVIDIA L4")):
            assert ampere.tile_refusal(ampere.default_tiles(chip, problem), chip, problem) is None
        assert TPU_FORWARD.refusal(chips.Chip("TPU7x"), problem) is None


@pytest.mark.parametrize("name", FORMATS)
def test_default_tiles_for_decoding_are_never_refused(name):
    format_ = FORMATS[name]
    sizes = {format_.group_size, *[16, 128] * (format_.kind is not Fp4Weights)}
    for size, m, transposed in itertools.product(sizes, (1, 50, 100, 300, 9000), (False, True)):
        shapes = format_._replace(group_size=size).shapes(Experts(8, 1536, 1536))
        x, weights = Shape((m, 1536), jnp.bfloat16), jax.eval_shape(described, shapes)
        problem = Problem(x, weights, None, transposed=transposed)
        assert HOPPER_FORWARD.refusal(chips.H100, problem) is None
        assert tile_refusal(default_tiles(chips.H100, problem), chips.H100, problem) is None
        for chip in (chips.A100, chips.Chip("NVIDIA L4")):
            assert ampere.tile_refusal(ampere.default_tiles(chip, problem), chip, problem) is None


@pytest.mark.parametrize(
    "backend",
    [
        *kernel_params("gpu", replace(GPU_TILES, split="columns", depth=64)),
        *kernel_params("ampere", replace(AMPERE_TILES, depth=64)),
    ],
)
@pytest.mark.parametrize(
    ("kind", "shape", "groups"),
    [("int4", (512, 600), 2), ("int8", (192, 40), 3), ("int4", (48, 8), 3), ("int8", (1, 1), 1)],
)
def test_decoding_in_short_stages(backend, kind, shape, groups, rng):
    weights = draw_weights(rng, kind, (5, *shape), groups, True)
    assert_both_passes(backend, jnp.dtype(jnp.bfloat16), rng, *weights)


def trace(implementation, m=4, k=256, groups=1, floats=False, rows="i1"):
    packed = Int4Weights(Shape((2, k, 1), "i4"), Shape((2, groups, 8), "f4"))
    x, weights = (
        Shape((m, k), "f4" if floats else rows),
        Shape((2, k, 8), "f4") if floats else packed,
    )
    jax.eval_shape(
        lambda *xw: grouped_matmul(*xw, [1, 3], implementation=implementation), x, weights
    )


@needs_kernels
@pytest.mark.parametrize(
    ("implementation", "call", "reason"),
    [
        ("pallas_tpu_interpret", {"floats": True}, "not float32 and float32"),
        ("pallas_tpu_interpret", {"groups": 64}, "64 scale groups of 4 rows"),
        ("pallas_tpu_interpret", {"k": 2**18, "groups": 4}, "VMEM"),
        (TpuGroupedMatmulTiles(block_rows=2**15, interpret=True), {}, "VMEM"),
        ("pallas_gpu_interpret", {"floats": True}, "not float32 and float32"),
        ("pallas_gpu_interpret", {"groups": 16}, "scale groups of 16 rows"),
        ("pallas_gpu_interpret", {"rows": "f2"}, "must be that, not float16"),
        ("pallas_gpu_interpret", {"rows": jnp.bfloat16, "k": 384, "groups": 2}, "of 192 rows"),
        (GpuGroupedMatmulTiles(rows=88, interpret=True), {"rows": jnp.bfloat16}, "registers"),
        (GpuGroupedMatmulTiles(stages=8, interpret=True), {"rows": jnp.bfloat16}, "shared memory"),
        ("pallas_ampere_interpret", {"rows": "f4"}, "must be that, not float32"),
        ("pallas_gpu_interpret", {"m": 2**23}, "32-bit offsets"),
        (GpuGroupedMatmulTiles(stages=16, interpret=True), {}, "shared memory"),
        (GpuGroupedMatmulTiles(rows=64, interpret=True), {"groups": 2}, "registers"),
        (GpuGroupedMatmulTiles(rows=40, interpret=True), {}, "come in 16s"),
        ("pallas_ampere_interpret", {"groups": 16}, "scale groups of 16 rows"),
        (AmpereGroupedMatmulTiles(depth=256, stages=8, interpret=True), {}, "shared memory"),
        (AmpereGroupedMatmulTiles(rows=64, interpret=True), {"groups": 2}, "registers"),
    ],
)
def test_refusals(implementation, call, reason):
    is_name = isinstance(implementation, str)
    with pytest.raises(NotImplementedError if is_name else AclnnError, match=reason):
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
        (AmpereGroupedMatmulTiles, "rows", 12),
        (AmpereGroupedMatmulTiles, "depth", 32),
        (AmpereGroupedMatmulTiles, "stages", 1),
    ],
)
def test_invalid_tiles(tiles, name, value):
    with refused(name):
        tiles(**{name: value})
