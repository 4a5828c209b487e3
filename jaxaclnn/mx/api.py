"""`mx_matmul_add`: checks the arguments and hands them to a back end."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.core.export import names_symbolic_sizes
from jaxaclnn.errors import require
from jaxaclnn.mx import backends, vjp
from jaxaclnn.mx.format import MXArray, checked


@names_symbolic_sizes
def mx_matmul_add(
    acc: ArrayInput, lhs: MXArray, rhs: MXArray, *, implementation: backends.Implementation = None
) -> jax.Array:
    """`acc + lhs.T @ rhs`, summed in float32; in place when `acc` is donated or a loop's carry.

    Every scale code is honoured exactly, and NaN reaches only its own row or column. The result
    is differentiable by `acc`; differentiating by the operands raises.

    Args:
        acc: float32 [m, n].
        lhs: `MXArray` [k, m] with blocks along axis 0. k need not be a multiple of 32.
        rhs: `MXArray` [k, n] with blocks along axis 0, of either FP8 type.
        implementation: None for the fastest back end, a back end's name, or tile sizes for a
            kernel: `TpuMXTiles` or `GpuMXTiles`.

    Unlike CANN's operator, scales come one row a block, not in pairs.

    Examples:
        >>> x = jaxaclnn.mx_quantize(jnp.full((40, 1), 2.0))
        >>> jaxaclnn.mx_matmul_add(jnp.ones((1, 1)), x, x).tolist()
        [[161.0]]
    """
    lhs, rhs = checked_operand("lhs", lhs), checked_operand("rhs", rhs)
    arguments.shape("rhs", rhs.elements, k=lhs.shape[0], n=None)
    acc = arguments.array("acc", acc, (jnp.float32,))
    arguments.shape("acc", acc, m=lhs.shape[1], n=rhs.shape[1])
    return vjp.matmul_add(backends.request("mx_matmul_add", implementation), acc, lhs, rhs)


def checked_operand(name: str, x: Any) -> MXArray:
    """A matrix with blocks along axis 0."""
    x = checked(name, x)
    arguments.shape(name, x.elements, k=None, columns=None)
    require(x.axis == 0, name, f"blocks along axis {x.axis}", "axis 0, which the product sums over")
    return x
