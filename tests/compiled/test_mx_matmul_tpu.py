"""The MX matmul for a TPU, with no implementation named unless for its tiles."""

import functools
import re

import pytest

from benchmarks import compilers, mx_matmul_kernels
from jaxaclnn import TpuMXTiles, mx_matmul_add
from jaxaclnn.dispatch import chips
from tests.compiled import mx_matmul_calls as calls
from tests.compiled import programs
from tests.mx.oracle import E4M3, E5M2
from tests.support import refused


def with_tiles(*sizes):
    return functools.partial(mx_matmul_add, implementation=TpuMXTiles(*sizes))


@pytest.mark.parametrize("chip", compilers.TPUS)
def test_a_donated_accumulator_is_updated_in_place(chip):
    acc, *operands = calls.shapes(*calls.PRODUCTION)
    program = calls.assert_in_place(chip, mx_matmul_add, acc, *operands)
    if programs.compiles_for(chip):
        assert program.memory_analysis().temp_size_in_bytes < 4 * acc.size


@programs.needs_libtpu
def test_one_that_is_not_donated_is_copied():
    assert calls.copies(
        calls.assert_has_kernel("v6e", mx_matmul_add, *calls.shapes(64, 256, 128)), 256, 128
    )


def test_the_vendors_call():
    calls.assert_in_place("v5e", calls.vendor_call, *calls.shapes(4000, 3000, 7000, (E5M2, E4M3)))


def test_micro_batches_of_a_linear_layer():
    calls.assert_micro_batches_sum_in_place("v5e")


@pytest.mark.parametrize("chip", compilers.TPUS)
@pytest.mark.parametrize("sizes", calls.ODD_SIZES, ids=str)
def test_any_size(chip, sizes):
    calls.assert_has_kernel(chip, mx_matmul_add, *calls.shapes(*sizes))


@calls.each_transformation
def test_transformations(transformation):
    calls.assert_transformed_call_has_kernel("v6e", "tpu", transformation)


def test_tiles_are_taken_up_to_the_size_of_vmem_and_refused_past_it():
    arrays = calls.shapes(512, 4096, 4096)
    calls.assert_has_kernel("7x", with_tiles(1280, 2048, 256), *arrays)
    with refused("implementation"):
        programs.lower_for("7x", with_tiles(2048, 2048, 256), *arrays)


def test_xla_takes_bfloat16_dots_on_a_tpu_whatever_the_host(monkeypatch):
    monkeypatch.setattr(chips, "cpu_features", frozenset)  # a host without such units
    function = functools.partial(mx_matmul_add, implementation="xla")
    text = programs.lower_for("v5e", function, *calls.shapes(2048, 8, 8)).as_text()
    assert re.search(r"dot_general.*2048x8xbf16", text)


def test_the_timed_benchmark_builds():
    calls.assert_benchmark_compiles("v6e", mx_matmul_kernels.TPU)
