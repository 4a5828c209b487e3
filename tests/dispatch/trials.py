"""Puts a back end in line for a trial, and watches the trials that are held."""

import dataclasses

import jax

from jaxaclnn.dispatch.trials import admission, trial, verdicts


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


def watch(patch):
    """A list that gets each trial that is held from now on, with its verdict."""
    held, hold = [], trial.hold

    def watched(one, *rest):
        held.append((one, hold(one, *rest)))
        return held[-1][1]

    patch.setattr(trial, "hold", watched)
    return held
