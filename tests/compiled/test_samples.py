"""A trial's own programs get through a chip's compiler, or a good kernel would fail it."""

import functools

import pytest

from benchmarks import compilers
from jaxaclnn.dispatch.chips import Chip
from tests.compiled import programs
from tests.dispatch import trials
from tests.dispatch.calls import CALLS, cases_on

CHIPS = {"tpu": ["v5e"], "gpu": ["h100"], "ampere": ["a100", "rtx5090"]}


def kernels_of_each_trial(chip, name):
    found = []
    for trial, registry in trials.due(CALLS[name][1](), Chip(programs.kind_of(chip))):
        kernel = functools.partial(registry.named(trial.backend).load(), **trial.options)
        program = programs.build_for(
            chip, functools.partial(kernel, tiles=trial.tiles), *trial.shapes
        )
        found.append(programs.kernels_in(program))
    return found


@pytest.mark.parametrize(
    ("name", "chip"),
    [(name, chip) for name, family in cases_on(*CHIPS) for chip in CHIPS[family]],
)
def test_each_trial_is_built_with_its_kernel(name, chip):
    if chip in CHIPS["ampere"]:
        found = compilers.process_for(chip).submit(kernels_of_each_trial, chip, name).result()
    else:
        found = kernels_of_each_trial(chip, name)
    assert found and all(found)
