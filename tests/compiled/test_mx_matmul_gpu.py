"""The MX matmul through the GPU's compiler."""

import functools

import pytest

from benchmarks import compilers, mx_matmul_kernels
from benchmarks.static import ptx
from jaxaclnn import GpuMXTiles, mx_matmul_add
from tests.compiled import mx_matmul_calls as calls
from tests.mx.oracle import E4M3, E5M2

on_the_kernel = functools.partial(mx_matmul_add, implementation="pallas_gpu")


def assert_clean(function, *arrays):
    (kernel,) = ptx.kernels(function, *arrays)
    assert (kernel.name, kernel.spill_bytes, kernel.warnings) == ("jaxaclnn_mx_matmul", 0, ())


@pytest.mark.parametrize(
    ("sizes", "types"),
    [
        pytest.param(calls.PRODUCTION, (E4M3, E5M2), marks=pytest.mark.sampled),
        ((4096, 2944, 2880), (E5M2, E4M3)),  # in place, with half a tile left over each way
        *(
            (sizes, (E4M3, E4M3))
            for sizes in [(4000, 3000, 7001), (9000, 3000, 7001), *calls.ODD_SIZES]
        ),
    ],
    ids=str,
)
def test_no_spills_and_no_serialised_wgmma(sizes, types):
    assert_clean(on_the_kernel, *calls.shapes(*sizes, types))


@pytest.mark.parametrize(
    ("sizes", "kernel"),
    [
        ((4096, 256, 4096), "mx_matmul"),
        ((4096, 2048, 2048), "mx_extreme_blocks"),
        ((16384, 256, 256), "mx_extreme_blocks"),
    ],
    ids=str,
)
def test_only_a_narrow_and_long_result_takes_the_kernel_by_default(sizes, kernel):
    program = compilers.compile_for("h100", mx_matmul_add, *calls.shapes(*sizes))
    assert compilers.kernels_in(program) == {kernel}


@pytest.mark.parametrize("tiles", [(256, 128, 3), (256, 64, 6), (128, 128, 6), (128, 64, 10)])
def test_other_tiles_up_to_the_size_of_shared_memory(tiles):
    function = functools.partial(mx_matmul_add, implementation=GpuMXTiles(*tiles))
    assert_clean(function, *calls.shapes(4096, 2048, 2048))


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        pytest.param(mx_matmul_add, calls.PRODUCTION, marks=pytest.mark.sampled),
        (on_the_kernel, calls.PRODUCTION),
        (on_the_kernel, (1000, 3000, 7001)),
        (calls.vendor_call, calls.PRODUCTION),
        (mx_matmul_add, (1000, 3000, 7001)),
    ],
)
def test_a_donated_accumulator_is_updated_in_place(function, sizes):
    kernel = "mx_matmul" if function is on_the_kernel else "mx_extreme_blocks"
    calls.assert_in_place("h100", function, *calls.shapes(*sizes), kernel=kernel)


@pytest.mark.parametrize("name", ["pallas_gpu", "xla", "pallas_ampere"])
def test_it_has_no_second_buffer(name):
    acc, *operands = calls.shapes(1024, 8192, 8192)
    function = functools.partial(mx_matmul_add, implementation=name)
    program = compilers.compile_for("h100", function, acc, *operands, donate_argnums=0)
    assert program.memory_analysis().temp_size_in_bytes < acc.size  # a quarter of its bytes


def test_one_that_is_not_donated_is_copied():
    assert calls.copies(
        calls.assert_has_kernel("h100", on_the_kernel, *calls.shapes(64, 256, 128)), 256, 128
    )


def test_micro_batches_of_a_linear_layer():
    calls.assert_micro_batches_sum_in_place("h100", kernel="mx_extreme_blocks")


@calls.each_transformation
def test_transformations(transformation):
    calls.assert_transformed_call_has_kernel("h100", "cuda", transformation)


def test_the_timed_benchmark_compiles(monkeypatch):
    monkeypatch.setattr(
        "jax.experimental.pallas.ops.gpu.hopper_matmul_mgpu.get_num_sms", lambda: 132
    )
    calls.assert_benchmark_compiles("h100", mx_matmul_kernels.GPU)
