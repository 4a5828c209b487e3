"""How a kernel joins an operator's shared suite."""

import dataclasses

import jax
import pytest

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
