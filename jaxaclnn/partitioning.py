"""Keeps kernels out of programs that XLA partitions by itself, which it cannot do to a kernel."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from jaxaclnn.sharding import mesh_of

_unless_partitioned = core.Primitive("jaxaclnn_unless_partitioned")
_unless_partitioned.multiple_results = True


def refusal(call: Any) -> str | None:
    """Why no kernel can run, if the mesh that is known while tracing already shows it."""
    mesh = mesh_of(call)
    if mesh.size > 1 and mesh.auto_axes:
        return (
            f"XLA cannot partition a kernel over the automatic mesh axes {mesh.auto_axes}; "
            "make them explicit, or call it inside jax.shard_map"
        )
    return None


def unless_partitioned(kernel: Callable[..., Any], other: Callable[..., Any], *arrays: Any) -> Any:
    """`kernel(*arrays)`, or `other(*arrays)` if the program turns out to be partitioned.

    Shardings that `jit` gets as options, for one, are not known until the program is lowered.
    """
    first, shapes = jax.make_jaxpr(kernel, return_shape=True)(*arrays)
    second = jax.make_jaxpr(other)(*arrays)
    results = _unless_partitioned.bind(*jax.tree.leaves(arrays), kernel=first, other=second)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _lower(context: Any, *operands: Any, kernel: Any, other: Any) -> Any:
    axes = context.module_context.axis_context
    if hasattr(axes, "num_devices"):
        partitioned = axes.num_devices > 1
    else:  # inside shard_map
        partitioned = bool({*axes.mesh.axis_names} - {*axes.manual_axes, *axes.mesh.manual_axes})
    return mlir.lower_fun(core.jaxpr_as_fun(other if partitioned else kernel))(context, *operands)


@_unless_partitioned.def_impl
def _run(*arrays: Any, **programs: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_unless_partitioned.bind, **programs))(*arrays)


_unless_partitioned.def_abstract_eval(lambda *_, kernel, other: kernel.out_avals)
mlir.register_lowering(_unless_partitioned, _lower)
