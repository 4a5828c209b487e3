"""How a kernel joins an operator's shared suite."""

import dataclasses
import inspect

import jax
import pytest
from hypothesis import given, settings

from jaxaclnn import chips
from jaxaclnn.dispatch import KERNELS_NEED_JAX


def has_chip(platform):
    """Whether the default device can run the kernels for `platform`, "tpu" or "gpu"."""
    chip = chips.traced_for()
    served = chip.tpu if platform == "tpu" else chip.is_hopper
    return bool(served) and jax.__version_info__ >= KERNELS_NEED_JAX


def kernel_params(platform, tiles):
    """`tiles` on the device if it is there, and otherwise in the interpreter."""
    if has_chip(platform):
        return [pytest.param(tiles, id=f"pallas_{platform}")]
    interpreted = dataclasses.replace(tiles, interpret=True)
    marks = pytest.mark.interpreted
    return [pytest.param(interpreted, id=f"pallas_{platform}_interpret", marks=marks)]


def is_interpreted(backend):
    return getattr(backend, "interpret", False)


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


def skip_what_an_interpreter_cannot(backend, transformation):
    if is_interpreted(backend) and transformation == "export":
        pytest.skip("an interpreter calls back into Python; tests/compiled exports the kernels")
