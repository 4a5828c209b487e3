"""`mx_matmul_add`: checks the arguments and hands them to a back end."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn import arguments, dispatch, sharding
from jaxaclnn.arguments import ArrayInput
from jaxaclnn.dispatch import Backend, Plan, Request
from jaxaclnn.errors import require
from jaxaclnn.mx import ascend, shards
from jaxaclnn.mx.format import MXArray, checked
from jaxaclnn.mx.gpu import tiles as gpu
from jaxaclnn.mx.tpu import tiles as tpu
from jaxaclnn.transforms import forbid_gradient, full, map_under_vmap, vary

# Each has `matmul_add(acc, lhs, rhs)`, where an `acc` of None stands for zeros.
BACKENDS = {
    "xla": Backend("jaxaclnn.mx.xla"),
    "reference": Backend("jaxaclnn.mx.reference"),
    "pallas_tpu": Backend("jaxaclnn.mx.tpu.kernel", tpu.TpuMXTiles, tpu.default_tiles),
    "pallas_gpu": Backend("jaxaclnn.mx.gpu.call", gpu.GpuMXTiles, gpu.default_tiles),
    "ascend": ascend.BACKEND,
}
Implementation = str | tpu.TpuMXTiles | gpu.GpuMXTiles | None


def mx_matmul_add(
    acc: ArrayInput, lhs: MXArray, rhs: MXArray, *, implementation: Implementation = None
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
def matmul_add(wish: Request, acc: jax.Array | None, lhs: MXArray, rhs: MXArray) -> jax.Array:
    """Runs checked arguments. Without `acc`, no zeros are written only to be read back."""
    if sharding.is_explicit((acc, lhs, rhs)):
        return shards.on_each_shard(functools.partial(matmul_add, wish), acc, lhs, rhs)
    plan = dispatch.choose(wish, BACKENDS, acc, lhs, rhs)
    if 0 in (*lhs.shape, *rhs.shape):
        shape = lhs.shape[1], rhs.shape[1]
        return full(shape, 0, jnp.float32, like=(lhs, rhs)) if acc is None else acc
    return _run(plan, *vary((acc, *forbid_gradient("mx_matmul_add", (lhs, rhs)))))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(plan: Plan, acc: jax.Array | None, lhs: MXArray, rhs: MXArray) -> jax.Array:
    return map_under_vmap(functools.partial(dispatch.run, plan, "matmul_add"), acc, lhs, rhs)


@_run.defjvp
def _run_tangent(plan: Plan, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Only `acc` can have a tangent, since the operands have refused theirs."""
    return _run(plan, *primals), tangents[0]


def checked_operand(name: str, x: Any) -> MXArray:
    """A matrix with blocks along axis 0."""
    x = checked(name, x)
    arguments.shape(name, x.elements, k=None, columns=None)
    require(x.axis == 0, name, f"blocks along axis {x.axis}", "axis 0, which the product sums over")
    return x
