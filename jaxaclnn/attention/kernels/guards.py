"""Keeps NaN where it belongs around a kernel whose tiles span sequences.

0 x NaN is NaN, so a kernel gets zeros in place of whatever is not finite. NaN is then put into
the results whose range held such a row, which a running count of those rows tells.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxaclnn.attention.formula import softmax
from jaxaclnn.attention.kernels.vectors import slope_gradient
from jaxaclnn.attention.problem import Operands, Problem, Ranges, Result


class RowTerms(NamedTuple):
    """Of each row and head, [T, N]: `d_logits = weights * (d_weights - delta)`."""

    idle: jax.Array  # it has no weights, or is bad
    delta: jax.Array  # finite
    bad: jax.Array  # its result or its cotangent is not finite


def sees_bad_key(operands: Operands, ranges: Ranges) -> jax.Array:
    """[rows, N]: whether a key or value in the row's range is not finite."""
    seen = any_within(bad_keys(operands), ranges)
    return jnp.repeat(seen, operands.query.shape[1] // operands.key.shape[1], 1)


def bad_keys(operands: Operands) -> jax.Array:
    """[Tkv, Nkv]: whether the key or its value is not finite."""
    key, value = operands.key, operands.value
    if key.shape == value.shape:  # one pass over both is a quarter faster on a GPU
        return _not_finite(jnp.where(jnp.isfinite(key), value, key))
    return _not_finite(key) | _not_finite(value)


def suspects(
    problem: Problem, operands: Operands, bad: jax.Array, ranges: Ranges, row_ranges: Ranges
) -> tuple[jax.Array, jax.Array]:
    """The rows and the keys that may not be finite, in any head.

    Such a number makes `bad` the rows whose pairs it is in, so it can only hide outside all pairs.
    The arrays are read only if the statistics are the caller's, and so may not show it.
    """
    rows, alone = bad.any(1), [x.stop <= x.start for x in (ranges, row_ranges)]
    reached = any_within(rows[:, None], row_ranges)[:, 0]
    rows, keys = rows | alone[0][: len(rows)], (reached | alone[1])[: len(operands.key)]
    if not problem.shares_statistics:
        return rows, keys
    return rows | _not_finite(operands.query).any(1), keys | bad_keys(operands).any(1)


def row_terms(result: Result, d_out: jax.Array, d_lse: jax.Array) -> RowTerms:
    delta = softmax.delta(result.out, d_out, d_lse)
    lse = softmax.log_sum_exp(result)
    bad = ~jnp.isfinite(delta) | jnp.isnan(lse)
    return RowTerms(bad | jnp.isinf(lse), jnp.where(bad, 0, delta), bad)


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
    bad = _with_keys(bad, ranges)
    reached = any_within(bad.reshape(rows, key_heads, -1).any(-1), row_ranges)[:keys]
    d_slopes = None
    if grads.slopes is not None:
        d_slopes = slope_gradient(problem, operands, _spoil(grads.slopes, bad))
    d_key, d_value = _spoil(grads.key, reached), _spoil(grads.value, reached)
    return Operands(_spoil(grads.query, bad), d_key, d_value, slopes=d_slopes)


def finish_slope_gradient(
    problem: Problem, operands: Operands, shares: jax.Array, bad: jax.Array, ranges: Ranges
) -> jax.Array:
    """The slopes' part of `finish_gradients`."""
    return slope_gradient(problem, operands, _spoil(shares, _with_keys(bad, ranges)))


def _with_keys(bad: jax.Array, ranges: Ranges) -> jax.Array:
    return bad & (ranges.stop > ranges.start)[: len(bad), None]


def _not_finite(x: jax.Array) -> jax.Array:
    # In floats, because a TPU's compiler takes seconds over a reduction of booleans.
    return jnp.where(jnp.isfinite(x), jnp.float32(0), 1).max(-1) > 0


def any_within(flags: jax.Array, ranges: Ranges) -> jax.Array:
    """Whether each range holds a flagged entry, for each column of `flags`."""
    earlier = jnp.pad(jnp.cumsum(flags, 0, dtype=jnp.int32), ((1, 0), (0, 0)))
    start, stop = (earlier.at[x].get(mode="clip", indices_are_sorted=True) for x in ranges)
    return stop > start


def _spoil(x: jax.Array, where: jax.Array) -> jax.Array:
    return jnp.where(where if x.ndim == 2 else where[..., None], jnp.nan, x)
