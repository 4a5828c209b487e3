"""Attention as the dense formula, with T x T scores. For reading and for checking back ends."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.attention import dropout, scores
from jaxaclnn.attention.problem import Operands, Pairs, Problem, Result
from jaxaclnn.numerics import contract, finite_or


def forward(problem: Problem, operands: Operands, tiles: object) -> Result:
    pairs, seen, _ = _all_pairs(problem, operands)
    result, _ = _formula(problem, _finite(operands))
    query, key, value = (~jnp.isfinite(x).all(-1) for x in operands[:3])
    bad_key = jnp.repeat(key | value, pairs.head.size // key.shape[1], axis=1)
    spoiled = (seen & (query.T[:, :, None] | bad_key.T[:, None, :])).any(-1).T
    return Result(*(_spoil(x, spoiled) for x in result))


def backward(
    problem: Problem,
    operands: Operands,
    result: Result,
    d_out: jax.Array,
    d_lse: jax.Array,
    wanted: Collection[str],
    tiles: object,
) -> Operands:
    def differentiable(operands: Operands) -> tuple[jax.Array, jax.Array]:
        result, lse = _formula(problem, operands)
        return result.out, lse

    _, pull_back = jax.vjp(differentiable, _finite(operands))
    (grads,) = pull_back((finite_or(d_out, 0), finite_or(d_lse, 0)))
    spoiled = ~jnp.isfinite(d_out.sum(-1, dtype=jnp.float32) + d_lse + result.row_sum)
    reached = _all_pairs(problem, operands)[1] & spoiled.T[:, :, None]
    keys, key_heads, _ = operands.key.shape
    bad_key = reached.any(1).reshape(key_heads, -1, keys).any(1).T
    return grads._replace(
        query=_spoil(grads.query, reached.any(2).T),
        key=_spoil(grads.key, bad_key),
        value=_spoil(grads.value, bad_key),
    )


def _formula(problem: Problem, operands: Operands) -> tuple[Result, jax.Array]:
    """The result and its log-sum-exp, for finite query, key and value."""
    pairs, seen, live = _all_pairs(problem, operands)
    query = operands.query
    key, value = (jnp.repeat(x, query.shape[1] // x.shape[1], axis=1) for x in operands[1:3])
    logits = scores.logits(problem, operands, pairs, contract("qnd,knd->nqk", query, key))
    sinks = -jnp.inf if operands.sinks is None else operands.sinks[:, None, None]
    sinks = jnp.broadcast_to(jnp.where(live, sinks, -jnp.inf), (*logits.shape[:2], 1))
    logits = jnp.concatenate([jnp.where(seen, logits, -jnp.inf), sinks], axis=-1)

    row_max = lax.stop_gradient(logits.max(-1))
    weights = jnp.exp(logits - scores.shift_for(row_max)[..., None])
    row_sum = weights.sum(-1)
    weights = weights[..., :-1]
    keep = dropout.kept(problem, pairs)
    if keep is not None:
        weights = jnp.where(keep, weights, 0)
    out = contract("nqk,knd->nqd", weights.astype(value.dtype), value)
    out *= scores.reciprocal(row_sum)[..., None] / problem.keep_probability
    lse = row_max + jnp.log(jnp.where(row_sum == 0, 1, row_sum))
    return Result(out.swapaxes(0, 1).astype(query.dtype), row_max.T, row_sum.T), lse.T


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
    """0 x NaN is NaN, so the formula runs on finite numbers, and `_spoil` puts NaN back."""
    query, key, value = (finite_or(x, 0) for x in operands[:3])
    return operands._replace(query=query, key=key, value=value)


def _spoil(x: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.where(rows[..., None] if x.ndim == 3 else rows, jnp.nan, x)
