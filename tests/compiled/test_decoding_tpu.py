"""The grouped matmul for a TPU, with bfloat16 rows and quantized weights."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from benchmarks import compilers
from jaxaclnn import (
    Fp4Weights,
    Fp8Weights,
    Int4Weights,
    Int8Weights,
    explain,
    grouped_matmul,
    grouped_matmul_finalize_routing,
    mx_matmul_add,
)
from tests.compiled import grouped_matmul_calls, mosaic_tpu, mx_matmul_calls, programs
from tests.moe.packers import E4M3, E8M0

BF16 = jnp.bfloat16
each_chip = pytest.mark.parametrize("chip", compilers.TPUS)

# The type of the weights, that of their scales, and the rows of a group.
FORMATS = {
    "int4": (Int4Weights, "f4", 32),
    "int8": (Int8Weights, "f4", None),
    "mxfp4": (Fp4Weights, E8M0, 32),
    "nvfp4": (Fp4Weights, E4M3, 16),
    "fp8_blocks": (Fp8Weights, "f4", 128),
    "fp8_blocks_with_codes": (Fp8Weights, E8M0, 128),
    "fp8_channels": (Fp8Weights, BF16, None),
}
# Experts, k and n.
MODELS = {
    "gpt_oss": (128, 2880, 2880),
    "deepseek_v3_up": (256, 7168, 4096),
    "deepseek_v3_down": (256, 2048, 7168),
}


def weights_of(kind, scale_type, size, e, k, n):
    scale = Shape((e, -(-k // (size or k)), n), scale_type)
    words = Shape((e, k, -(-n // 8)), "i4")
    if kind is Int4Weights:
        return kind(words, scale, offset=scale)
    if kind is Fp4Weights:
        return kind(words, scale, Shape((e, 1, n), "f4") if scale_type == E4M3 else None)
    return kind(Shape((e, k, n), "u1" if kind is Fp8Weights else "i1"), scale)


def both_passes(weights, m, implementation="pallas_tpu", combined=True):
    def step(x, weights, sizes, index):
        def product(x):
            if not combined:
                return grouped_matmul(x, weights, sizes, implementation=implementation)
            return grouped_matmul_finalize_routing(
                x, weights, sizes, index, num_rows=-(-m // 8), implementation=implementation
            )

        out, pull_back = jax.vjp(product, x)
        return out, pull_back(out)

    e, k, _ = weights.shape
    return step, Shape((m, k), BF16), weights, Shape((e,), "i4"), Shape((m,), "i4")


def assert_both_passes_are_kernels(chip, *call):
    lowered = programs.lower_for(chip, *call)
    assert lowered.as_text().count('kernel_name = "jaxaclnn_grouped_matmul"') == 2
    if programs.compiles_for(chip):
        lowered.compile()
    return lowered


# Attention has changed since it was compiled in 0.1.0, so what is needed of it is listed.
OF_ATTENTION = {
    "arith.extf bf16 -> f32",
    "arith.truncf f32 -> bf16",
    "tpu.concatenate f32 -> f32",
    "vector.extract_strided_slice bf16 -> bf16",
    "vector.load -> bf16",
}


@functools.cache
def compiled_operations(chip):
    """Those of the kernels that the TPU's compiler has taken. Their FP8 differs by chip."""
    calls = [
        grouped_matmul_calls.call("vendor", 64),
        grouped_matmul_calls.call("plain", 64, bits=8, size=32, offset=True),
        (mx_matmul_add, *mx_matmul_calls.shapes(512, 256, 256)),
    ]
    own, on_v5e = (
        set().union(*(mosaic_tpu.operations_in(programs.lower_for(x, *call)) for call in calls))
        for x in (chip, "v5e")
    )
    return own | {x for x in on_v5e if "f8" not in x} | OF_ATTENTION


@each_chip
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("model", MODELS)
def test_production_shapes_need_only_operations_that_were_compiled(chip, name, model):
    call = both_passes(weights_of(*FORMATS[name], *MODELS[model]), 16384)
    used = mosaic_tpu.operations_in(assert_both_passes_are_kernels(chip, *call))
    assert "tpu.matmul bf16 f32 -> f32" in used
    assert used - compiled_operations(chip) == set()


@pytest.mark.parametrize(
    ("chip", "weights", "m"),
    [
        ("v5e", (*FORMATS["mxfp4"], 128, 2880, 5760), 4),
        ("v5p", (*FORMATS["nvfp4"], 2, 16, 3), 1),
        ("v6e", (*FORMATS["fp8_blocks_with_codes"], 4, 1101, 1003), 139),
        ("7x", (Fp8Weights, BF16, 256, 4, 2500, 77), 139),
        ("7x", (Int4Weights, "f4", 96, 4, 1152, 19), 2**17),
        ("v5e", (Int8Weights, "f4", None, 1, 1, 1), 1),
    ],
)
def test_other_sizes_without_a_combine(chip, weights, m):
    assert_both_passes_are_kernels(chip, *both_passes(weights_of(*weights), m, combined=False))


@each_chip
def test_fp4_with_int8_rows(chip):
    function = functools.partial(grouped_matmul, implementation="pallas_tpu")
    weights = weights_of(*FORMATS["mxfp4"], *MODELS["gpt_oss"])
    shapes = Shape((512, 2880), "i1"), weights, Shape((128,), "i4")
    grouped_matmul_calls.assert_has_kernels(chip, {"grouped_matmul"}, function, *shapes)


@pytest.mark.parametrize(
    ("weights", "reason"),
    [
        (FORMATS["mxfp4"], "never been compiled"),
        ((Fp8Weights, "f2", 128), "float16 scales"),
        ((Int4Weights, "f4", 4), "scale groups of 4 rows"),
    ],
)
def test_the_default_without_the_chip_is_xla_and_says_why(weights, reason):
    call = both_passes(weights_of(*weights, 4, 256, 256), 64, implementation=None)
    assert not programs.kernels_in(programs.lower_for("v5e", *call))
    with programs.tracing_for("v5e"):
        choices = explain(*call)
    assert choices and all(x.backend == "xla" and reason in x.reason for x in choices)
