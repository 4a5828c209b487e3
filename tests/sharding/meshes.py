"""Meshes of simulated devices, and what a program compiled for one communicates."""

import contextlib
import re

import jax
import pytest
from jax.sharding import AxisType

from tests.support import assert_trees_close

EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
each_kind = pytest.mark.parametrize("kind", [EXPLICIT, AUTO], ids=["explicit", "automatic"])
SUMS = {"all-reduce", "reduce-scatter"}


def grid(kind=EXPLICIT, **sizes):
    sizes = sizes or {"data": 2, "model": 4}
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes))


def shardings(mesh, specs):
    return jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)


def place(mesh, arrays, specs):
    return jax.device_put(arrays, shardings(mesh, specs))


def communication(compiled):
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return re.findall(rf"\b({kinds})(?:-start)?\(", compiled.as_text())


def collectives(function, *arrays):
    """The results, and the kinds of communication that it took."""
    compiled = jax.jit(function).lower(*arrays).compile()
    return compiled(*arrays), set(communication(compiled))


def with_gradients(function, *fixed):
    """A function of (cotangent, floats, others) that gives the result and the floats' gradients."""

    def step(cotangent, floats, *others):
        out, pull_back = jax.vjp(lambda floats: function(*floats, *others, *fixed), floats)
        return out, pull_back(cotangent)

    return step


def assert_as_on_one_device(
    step, mesh, arrays, specs, allowed, *, kernels=True, plain=None, out_specs=None, set_mesh=False
):
    """Also checks that it communicates only in the `allowed` ways, and keeps the CPU's kernels."""
    placed = place(mesh, arrays, specs)
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        compiled = jax.jit(step, out_shardings=shardings(mesh, out_specs)).lower(*placed).compile()
        got = compiled(*placed)
    assert_trees_close(got, jax.jit(plain or step)(*arrays))
    kinds = set(communication(compiled))
    assert kinds <= set(allowed), kinds
    if kernels and jax.default_backend() == "cpu":
        assert 'custom_call_target="jaxaclnn' in compiled.as_text()
