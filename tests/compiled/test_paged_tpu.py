"""Paged attention's kernel for a TPU, where it sorts a page's heads unlike the interpreter."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import compilers
from benchmarks.paged import shapes
from jaxaclnn import paged_attention
from tests.compiled import programs

SLOPES = np.ones(32, "f4")
CALLS = {
    "decode": ({}, {}),
    "mixed": ({"tokens": 2048, "sequences": 64, "page_size": 128}, {"local_window_size": 1000}),
    "float32": ({"dtype": jnp.float32, "heads": (6, 1), "page_size": 7}, {}),
    "every option": (
        {"cache": jnp.float8_e4m3fn},
        {"alibi_slopes": SLOPES, "sinks": SLOPES, "logit_softcap": 30.0, "key_scale": 2.0},
    ),
}


@pytest.mark.parametrize("chip", compilers.TPUS)
@pytest.mark.parametrize("name", CALLS)
def test_production_shapes(chip, name):
    call, options = CALLS[name]
    attend = functools.partial(paged_attention, implementation="pallas_tpu", **options)
    arrays = shapes(**call)
    program = programs.build_for(chip, attend, *arrays)
    assert programs.kernels_in(program) == {"paged_attention"}
    if programs.compiles_for(chip):
        assert program.memory_analysis().temp_size_in_bytes < arrays[1].size / 8
