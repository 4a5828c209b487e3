"""Every real kernel passes its trial, with its default tiles, whatever the call's options."""

import dataclasses
import gc

import jax
import pytest

from jaxaclnn import explain
from jaxaclnn.dispatch import Hardware, Registry, chips
from jaxaclnn.dispatch.trials import trial
from jaxaclnn.layers.problem import ChainTiles
from jaxaclnn.selfcheck.trials import REGISTRIES
from tests.dispatch import trials
from tests.dispatch.calls import CALLS, CHIPS, cases_on
from tests.pallas import interpreter

interpreter.adapt()


def assert_passes(name, backend, monkeypatch):
    held = trials.watch(monkeypatch)
    explain(CALLS[name][1]())  # a failure would warn, and so raise
    assert {one.backend for one, _ in held} == {backend}
    assert {verdict for _, verdict in held} == {trial.Verdict()}
    return [one for one, _ in held]


@pytest.mark.extended
@pytest.mark.costly
@pytest.mark.parametrize("name", [name for name, _ in cases_on("cpu")])
def test_on_the_cpu(name, no_verdicts, monkeypatch):
    with jax.default_device(jax.devices("cpu")[0]):
        assert_passes(name, "cpu", monkeypatch)


@pytest.mark.stand_in("ascend")
@pytest.mark.parametrize("name", [name for name, _ in cases_on("ascend")])
def test_on_ascend(name, no_verdicts, standin, monkeypatch):
    assert_passes(name, "ascend", monkeypatch)
    assert standin.calls()


def interpreted(tiles):
    if isinstance(tiles, ChainTiles):
        return ChainTiles(*map(interpreted, tiles))
    return dataclasses.replace(tiles, interpret=True)


@pytest.mark.stand_in("interpreter")
@pytest.mark.parametrize(("name", "chip"), cases_on(*CHIPS))
def test_in_the_interpreters(name, chip, no_verdicts, monkeypatch):
    def compiled(backend, one, usual=trial._compiled):
        if not one.only_compiles:  # which is for tests/compiled to show
            return usual(backend, one._replace(tiles=interpreted(one.tiles)))

    monkeypatch.setattr(trial, "_compiled", compiled)
    monkeypatch.setattr(trial, "RUN_SECONDS", 1800)
    monkeypatch.setattr(Hardware, "device", lambda *_: jax.devices("cpu")[0])
    monkeypatch.setattr("jaxaclnn.core.compat.mosaic_capability", lambda: None)
    with chips.assumed(CHIPS[chip]):
        held = assert_passes(name, f"pallas_{chip}", monkeypatch)
    assert any(one.only_compiles for one in held)
    assert ("chain" in name) == any("layer" in one.registry for one in held)


def test_each_pass_with_a_kernel_has_samples_and_is_known_to_the_self_check():
    every = (x for x in gc.get_objects() if type(x) is Registry)
    with_kernels = {x.name: x.sampler for x in every if any(y.hardware for y in x.backends)}
    assert with_kernels.keys() == REGISTRIES.keys() and all(with_kernels.values())
