"""From the dot products of one block to its logits, for every back end and both directions."""

import jax
import jax.numpy as jnp

from jaxaclnn.attention import tables
from jaxaclnn.attention.problem import Operands, Pairs, Problem
from jaxaclnn.attention.ranges import key_range


def visible(problem: Problem, pairs: Pairs) -> jax.Array:
    """Which pairs are inside their row's range and pass the dense mask."""
    start, stop = key_range(problem, pairs.sequence, pairs.i)
    seen = (pairs.j >= start) & (pairs.j < stop)
    if problem.mask is None:
        return seen
    marked = tables.read(problem, problem.mask_layout, problem.mask, pairs).astype(bool)
    return seen & (marked != problem.mask_hides)


def logits(problem: Problem, operands: Operands, pairs: Pairs, dots: jax.Array) -> jax.Array:
    """Scale, then the soft cap, then the bias and ALiBi, in float32."""
    if problem.softcap is None:
        scores = dots * problem.scale
    else:
        scores = problem.softcap * squashed(dots, problem.scale, problem.softcap)
    if operands.bias is not None:
        bias = tables.read(problem, problem.bias_layout, operands.bias, pairs)
        scores += problem.bias_scale * bias.astype(jnp.float32)
    if operands.slopes is not None:
        slope = operands.slopes[slope_row(operands.slopes, pairs.sequence), pairs.head]
        scores -= slope * alibi_distance(problem, pairs)
    return scores


def logit_slope(problem: Problem, dots: jax.Array) -> jax.Array | float:
    """The derivative of `logits` by `dots`."""
    if problem.softcap is None:
        return problem.scale
    return problem.scale * (1 - squashed(dots, problem.scale, problem.softcap) ** 2)


def slope_row(slopes: jax.Array, sequence: jax.Array) -> jax.Array:
    """The row of `slopes` that serves `sequence`."""
    return jnp.minimum(sequence, slopes.shape[0] - 1)


def alibi_distance(problem: Problem, pairs: Pairs) -> jax.Array:
    """What the slopes multiply."""
    shift = None if problem.alibi_shift is None else problem.alibi_shift[pairs.sequence]
    return distance(pairs.i - pairs.j, shift, problem.alibi_root)


def distance(behind: jax.Array, shift: jax.Array | None, root: bool) -> jax.Array:
    """ALiBi's distance for a key that is `behind` its row by so many positions."""
    signed = behind.astype(jnp.float32)
    if shift is not None:
        signed += shift.astype(jnp.float32)
    return jnp.sqrt(jnp.abs(signed)) if root else jnp.abs(signed)


def shift_for(row_max: jax.Array) -> jax.Array:
    """What to subtract before exp: the row's maximum, or 0 while the row has seen nothing."""
    return jnp.where(row_max == -jnp.inf, 0, row_max)


def reciprocal(row_sum: jax.Array) -> jax.Array:
    """1 / row_sum, or 0 for a row that has seen nothing."""
    empty = row_sum == 0
    return jnp.where(empty, 0, 1 / jnp.where(empty, 1, row_sum))


def softmax_delta(out: jax.Array, d_out: jax.Array, d_lse: jax.Array) -> jax.Array:
    """For each row, the term in `d_logits = weights * (d_weights - delta)`."""
    return (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1) - d_lse


def squashed(dots: jax.Array, scale: float, softcap: float) -> jax.Array:
    """The capped score over the cap."""
    return jnp.tanh(dots * (scale / softcap))
