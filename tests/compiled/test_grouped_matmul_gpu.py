"""The grouped matmul through the GPU's compiler, with no implementation named."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import compilers, grouped_matmul_gpu
from benchmarks.grouped_matmul_calls import Sizes
from benchmarks.static import ptx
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


@pytest.mark.parametrize("chip", [pytest.param("a100", marks=pytest.mark.sampled), "b200"])
def test_other_gpus_compile_without_the_kernels(chip):
    program = f"""if True:
        from benchmarks import compilers
        from tests.compiled.grouped_matmul_calls import call
        print(compilers.kernels_in(compilers.compile_for("{chip}", *call("vendor", 16384))))
    """  # apart, because a process keeps its first GPU architecture
    options = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    assert (
        subprocess.run([sys.executable, "-c", program], check=True, **options).stdout == "set()\n"
    )


def test_every_entrant_of_the_timed_benchmark_compiles(monkeypatch, capsys):
    def compile_only(function, *arrays):
        compilers.compile_for("h100", function, *arrays)
        return lambda: 1.0

    monkeypatch.setattr(grouped_matmul_gpu, "queued_timer", compile_only)
    sizes = Sizes(k=512, n=1024, experts=4, prefill_rows=1024, decode_rows=16)
    grouped_matmul_gpu.decode(sizes)
    grouped_matmul_gpu.prefill(sizes)
    assert capsys.readouterr().out.count("target") == 1
