"""Keeps NaN where it belongs around a kernel whose tiles span sequences.

0 x NaN is NaN, so a kernel gets zeros in place of whatever is not finite. NaN is then put into
the results whose range held such a row, which a running count of those rows tells.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.attention import ranged, scores
from jaxaclnn.attention.problem import Operands, Problem, Result
from jaxaclnn.attention.ranged import Ranges


class RowTerms(NamedTuple):
    """Of each row and head, [T, N]: `d_logits = exp(logit - lse) * (d_weights - delta)`."""

    lse: jax.Array  # +inf where the row has no weights, or is bad
    delta: jax.Array  # finite
    bad: jax.Array  # its result or its cotangent is not finite


def sees_bad_key(operands: Operands, ranges: Ranges) -> jax.Array:
    """[rows, N]: whether a key or value in the row's range is not finite."""
    query, key, value = operands[:3]
    seen = _any_within(_not_finite(key) | _not_finite(value), ranges)
    return jnp.repeat(seen, query.shape[1] // key.shape[1], 1)


def row_terms(result: Result, d_out: jax.Array, d_lse: jax.Array) -> RowTerms:
    delta = scores.softmax_delta(result.out, d_out, d_lse)
    lse = result.row_max + jnp.log(result.row_sum)
    bad = ~jnp.isfinite(delta) | jnp.isnan(lse)
    return RowTerms(jnp.where(bad | jnp.isinf(lse), jnp.inf, lse), jnp.where(bad, 0, delta), bad)


def finish_gradients(
    problem: Problem,
    operands: Operands,
    grads: Operands,
    bad: jax.Array,
    ranges: Ranges,
    row_ranges: Ranges,
) -> Operands:
    """Puts NaN into the gradients that `bad` rows reach, and sums the slopes' by sequence.

    `grads.slopes`, if wanted, comes as each row's share, [Tq, N].
    """
    (rows, _), (keys, key_heads, _) = bad.shape, operands.key.shape
    bad &= (ranges.stop > ranges.start)[:rows, None]
    reached = _any_within(bad.reshape(rows, key_heads, -1).any(-1), row_ranges)[:keys]
    d_slopes = None
    if grads.slopes is not None and operands.slopes is not None:
        d_slopes = _sum_by_sequence(_spoil(grads.slopes, bad), problem.query_offsets)
        d_slopes = d_slopes.sum(0, keepdims=True) if len(operands.slopes) == 1 else d_slopes
    d_key, d_value = _spoil(grads.key, reached), _spoil(grads.value, reached)
    return Operands(_spoil(grads.query, bad), d_key, d_value, slopes=d_slopes)


def _not_finite(x: jax.Array) -> jax.Array:
    # In floats, because a TPU's compiler takes seconds over a reduction of booleans.
    return jnp.where(jnp.isfinite(x), jnp.float32(0), 1).max(-1) > 0


def _any_within(flags: jax.Array, ranges: Ranges) -> jax.Array:
    """Whether each range holds a flagged entry, for each column of `flags`."""
    earlier = jnp.pad(jnp.cumsum(flags, 0, dtype=jnp.int32), ((1, 0), (0, 0)))
    start, stop = (earlier.at[x].get(mode="clip", indices_are_sorted=True) for x in ranges)
    return stop > start


def _spoil(x: jax.Array, where: jax.Array) -> jax.Array:
    return jnp.where(where if x.ndim == 2 else where[..., None], jnp.nan, x)


def _sum_by_sequence(x: jax.Array, offsets: jax.Array) -> jax.Array:
    """A scan that restarts with each sequence: a scatter would add in any order on a GPU."""

    def join(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return jnp.where(right[1], right[0], left[0] + right[0]), left[1] | right[1]

    restarts = ranged.positions(offsets, len(x))[1][:, None] == 0
    running, _ = lax.associative_scan(join, (x, restarts))
    return jnp.where((jnp.diff(offsets) > 0)[:, None], running[offsets[1:] - 1], 0)
