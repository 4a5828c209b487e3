"""Takes a function as far as this run can: through a chip's compiler, or to Mosaic for a TPU.

The TPU's compiler is in libtpu, and is used wherever that is installed. Lowering needs only jax.
"""

import importlib.util
import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from benchmarks import compilers

HAS_LIBTPU = importlib.util.find_spec("libtpu") is not None
needs_libtpu = pytest.mark.skipif(not HAS_LIBTPU, reason="needs libtpu: `make with-libtpu` runs it")


def compiles_for(chip):
    return HAS_LIBTPU or chip not in compilers.TPUS


def platform_of(chip):
    return "tpu" if chip in compilers.TPUS else "cuda"


def kind_of(chip):
    """JAX's `device_kind`."""
    return compilers.TPUS[chip].kind if chip in compilers.TPUS else compilers.GPUS[chip][0]


def mesh_of(chip, axis_type=AxisType.Auto, **sizes):
    """A mesh with these axes, by default of one device."""
    names, shape = zip(*(sizes or {"device": 1}).items(), strict=True)
    axis_types = (axis_type,) * len(names)
    if compiles_for(chip):
        devices = np.reshape(compilers.devices(chip)[: math.prod(shape)], shape)
        return jax.sharding.Mesh(devices, names, axis_types)
    device = AbstractDevice(kind_of(chip), compilers.TPUS[chip].cores, "tpu")
    return AbstractMesh(shape, names, axis_types, abstract_device=device)


def tracing_for(chip):
    """A context in which the library sees one such device."""
    mesh = mesh_of(chip)
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh if compiles_for(chip) else mesh)


def lower_for(chip, function, *arrays, **jit_options):
    if compiles_for(chip):
        return compilers.lower_for(chip, function, *arrays, **jit_options)
    with tracing_for(chip):
        return jax.jit(function, **jit_options).trace(*arrays).lower(lowering_platforms=("tpu",))


def build_for(chip, function, *arrays, **jit_options):
    """The program for one device."""
    lowered = lower_for(chip, function, *arrays, **jit_options)
    return lowered.compile() if compiles_for(chip) else lowered


def build_traced(chip, traced):
    """The program for the mesh of `mesh_of` on which its arguments lie."""
    lowered = traced.lower(lowering_platforms=(platform_of(chip),))
    return lowered.compile() if compiles_for(chip) else lowered


def kernels_in(program):
    """The names of the library's kernels that a program calls, less their prefix."""
    if isinstance(program, jax.stages.Lowered):
        return set(re.findall(r'kernel_name = "jaxaclnn_(\w+)"', program.as_text()))
    return compilers.kernels_in(program)


def gathers(program):
    return bool(re.search("all[-_]gather", program.as_text()))
