"""The grouped matmul through the GPU's compiler, with no implementation named."""

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from benchmarks import compilers, grouped_matmul_gpu
from benchmarks.grouped_matmul_calls import Sizes
from benchmarks.static import ptx, whole_call_gpu
from jaxaclnn import grouped_matmul_finalize_routing
from tests.compiled.grouped_matmul_calls import (
    assert_transformed_call_has_kernels,
    call,
    each_transformation,
)

KERNELS = {"grouped_matmul", "grouped_matmul_combine"}


def assert_compiles_cleanly(kind, **options):
    kernels = {kernel.name: kernel for kernel in ptx.kernels(*call(kind, **options))}
    assert {name.removeprefix("jaxaclnn_") for name in kernels} == (
        {"grouped_matmul"} if kind == "plain" else KERNELS
    )
    assert [(x.spill_bytes, x.warnings) for x in kernels.values()] == [(0, ())] * len(kernels)
    # With fewer at launch, the warpgroups that ask for more would wait for ever.
    assert kernels["jaxaclnn_grouped_matmul"].registers == 168


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options", [{"m": 16384}, {"m": 64, "e": 256, "size": 128}], ids=["prefill", "decode"]
)
def test_the_vendors_call(options):
    assert_compiles_cleanly("vendor", **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("combined", {"m": 20_000, "e": 256}),
        ("plain", {"m": 64}),
        ("vendor", {"m": 1024}),
        ("plain", {"m": 512, "size": 128, "offset": True}),
        ("plain", {"m": 16384, "size": 32}),
        ("plain", {"m": 16384, "size": 64}),
        ("plain", {"m": 16384, "size": 128}),
        ("vendor", {"m": 16384, "size": 256, "offset": True}),
        ("plain", {"m": 16384, "k": 18432, "n": 2048, "size": 1152}),
        ("plain", {"m": 16384, "bits": 8}),
        ("plain", {"m": 64, "bits": 8, "size": 32, "offset": True}),
        ("combined", {"m": 1001, "k": 1001, "n": 1003}),
        ("combined", {"m": 1, "e": 1, "k": 1, "n": 1, "bits": 8}),
    ],
    ids=str,
)
def test_other_weights_and_sizes(kind, options):
    assert_compiles_cleanly(kind, **options)


@pytest.mark.parametrize(
    ("m", "k", "n", "dtype"),
    [
        pytest.param(8192, 2048, 1024, "bfloat16", marks=pytest.mark.sampled),
        (16384, 2880, 2880, "float16"),
        (64, 2048, 768, "bfloat16"),
        (1001, 1001, 1003, "bfloat16"),
        (1, 1, 1, "float16"),
    ],
)
def test_float_weights_and_their_gradients(m, k, n, dtype):
    def step(x, weights, sizes, index, factors):
        def finalize(x, weights):
            options = {"num_rows": -(-m // 8), "routing_weights": factors}
            return grouped_matmul_finalize_routing(x, weights, sizes, index, **options)

        out, pull_back = jax.vjp(finalize, x, weights)
        return out, pull_back(out)

    floats = (Shape(shape, jnp.dtype(dtype)) for shape in ((m, k), (32, k, n)))
    kernels = ptx.kernels(step, *floats, Shape((32,), "i4"), Shape((m,), "i4"), Shape((m,), "f4"))
    assert [(x.spill_bytes, x.warnings) for x in kernels] == [(0, ())] * len(kernels)
    assert {x.name.removeprefix("jaxaclnn_"): x.registers for x in kernels if x.loops} == {
        "float_grouped_matmul": 168,
        "grouped_matmul_weight_gradient": 168,
    }


@pytest.mark.parametrize(("h", "inner"), [(2880, 2880), (16384, 768)])
def test_the_quantizer_holds_a_row_in_its_registers(h, inner):
    layer = whole_call_gpu.layer(8, h=h, inner=inner)
    kernels = [x for x in ptx.kernels(layer.function, *layer.arguments) if "quantize" in x.name]
    assert [(x.spill_bytes, x.warnings) for x in kernels] == [(0, ())] * 2


@pytest.mark.parametrize(
    "options",
    [pytest.param({"size": 128}, marks=pytest.mark.sampled), {"k": 1001, "n": 2880}],
    ids=str,
)
def test_decoding_with_256_experts_copies_no_weights(options):
    compiled = compilers.compile_for("h100", *call("vendor", 64, e=256, **options))
    assert compiled.memory_analysis().temp_size_in_bytes < 2**24  # the weights are over 2^28


@each_transformation
def test_transformations(transformation):
    assert_transformed_call_has_kernels("h100", KERNELS, transformation)


@pytest.mark.parametrize(
    "family", [grouped_matmul_gpu.HOPPER, grouped_matmul_gpu.AMPERE], ids=lambda x: x.name
)
def test_every_entrant_of_the_timed_benchmark_compiles(family, monkeypatch, capsys):
    def compile_only(function, *arrays):
        compilers.compile_for("h100", function, *arrays)
        return lambda: 1.0

    monkeypatch.setattr(grouped_matmul_gpu, "queued_timer", compile_only)
    sizes = Sizes(k=512, n=1024, experts=4, prefill_rows=1024, decode_rows=16)
    grouped_matmul_gpu.decode(family, sizes)
    grouped_matmul_gpu.prefill(family, sizes)
    assert capsys.readouterr().out.count("target") == bool(family.target)
