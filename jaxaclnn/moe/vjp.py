"""Runs a described grouped matmul on a back end, with one gradient rule for float weights."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn import dispatch, sharding
from jaxaclnn.dispatch import Backend, Plan, Request
from jaxaclnn.moe import ascend, columns
from jaxaclnn.moe.gpu import tiles as gpu
from jaxaclnn.moe.problem import Combine, Problem, routed
from jaxaclnn.moe.tiles import GroupedMatmulTiles, default_tiles
from jaxaclnn.moe.tpu import tiles as tpu
from jaxaclnn.moe.weights import QuantizedWeights
from jaxaclnn.numerics import take_rows
from jaxaclnn.transforms import forbid_gradient, full, map_under_vmap, vary

BACKENDS = {
    "xla": Backend("jaxaclnn.moe.xla", GroupedMatmulTiles, default_tiles),
    "reference": Backend("jaxaclnn.moe.reference"),
    "pallas_tpu": Backend(
        "jaxaclnn.moe.tpu.kernel", tpu.TpuGroupedMatmulTiles, tpu.default_tiles, tpu.refusal
    ),
    "pallas_gpu": Backend(
        "jaxaclnn.moe.gpu.kernel", gpu.GpuGroupedMatmulTiles, gpu.default_tiles, gpu.refusal
    ),
    "ascend": ascend.BACKEND,
}
Implementation = (
    str | GroupedMatmulTiles | tpu.TpuGroupedMatmulTiles | gpu.GpuGroupedMatmulTiles | None
)
_NO_GRADIENT: Any = None  # the cotangent of an integer array


def request(operator: str, implementation: Any) -> Request:
    return dispatch.request(operator, implementation, BACKENDS)


def matmul(wish: Request, problem: Problem) -> jax.Array:
    """float32 [m, n], or [num_rows, n] with a combine."""
    if sharding.is_explicit(problem):
        return columns.on_each_shard(functools.partial(matmul, wish), problem)
    plan = dispatch.choose(wish, BACKENDS, problem)
    if isinstance(problem.weights, QuantizedWeights):
        problem = forbid_gradient("A grouped matmul with quantized weights", problem)
        return _forward(plan, vary(problem))
    return _float_matmul(plan, vary(problem))


def _forward(plan: Plan, problem: Problem) -> jax.Array:
    rows = len(problem.x) if problem.combine is None else problem.combine.num_rows
    if 0 in (rows, len(problem.x), *problem.weights.shape):
        return full((rows, problem.columns), 0, jnp.float32, like=problem.x)
    forward = functools.partial(dispatch.run, plan, "forward")
    return map_under_vmap(forward, problem)


def _backward(plan: Plan, problem: Problem, d_out: jax.Array) -> tuple[Problem]:
    x, weights, combine = problem.x, problem.weights, problem.combine
    assert isinstance(weights, jax.Array)
    live = routed(problem.offsets, len(x)) if combine is None else combine.kept()

    def inert(rows: jax.Array) -> jax.Array:
        return jnp.where(live[:, None] if rows.ndim == 2 else live, rows, 0)

    def factor(given: jax.Array | None) -> jax.Array:
        return inert(jnp.ones(len(x), jnp.float32) if given is None else given)

    d_rows = inert(d_out) if combine is None else take_rows(d_out, combine.row_index)
    x_scale = factor(problem.x_scale)
    routing_weights = factor(None if combine is None else combine.weights)
    both = (x_scale * routing_weights)[:, None]
    operand_type = x.dtype if x.dtype == weights.dtype else jnp.float32

    back = Problem(d_rows.astype(operand_type), weights, problem.offsets, transposed=True)
    d_unscaled = inert(_forward(plan, back))
    d_both = (inert(x).astype(jnp.float32) * d_unscaled).sum(-1)  # so no product is kept
    if x.size and weights.size:
        gradient = functools.partial(dispatch.run, plan, "weight_gradient")
        plain = Problem(inert(x), weights, problem.offsets)
        d_weights = map_under_vmap(gradient, plain, (d_rows * both).astype(operand_type))
    else:
        d_weights = jnp.zeros_like(weights)

    d_combine = None
    if combine is not None:
        d_routing = None if combine.weights is None else d_both * x_scale
        d_combine = Combine(_NO_GRADIENT, d_routing, combine.num_rows)
    d_x = (d_unscaled * both).astype(x.dtype)
    d_x_scale = None if problem.x_scale is None else d_both * routing_weights
    return (Problem(d_x, d_weights.astype(weights.dtype), _NO_GRADIENT, d_x_scale, d_combine),)


_float_matmul = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_float_matmul.defvjp(lambda plan, problem: (_forward(plan, problem), problem), _backward)
