"""The `pallas_ampere` kernels through the GPU's compiler, with no implementation named.

A process keeps its first GPU architecture, so each chip has its own, which runs the helpers here.
"""

import functools

import jax
import jax.numpy as jnp
import pytest
from numpy.random import default_rng

from benchmarks import compilers, paged
from benchmarks.static import ptx, traffic, whole_call_gpu
from jaxaclnn import mx_matmul_add, paged_attention
from jaxaclnn.selfcheck.cases import cases
from tests.compiled import grouped_matmul_calls, mx_matmul_calls, programs
from tests.compiled import test_attention_gpu as attention
from tests.compiled.test_paged_gpu import EVERY_OPTION
from tests.compiled.test_whole_calls_gpu import assert_within_bounds

CHIPS = "a100", "l4", "b200", "rtx5090"
ATTENTION = {f"ampere_attention_{name}" for name in ("forward", "backward_query")}
PAGED = {"ampere_paged_attention"}
PLAIN = {"ampere_grouped_matmul"}
COMBINED = PLAIN | {"grouped_matmul_combine"}
FLOATS = {"ampere_float_grouped_matmul", "ampere_grouped_matmul_weight_gradient"}


def attend(*features, **call):
    return ATTENTION, lambda: (attention.both_passes(*features), *attention.shapes(**call))


def decode(options=None, **call):
    return PAGED, lambda: (
        functools.partial(paged_attention, **options or {}),
        *paged.shapes(**call),
    )


def multiply(kind, **options):
    return PLAIN if kind == "plain" else COMBINED, lambda: grouped_matmul_calls.call(
        kind, **options
    )


def whole(call):
    return call.function, *call.arguments


CALLS = {
    "attention": attend(),
    "attention with every feature": attend(*attention.FEATURES),
    **{f"attention with {name}": attend(name) for name in ("alibi", "cap", "dropout")},
    "heads of 64 in float16": attend(heads=(12, 12), sizes=(64, 64), dtype=jnp.float16),
    "heads of 64 with every feature": attend(*attention.FEATURES, sizes=(64, 64)),
    "heads of 96": attend(sizes=(96, 96)),
    "three tokens with odd heads": attend(tokens=3, heads=(1, 1), sizes=(80, 59)),
    "pieces of a ring": (ATTENTION, lambda: (attention.ring_pieces, *attention.shapes())),
    "paged": decode(),
    "paged FP8": decode(EVERY_OPTION, tokens=8192, sequences=256, cache=jnp.float8_e4m3fn),
    "paged heads of 64": decode(sizes=(64, 64), heads=(16, 8), dtype=jnp.float16, page_size=8),
    "int4 prefill": multiply("vendor", m=16384),
    "int4 decode": multiply("vendor", m=64, e=256, size=128),
    "int4 in groups": multiply("plain", m=16384, size=128, offset=True),
    "int4 of odd sizes": multiply("combined", m=1001, k=1001, n=1003),
    "int8": multiply("plain", m=16384, bits=8),
    "float experts": (FLOATS, lambda: whole(whole_call_gpu.layer_training())),
    "MX matmul": (
        {"mx_extreme_blocks"},
        lambda: (mx_matmul_add, *mx_matmul_calls.shapes(*mx_matmul_calls.PRODUCTION)),
    ),
}
SAMPLE = {("a100", "attention"), ("l4", "paged"), ("b200", "int4 prefill"), ("rtx5090", "int8")}


def on(chip, helper, *arguments):
    return compilers.process_for(chip).submit(helper, chip, *arguments).result()


def kernels_of(chip, name):
    return ptx.kernels(*CALLS[name][1](), chip=chip)


@pytest.mark.parametrize(
    ("chip", "name"),
    [
        pytest.param(chip, name, marks=[pytest.mark.sampled] * ((chip, name) in SAMPLE))
        for chip in CHIPS
        for name in CALLS
    ],
)
def test_the_kernels_fit_the_chip_and_nothing_spills(chip, name):
    kernels = on(chip, kernels_of, name)
    assert {x.name.removeprefix("jaxaclnn_") for x in kernels} >= CALLS[name][0]
    assert [(x.name, x.warnings) for x in kernels if x.spill_bytes or x.warnings] == []
    assert max(x.shared_bytes for x in kernels) <= compilers.GPUS[chip][3]


@pytest.mark.parametrize("name", whole_call_gpu.CASES)
@pytest.mark.parametrize("chip", CHIPS)
def test_whole_calls_cost_what_they_do_on_hopper(chip, name):
    on(chip, assert_within_bounds, name)


def self_checks_traffic(chip, name):
    (case,) = (x for x in cases() if x.name == name)
    function = functools.partial(case.run, "pallas_ampere")
    return traffic.of(compilers.compile_for(chip, function, *case.draw(default_rng(0))))


@pytest.mark.parametrize(
    "name", [x.name for x in cases() if "float32" not in x.name and x.name != "exchange"]
)
@pytest.mark.parametrize("chip", ["a100", "h100"])
def test_the_self_check_compiles_with_them_named(chip, name):
    moved = on(chip, self_checks_traffic, name)
    assert moved.waits == 0 and any(launch.is_kernel for launch in moved.launches)


@pytest.mark.parametrize("transformation", ["x64", "checkify", "shard_map_of_vmap"])
def test_transformations_of_the_grouped_matmul(transformation):
    on("a100", grouped_matmul_calls.assert_transformed_call_has_kernels, COMBINED, transformation)


def kernels_with_x64(chip, name):
    with jax.enable_x64(True):
        return compilers.kernels_in(compilers.compile_for(chip, *CALLS[name][1]()))


@pytest.mark.parametrize(
    "name", ["heads of 64 with every feature", "paged FP8", "float experts", "MX matmul"]
)
def test_x64(name):
    assert on("l4", kernels_with_x64, name) >= CALLS[name][0]


def test_attention_split_by_heads_under_vmap():
    kernels = {f"ampere_{name}" for name in attention.KERNELS}
    on("l4", attention.assert_heads_split_without_communication, kernels)


def kernels_exported(chip, implementation, allowed):
    function, *arrays = grouped_matmul_calls.call("vendor", 64, implementation=implementation)
    checks = list(map(jax.export.DisabledSafetyCheck.custom_call, allowed))
    with programs.tracing_for(chip):
        export = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=checks)
        exported = export(*arrays)
    return compilers.kernels_in(compilers.compile_for(chip, exported.call, *arrays))


def test_they_are_exported_only_if_named():
    """So an export that needed no safety check disabled still needs none."""
    assert on("a100", kernels_exported, None, []) == set()
    assert on("a100", kernels_exported, "pallas_gpu", ["mosaic_gpu_v2"]) == COMBINED
