"""Carries each row's top score, exactly, from a forward kernel to the backward ones.

A kernel subtracts scores and only then multiplies by `Scoring.factor`. `row_max` is the top score
times that factor, rounded, so it misses the score's last bits, and at 1e10 one of those is a factor
of e^1000. They travel in the last bits of `row_sum`, which no large log-sum-exp can show.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.attention.formula.scores import Scoring
from jaxaclnn.attention.problem import Result

_LAST_BITS = 7  # dividing `row_max` by the factor is off by at most three steps
_LARGE = 16.0


def result(scoring: Scoring, out: jax.Array, top: jax.Array, row_sum: jax.Array) -> Result:
    row_max = top * scoring.factor
    if scoring.has_exact_factor:
        return Result(out, row_max, row_sum)
    marked = _bits(row_sum) & ~_LAST_BITS | _bits(top) & _LAST_BITS
    return Result(out, row_max, jnp.where(_is_marked(row_max), _float(marked), row_sum))


def of(scoring: Scoring, result: Result) -> tuple[jax.Array, jax.Array]:
    """The top scores and the row sums that `result` was made from."""
    near, row_sum = result.row_max * (1 / scoring.factor), result.row_sum
    if scoring.has_exact_factor:
        return near, row_sum
    steps = (_bits(row_sum) - _bits(near) + 4 & _LAST_BITS) - 4
    is_marked = _is_marked(result.row_max)
    top = jnp.where(is_marked, _float(_bits(near) + steps), near)
    return top, jnp.where(is_marked, _float(_bits(row_sum) & ~_LAST_BITS), row_sum)


def _is_marked(row_max: jax.Array) -> jax.Array:
    return jnp.isfinite(row_max) & (jnp.abs(row_max) >= _LARGE)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
