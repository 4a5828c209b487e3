"""The self-check's cases on the `pallas_ampere` kernels as they are compiled, in a simulator."""

import functools
import re

import jax
import numpy as np
import pytest

from jaxaclnn.selfcheck.cases import cases
from tests.compiled.simulator.launcher import simulating
from tests.compiled.test_ampere_gpu import on
from tests.support import assert_close

CASES = {x.name: x for x in cases() if not re.search("float32|exchange|CANN", x.name)}
FAULTS = {
    None: lambda text: text,
    "no wait": functools.partial(re.sub, r"wait_group\s+[1-9]", "wait_group 7"),
    "no barrier": functools.partial(re.sub, r"bar\.sync.*", ""),
    "no transposition": functools.partial(re.sub, r"\.trans\.", "."),
}


def results(chip, name, fault=None):
    """Those of the kernels and of the reference."""
    case = CASES[name]
    arrays = case.draw(np.random.default_rng(0))
    with simulating(chip, FAULTS[fault]):
        got = jax.device_get(jax.jit(functools.partial(case.run, "pallas_gpu"))(*arrays))
    return got, jax.device_get(jax.jit(functools.partial(case.run, "reference"))(*arrays))


def assert_agree(name, got, wanted):
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert_close(*pair, CASES[name].tolerance)


@pytest.mark.parametrize(
    ("chip", "name"),
    [
        pytest.param(chip, name, marks=[pytest.mark.sampled] * (chip == "a100" and "int4" in name))
        for chip in ("a100", "rtx5090")
        for name in CASES
    ],
)
def test_the_kernels_agree_with_the_reference(chip, name):
    assert_agree(name, *on(chip, results, name))


@pytest.mark.parametrize("fault", [*FAULTS][1:])
def test_a_planted_fault_fails(fault):
    name = "grouped matmul, bfloat16"
    outcome = on("a100", results, name, fault)
    with pytest.raises(AssertionError):
        assert_agree(name, *outcome)
