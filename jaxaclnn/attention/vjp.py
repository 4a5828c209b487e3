"""Runs a described call on a back end, under one gradient rule that serves them all."""

import functools
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxaclnn import dispatch, sharding
from jaxaclnn.attention import ascend, heads, scores
from jaxaclnn.attention.gpu import tiles as gpu
from jaxaclnn.attention.problem import Operands, Problem, Result
from jaxaclnn.attention.tiles import AttentionTiles, default_tiles
from jaxaclnn.attention.tpu import tiles as tpu
from jaxaclnn.dispatch import Backend, Plan, Request
from jaxaclnn.transforms import full, map_under_vmap, vary

BACKENDS = {
    "xla": Backend("jaxaclnn.attention.xla", AttentionTiles, default_tiles),
    "reference": Backend("jaxaclnn.attention.reference"),
    "pallas_tpu": Backend(
        "jaxaclnn.attention.tpu.kernels", tpu.TpuAttentionTiles, tpu.default_tiles, tpu.refusal
    ),
    "pallas_gpu": Backend(
        "jaxaclnn.attention.gpu.kernels", gpu.GpuAttentionTiles, gpu.default_tiles, gpu.refusal
    ),
    "ascend": ascend.BACKEND,
}
Implementation = str | AttentionTiles | tpu.TpuAttentionTiles | gpu.GpuAttentionTiles | None

# The `checkpoint_name` of what the backward pass keeps from the forward one.
ATTENTION_RESIDUALS = "jaxaclnn_attention_residuals"


@jax.tree_util.register_static
class _Wanted(frozenset[str]):
    """The names of the operands whose gradients somebody asked for."""


def request(operator: str, implementation: Any) -> Request:
    return dispatch.request(operator, implementation, BACKENDS)


@functools.partial(jax.jit, static_argnums=0)
def attention(wish: Request, problem: Problem, operands: Operands) -> tuple[Result, jax.Array]:
    """The result and its log-sum-exp. The output and the log-sum-exp are differentiable."""
    if sharding.is_explicit(operands):
        return heads.on_each_shard(functools.partial(attention, wish), problem, operands)
    plan = dispatch.choose(wish, BACKENDS, problem, operands)
    return differentiable(plan, *vary((problem, operands)))


@functools.partial(jax.jit, static_argnums=0)
def gradients(
    wish: Request, problem: Problem, operands: Operands, result: Result, d_out: jax.Array
) -> Operands:
    """The backward pass alone: the gradients of query, key and value."""
    if sharding.is_explicit(operands):
        on_shard = functools.partial(gradients, wish)
        grads = heads.on_each_shard(on_shard, problem, operands, result, d_out)
        return Operands(*map(heads.gradient_of, operands[:3], grads[:3]))
    plan = dispatch.choose(wish, BACKENDS, problem, operands)
    d_lse = jnp.zeros_like(result.row_sum)
    return _gradients(plan, frozenset(), problem, operands, result, d_out, d_lse)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gradients(
    plan: Plan,
    wanted: frozenset[str],
    problem: Problem,
    operands: Operands,
    result: Result,
    d_out: jax.Array,
    d_lse: jax.Array,
) -> Operands:
    """The gradients of query, key, value and the other `wanted` operands; None for the rest."""
    arrays = problem, operands, result, d_out, d_lse = vary(
        (problem, operands, result, d_out, d_lse)
    )
    if _has_no_pairs(problem, operands):
        grads = jax.tree.map(jnp.zeros_like, operands)
    else:
        backward = functools.partial(dispatch.run, plan, "backward", wanted=wanted)
        grads = map_under_vmap(backward, *arrays)
    if operands.sinks is not None and "sinks" in wanted:
        grads = grads._replace(sinks=_sink_gradient(operands.sinks, result, d_out, d_lse))
    kept = {
        name: getattr(grads, name).astype(getattr(operands, name).dtype)
        for name in {"query", "key", "value", *wanted}
    }
    return Operands(**kept)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def differentiable(plan: Plan, problem: Problem, operands: Operands) -> tuple[Result, jax.Array]:
    result = _forward(plan, problem, operands)
    return result, _log_sum_exp(result)


def _attention_forward(plan: Plan, problem: Any, operands: Any) -> tuple[Any, Any]:
    wanted = _Wanted(n for n, x in operands._asdict().items() if x is not None and x.perturbed)
    problem, operands = custom_vjp_primal_tree_values((problem, operands))
    result = checkpoint_name(_forward(plan, problem, operands), ATTENTION_RESIDUALS)
    return (result, _log_sum_exp(result)), (wanted, problem, operands, result)


def _attention_backward(plan: Plan, residuals: Any, cotangents: Any) -> tuple[None, Operands]:
    wanted, problem, operands, result = residuals
    (d_out, d_max, d_sum), d_lse = cotangents
    if not isinstance(d_max, SymbolicZero) or not isinstance(d_sum, SymbolicZero):
        raise NotImplementedError(
            "softmax_max and softmax_sum have no gradient: apply jax.lax.stop_gradient to them, "
            "or differentiate the log-sum-exp of varlen_attention(..., return_lse=True)"
        )
    d_out, d_lse = (
        jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in (d_out, d_lse)
    )
    return None, _gradients(plan, wanted, problem, operands, result, d_out, d_lse)


differentiable.defvjp(_attention_forward, _attention_backward, symbolic_zeros=True)


def _forward(plan: Plan, problem: Problem, operands: Operands) -> Result:
    if not _has_no_pairs(problem, operands):
        forward = functools.partial(dispatch.run, plan, "forward")
        result = map_under_vmap(forward, problem, operands)
        # The backward pass may run on another back end, so all must agree on what they keep.
        chex.assert_shape([result.row_max, result.row_sum], operands.query.shape[:2])
        chex.assert_type(list(result), [operands.query.dtype, jnp.float32, jnp.float32])
        return result
    query = operands.query
    out = full((*query.shape[:2], operands.value.shape[2]), 0, query.dtype, like=query)
    row_max = full(query.shape[:2], -jnp.inf, jnp.float32, like=query)
    if operands.sinks is not None:
        live = jnp.arange(len(query), dtype=jnp.int32) < problem.query_offsets[-1]
        row_max = jnp.where(live[:, None], operands.sinks[None], row_max)
    return Result(out, row_max, jnp.exp(row_max - scores.shift_for(row_max)))


def _has_no_pairs(problem: Problem, operands: Operands) -> bool:
    """Whether an array is empty, in which case no back end could take a slice of it."""
    return problem.query_offsets.size < 2 or any(
        x.size == 0 for x in jax.tree.leaves((problem, operands))
    )


def _log_sum_exp(result: Result) -> jax.Array:
    return result.row_max + jnp.log(result.row_sum)


def _sink_gradient(
    sinks: jax.Array, result: Result, d_out: jax.Array, d_lse: jax.Array
) -> jax.Array:
    share = jnp.exp(sinks[None] - result.row_max) / result.row_sum
    delta = scores.softmax_delta(result.out, d_out, d_lse)
    return jnp.where(result.row_sum == 0, 0, -share * delta).sum(0)
