"""bfloat16 rows times each format of weights through the GPUs' compiler, with no kernel named."""

import itertools

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from benchmarks import compilers
from benchmarks.static import ptx
from benchmarks.static.formats import EXPERTS, FORMATS, ROWS, Experts, product
from jaxaclnn import grouped_matmul_finalize_routing
from tests.compiled import programs
from tests.compiled.test_ampere_gpu import on

KERNELS = {"h100": "decoded_grouped_matmul"}
KERNELS |= dict.fromkeys(["a100", "l4", "b200", "rtx5090"], "ampere_decoded_grouped_matmul")
PUBLISHED = [
    *(("MXFP4", f"gpt-oss {matrix}") for matrix in ("up", "down")),
    *itertools.product(("FP8 in blocks", "NVFP4"), ("DeepSeek-V3 up", "DeepSeek-V3 down")),
]
# The others take the sizes that fill no tile.
OTHERS = [(name, "gpt-oss down") for name in FORMATS if name not in dict(PUBLISHED)]
SAMPLE = {
    ("h100", "MXFP4", "gpt-oss down", "decoding", "forward"),
    ("a100", "FP8 in blocks", "DeepSeek-V3 down", "prefill", "transposed"),
}


def assert_compiles_cleanly(chip, name, experts, rows, transposed):
    call = product(FORMATS[name].shapes(experts), experts.count * rows, transposed)
    (kernel,) = ptx.kernels(*call, chip=chip)
    assert (kernel.name, kernel.spill_bytes) == (f"jaxaclnn_{KERNELS[chip]}", 0)
    assert not kernel.warnings and kernel.shared_bytes <= compilers.GPUS[chip][3]
    # With fewer at launch, the warpgroups that ask for more would wait for ever.
    assert chip != "h100" or kernel.registers == 168


def cases(chips, weights):
    for chip, pair, *rest in itertools.product(chips, weights, ROWS, ("forward", "transposed")):
        case = chip, *pair, *rest
        yield pytest.param(*case, marks=[pytest.mark.sampled] * (case in SAMPLE))


@pytest.mark.parametrize(
    ("chip", "name", "model", "phase", "direction"),
    [
        *cases(["h100", "a100"], PUBLISHED + OTHERS),
        *cases(["l4", "b200", "rtx5090"], PUBLISHED[1:3]),
    ],
)
def test_the_kernels_fit_the_chip_and_nothing_spills(chip, name, model, phase, direction):
    on(chip, assert_compiles_cleanly, name, EXPERTS[model], ROWS[phase], direction == "transposed")


@pytest.mark.parametrize("chip", ["h100", "a100"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("name", "experts", "rows"),
    [
        ("FP8 in blocks, float16 scales", Experts(3, 1001, 1003), 11),
        ("int8 by channel", Experts(1, 1, 1), 1),
        ("NVFP4", Experts(2, 48, 20), 40),
    ],
    ids=str,
)
def test_odd_sizes(chip, name, experts, rows, transposed):
    on(chip, assert_compiles_cleanly, name, experts, rows, transposed)


def scratch_over_scales(chip, name, experts, transposed):
    weights = FORMATS[name].shapes(experts)
    compiled = compilers.compile_for(chip, *product(weights, 8, transposed))
    scale_bytes = weights.scale.size * weights.scale.dtype.itemsize
    return compiled.memory_analysis().temp_size_in_bytes / scale_bytes


@pytest.mark.parametrize("chip", ["h100", "a100"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("name", "model"), [*PUBLISHED, ("FP8 in blocks", "gpt-oss down")])
def test_neither_weights_nor_scales_are_copied(chip, name, model, transposed):
    assert on(chip, scratch_over_scales, name, EXPERTS[model], transposed) < 0.25


def combined(x, weights, sizes, index, factors):
    options = {"num_rows": len(x) // 4, "routing_weights": factors}
    return grouped_matmul_finalize_routing(x, weights, sizes, index, **options)


def both_passes(x, weights, *rest):
    out, pull_back = jax.vjp(lambda x: combined(x, weights, *rest), x)
    return out, pull_back(out)


def kernels_with_a_combine(chip, rows_type, x64):
    experts, m = EXPERTS["gpt-oss down"], 32768
    x, weights = Shape((m, experts.k), rows_type), FORMATS["NVFP4"].shapes(experts)
    rest = Shape((experts.count,), "i4"), Shape((m,), "i4"), Shape((m,), "f4")
    function = combined if rows_type == jnp.int8 else both_passes
    with jax.enable_x64(x64):
        kernels = ptx.kernels(function, x, weights, *rest, chip=chip)
    return {(x.name.removeprefix("jaxaclnn_"), x.spill_bytes, x.warnings) for x in kernels}


@pytest.mark.parametrize("chip", ["h100", "a100"])
@pytest.mark.parametrize(("rows_type", "x64"), [(jnp.int8, False), (jnp.bfloat16, True)])
def test_with_the_combine_in_panels(chip, rows_type, x64):
    wanted = {(name, 0, ()) for name in (KERNELS[chip], "grouped_matmul_combine")}
    assert on(chip, kernels_with_a_combine, rows_type, x64) == wanted


def kernels_exported(chip, implementation, allowed):
    weights = FORMATS["MXFP4"].shapes(Experts(4, 256, 512))
    function, *shapes = product(weights, 16, implementation=implementation)
    checks = list(map(jax.export.DisabledSafetyCheck.custom_call, allowed))
    with programs.tracing_for(chip):
        export = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=checks)
        exported = export(*shapes)
    return compilers.kernels_in(compilers.compile_for(chip, exported.call, *shapes))


def test_hoppers_kernel_is_exported_only_if_named():
    assert on("h100", kernels_exported, None, []) == set()
    assert on("h100", kernels_exported, "pallas_gpu", ["mosaic_gpu_v2"]) == {KERNELS["h100"]}
