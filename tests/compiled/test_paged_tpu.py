"""Paged attention's kernel through the TPU's compiler."""

import functools

import pytest

from benchmarks import compilers
from benchmarks.paged import shapes
from jaxaclnn import paged_attention
from tests.attention.test_paged_kernels import TPU_CALLS


@pytest.mark.parametrize("chip", compilers.TPUS)
@pytest.mark.parametrize("name", TPU_CALLS)
def test_production_shapes(chip, name):
    call, options = TPU_CALLS[name]
    attend = functools.partial(paged_attention, implementation="pallas_tpu", **options)
    arrays = shapes(**call)
    program = compilers.compile_for(chip, attend, *arrays)
    assert compilers.kernels_in(program) == {"paged_attention"}
    assert program.memory_analysis().temp_size_in_bytes < arrays[1].size / 8
