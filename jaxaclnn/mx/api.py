"""`mx_matmul_add`: checks the arguments and hands them to a back end."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn import arguments, dispatch
from jaxaclnn.arguments import ArrayInput
from jaxaclnn.dispatch import Backend, Request
from jaxaclnn.errors import require
from jaxaclnn.mx.format import MXArray, checked
from jaxaclnn.transforms import forbid_gradient, map_under_vmap, vary

BACKENDS = {"xla": Backend("jaxaclnn.mx.xla"), "reference": Backend("jaxaclnn.mx.reference")}


def mx_matmul_add(
    acc: ArrayInput, lhs: MXArray, rhs: MXArray, *, implementation: str | None = None
) -> jax.Array:
    """`acc + lhs.T @ rhs`, summed in float32; in place when `acc` is donated or a loop's carry.

    Every scale code is honoured exactly, and NaN reaches only its own row or column. The result
    is differentiable by `acc`; differentiating by the operands raises.

    Args:
        acc: float32 [m, n].
        lhs: `MXArray` [k, m] with blocks along axis 0. k need not be a multiple of 32.
        rhs: `MXArray` [k, n] with blocks along axis 0, of either FP8 type.
        implementation: None for the fastest back end, or a back end's name.

    Unlike CANN's operator, scales come one row a block, not in pairs.

    >>> x = jaxaclnn.mx_quantize(jnp.full((40, 1), 2.0))
    >>> jaxaclnn.mx_matmul_add(jnp.ones((1, 1)), x, x).tolist()
    [[161.0]]
    """
    lhs, rhs = checked_operand("lhs", lhs), checked_operand("rhs", rhs)
    arguments.shape("rhs", rhs.elements, k=lhs.shape[0], n=None)
    acc = arguments.array("acc", acc, (jnp.float32,))
    arguments.shape("acc", acc, m=lhs.shape[1], n=rhs.shape[1])
    return matmul_add(dispatch.request("mx_matmul_add", implementation, BACKENDS), acc, lhs, rhs)


@jax.jit(static_argnums=0)
def matmul_add(wish: Request, acc: jax.Array, lhs: MXArray, rhs: MXArray) -> jax.Array:
    """Runs checked arguments."""
    plan = dispatch.choose(wish, BACKENDS, acc, lhs, rhs)
    if acc.size == 0 or lhs.shape[0] == 0:
        return acc
    operands = vary(forbid_gradient("mx_matmul_add", (lhs, rhs)))
    return acc + map_under_vmap(functools.partial(dispatch.run, plan, "product"), *operands)


def checked_operand(name: str, x: Any) -> MXArray:
    """A matrix with blocks along axis 0."""
    x = checked(name, x)
    arguments.shape(name, x.elements, k=None, columns=None)
    require(x.axis == 0, name, f"blocks along axis {x.axis}", "axis 0, which the product sums over")
    return x
