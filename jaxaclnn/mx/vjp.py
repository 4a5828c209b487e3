"""Runs a checked MX matmul on a back end. Only the accumulator has a gradient."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn import dispatch
from jaxaclnn.core import sharding
from jaxaclnn.core.passes import map_under_vmap
from jaxaclnn.core.transforms import forbid_gradient, full, vary
from jaxaclnn.dispatch import Plan, Request, partitioning
from jaxaclnn.mx import backends, sharded
from jaxaclnn.mx.format import MXArray
from jaxaclnn.mx.problem import Problem


@jax.jit(static_argnums=0)
def matmul_add(request: Request, acc: jax.Array | None, lhs: MXArray, rhs: MXArray) -> jax.Array:
    """Runs checked arguments. Without `acc`, no zeros are written only to be read back."""
    is_empty = 0 in (*lhs.shape, *rhs.shape)
    if partitioning.is_needed((acc, lhs, rhs)) and not is_empty:
        on_shard = functools.partial(matmul_add, request.pinned(acc, lhs, rhs))
        multiply = functools.partial(sharded.matmul_add, on_shard)
    else:
        plan = dispatch.choose(request, backends.FORWARD, Problem(acc, lhs, rhs))
        multiply = functools.partial(_on_one_device, plan)
    if is_empty:
        shape = lhs.shape[1], rhs.shape[1]
        return full(shape, 0, jnp.float32, like=(lhs, rhs)) if acc is None else acc
    return _run(multiply, *vary((acc, *forbid_gradient("mx_matmul_add", (lhs, rhs)))))


def _on_one_device(plan: Plan, acc: jax.Array | None, lhs: MXArray, rhs: MXArray) -> jax.Array:
    return map_under_vmap(plan.run, Problem(acc, lhs, rhs))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(multiply: Any, acc: jax.Array | None, lhs: MXArray, rhs: MXArray) -> jax.Array:
    return multiply(acc, lhs, rhs)


@_run.defjvp
def _run_tangent(multiply: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Only `acc` can have a tangent, since the operands have refused theirs."""
    out = _run(multiply, *primals)
    return out, sharding.like(out, tangents[0])
