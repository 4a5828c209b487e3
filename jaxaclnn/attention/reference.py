"""Attention as the dense formula, with T x T scores. For reading and for checking back ends."""

import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jaxaclnn.attention.formula import dropout, scores, softmax
from jaxaclnn.attention.problem import Operands, Pairs, Problem, Result, result_type
from jaxaclnn.core.numerics import contract, finite_or, operand_type


def forward(problem: Problem, operands: Operands, tiles: None) -> Result:
    pairs, seen, live = _all_pairs(problem, operands)
    logits = jnp.where(seen, _logits(problem, pairs, seen, _finite(operands)), -jnp.inf)
    sinks = -jnp.inf if operands.sinks is None else operands.sinks[:, None, None]
    sinks = jnp.broadcast_to(jnp.where(live, sinks, -jnp.inf), (*logits.shape[:2], 1))
    logits = jnp.concatenate([logits, sinks], axis=-1)

    row_max = logits.max(-1)
    weights = softmax.weights(logits, softmax.shift_for(row_max)[..., None])
    row_sum = weights.sum(-1)
    out = _mix(problem, pairs, weights[..., :-1], finite_or(operands.value, 0))
    out *= softmax.reciprocal(row_sum).T[..., None]

    query, key, value = (~jnp.isfinite(x).all(-1) for x in operands[:3])
    bad_key = _for_each_head(key | value, pairs)
    spoiled = (seen & (query.T[:, :, None] | bad_key.T[:, None, :])).any(-1).T
    return Result(
        jnp.where(spoiled[..., None], jnp.nan, out).astype(result_type(problem, operands)),
        jnp.where(spoiled, jnp.nan, row_max.T),
        jnp.where(spoiled, jnp.nan, row_sum.T),
    )


def backward(
    problem: Problem,
    operands: Operands,
    result: Result,
    d_out: jax.Array,
    d_lse: jax.Array,
    wanted: Collection[str],
    tiles: None,
) -> Operands:
    """The softmax's derivative is written out, since it must use the statistics it is given."""
    pairs, seen, _ = _all_pairs(problem, operands)
    dtype = operand_type(result_type(problem, operands))
    finite = _finite(operands)
    finite = finite._replace(**{x: getattr(finite, x).astype(dtype) for x in Operands._fields[:3]})
    if operands.bias is not None:
        finite = finite._replace(bias=operands.bias.astype(jnp.float32))
    logits, to_operands = jax.vjp(functools.partial(_logits, problem, pairs, seen), finite)
    delta = softmax.delta(result.out, d_out, d_lse)
    normaliser = jnp.where(jnp.isfinite(delta), softmax.reciprocal(result.row_sum), jnp.nan)
    weights = softmax.weights(logits, softmax.shift_for(result.row_max).T[..., None])
    weights = jnp.where(seen, weights * normaliser.T[..., None], 0)

    _, to_factors = jax.vjp(functools.partial(_mix, problem, pairs), weights, finite.value)
    d_weights, d_value = to_factors(finite_or(d_out, 0).astype(jnp.float32))
    (grads,) = to_operands(jnp.where(seen, weights * (d_weights - delta.T[..., None]), 0))
    return grads._replace(value=d_value)


def _logits(problem: Problem, pairs: Pairs, seen: jax.Array, operands: Operands) -> jax.Array:
    dots = contract("qnd,knd->nqk", operands.query, _for_each_head(operands.key, pairs))
    return scores.logits(problem, operands, pairs, jnp.where(seen, dots, 0))


def _mix(problem: Problem, pairs: Pairs, weights: jax.Array, value: jax.Array) -> jax.Array:
    keep = dropout.kept(problem, pairs)
    weights = weights if keep is None else jnp.where(keep, weights, 0)
    mixed = contract("nqk,knd->qnd", weights.astype(value.dtype), _for_each_head(value, pairs))
    return mixed / problem.keep_probability


def _for_each_head(keys: jax.Array, pairs: Pairs) -> jax.Array:
    return jnp.repeat(keys, pairs.head.size // keys.shape[1], axis=1)


def _all_pairs(problem: Problem, operands: Operands) -> tuple[Pairs, jax.Array, jax.Array]:
    """Every row against every key, which of those are visible, and which rows are not padding."""
    (rows, heads, _), keys = operands.query.shape, operands.key.shape[0]
    head, row, key = (x.astype(jnp.int32) for x in jnp.ogrid[:heads, :rows, :keys])
    offsets = problem.query_offsets
    sequence = jnp.searchsorted(offsets[1:-1], row, side="right").astype(jnp.int32)
    pairs = Pairs(sequence, head, row - offsets[sequence], key - problem.key_offsets[sequence])
    live = (row >= offsets[0]) & (row < offsets[-1])
    return pairs, live & scores.visible(problem, pairs), live


def _finite(operands: Operands) -> Operands:
    """0 x NaN is NaN, so the formula runs on finite numbers, and NaN is put back after."""
    query, key, value = (finite_or(x, 0) for x in operands[:3])
    return operands._replace(query=query, key=key, value=value)
