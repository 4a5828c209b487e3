"""Puts a back end in line for a trial, and watches the trials that are held."""

import dataclasses
import functools
import threading

import jax
import pytest

from jaxaclnn import TpuAttentionTiles, explain
from jaxaclnn.core.transforms import vary, varying_axes
from jaxaclnn.dispatch import Hardware, chips
from jaxaclnn.dispatch.trials import admission, trial, verdicts
from jaxaclnn.dispatch.trials.samples import shapes_of

THIS_CPU = Hardware(("cpu",), lambda chip: chip.is_cpu)
_interpreter = threading.Lock()


def forget(patch):
    """As a new process would have, but for what is stored."""
    patch.setattr(verdicts, "_known", {})
    patch.setattr(admission, "_warned", set())
    jax.clear_caches()  # a traced call remembers its choice


def put_first(patch, module, name, backend):
    registry = getattr(module, name)
    patch.setattr(
        module, name, dataclasses.replace(registry, backends=(backend, *registry.backends))
    )
    jax.clear_caches()


def stand_in(backend, plant=lambda run: run):
    """Attention's `backend` for TPUs, with the CPU as its chip. `plant` wraps its pass."""

    def interpreted(*arrays, **options):
        kernel = jax.jit(functools.partial(backend.load(), **options))

        def alone(*values):
            with _interpreter:
                return jax.device_get(kernel(*jax.device_get(values)))

        # In a callback it has no effects, as a kernel on its chip has none.
        results = jax.pure_callback(alone, jax.eval_shape(kernel, *shapes_of(arrays)), *arrays)
        return vary(results, varying_axes(arrays))

    return dataclasses.replace(
        backend,
        name="stand_in",
        load=lambda: plant(interpreted),
        hardware=THIS_CPU,
        default_tiles=lambda *_: TpuAttentionTiles((128, 128), (128, 128), interpret=True),
    )


def due(function, chip):
    """The trials that tracing `function()` would hold if this process had that chip."""
    found = []
    with pytest.MonkeyPatch.context() as patch, chips.assumed(chip):
        patch.setattr(Hardware, "device", lambda *_: jax.devices("cpu")[0])
        patch.setattr(verdicts, "verdict_on", lambda *x: found.append(x) or trial.Verdict())
        explain(function)
    return found


def watch(patch):
    """A list that gets each trial that is held from now on, with its verdict."""
    held, hold = [], trial.hold

    def watched(one, *rest):
        held.append((one, hold(one, *rest)))
        return held[-1][1]

    patch.setattr(trial, "hold", watched)
    return held
