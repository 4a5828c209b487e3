"""What the operators' harnesses share.

Each `tests/<operator>/harness.py` has `BACKENDS`, `each_backend`,
`each_backend_and_transformation` and `traits(backend)`. A back end joins an operator's whole suite
with an entry in `BACKENDS` and, if it needs other sizes or tolerances, a branch in `traits`.
"""

import dataclasses
import inspect

import jax
import pytest
from hypothesis import given, settings

from jaxaclnn.core import compat
from jaxaclnn.dispatch import chips
from tests.pallas import interpreter
from tests.support import TRANSFORMATIONS, assert_transforms

interpreter.adapt()


def has_chip(platform):
    """Whether the default device can run the kernels for `platform`, "tpu", "gpu" or "ampere"."""
    chip = chips.traced_for()
    served = {"tpu": chip.is_tpu, "gpu": chip.is_hopper, "ampere": chip.is_gpu}[platform]
    return bool(served) and compat.HAS_KERNELS


def cpu_params():
    """By name, so that a CPU on which the kernels do not build fails the suites."""
    return [pytest.param("cpu", id="cpu")] if chips.traced_for().is_cpu else []


def kernel_params(platform, tiles=None):
    """`tiles`, or else the name, on the device if it is there, and otherwise in the interpreter."""
    name = f"pallas_{platform}"
    if has_chip(platform):
        return [pytest.param(tiles or name, id=name)]
    name += "_interpret"
    interpreted = dataclasses.replace(tiles, interpret=True) if tiles else name
    return [pytest.param(interpreted, id=name, marks=pytest.mark.stand_in("interpreter"))]


def is_pallas(backend):
    return hasattr(backend, "interpret") or str(backend).startswith("pallas")


def is_for_gpu(backend):
    return str(backend).startswith(("Gpu", "Ampere", "pallas_gpu", "pallas_ampere"))


def is_interpreted(backend):
    return getattr(backend, "interpret", str(backend).endswith("_interpret"))


def each(backends, where=lambda backend: True):
    """Runs a test on those of `backends` for which `where` holds."""
    return pytest.mark.parametrize("backend", [x for x in backends if where(*x.values)])


def each_with_transformation(backends):
    """Runs a test on `backends` under each transformation.

    An interpreter calls back into Python, so it cannot be exported; tests/compiled exports the
    kernels for their chips.
    """
    cases = [
        pytest.param(*backend.values, name, id=f"{name}-{backend.id}", marks=backend.marks)
        for backend in backends
        for name in TRANSFORMATIONS
        if not (name == "export" and is_interpreted(*backend.values))
    ]
    return pytest.mark.parametrize(("backend", "transformation"), cases)


def assert_transforms_on(backend, transformation, function, examples, wanted, tolerance):
    """`assert_transforms`. The GPU interpreter's threads see x64 only if it is on for all."""
    was_on = jax.config.jax_enable_x64
    if transformation == "x64" and is_for_gpu(backend) and is_interpreted(backend):
        jax.config.update("jax_enable_x64", True)
    try:
        assert_transforms(transformation, function, examples, wanted, tolerance)
    finally:
        jax.config.update("jax_enable_x64", was_on)


def examples(interpreted=3, **strategies):
    """Hypothesis' `given`, with few examples for a `backend` that is interpreted."""

    def decorate(test):
        def run(**arguments):
            count = interpreted if is_interpreted(arguments["backend"]) else settings().max_examples
            # The first example is the simplest, such as no rows at all, so it is not counted.
            settings(max_examples=count + 1)(given(**strategies)(_with(test, arguments)))()

        run.__name__, run.__doc__ = test.__name__, test.__doc__
        parameters = inspect.signature(test).parameters.values()
        run.__signature__ = inspect.Signature([x for x in parameters if x.name not in strategies])
        return run

    return decorate


def _with(test, arguments):
    def example(**drawn):
        test(**arguments, **drawn)

    return example
