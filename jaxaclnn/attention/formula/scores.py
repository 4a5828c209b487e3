"""From the dot products of one block to its logits, for both passes of each back end in Python."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxaclnn.attention.formula import dropout, softmax, tables
from jaxaclnn.attention.formula.ranges import key_range
from jaxaclnn.attention.problem import Operands, Pairs, Problem

LOG2_E = math.log2(math.e)
_LARGE_CAP = 100.0
_LOWEST = float(jnp.finfo(jnp.float32).min)


def _rounded(product: jax.Array) -> jax.Array:
    """Keeps a product from being fused with the next addition, which would skip its rounding.

    A compiler may do that in one pass and not in the other, and at 1e10 it is a factor of e^512.
    """
    return jnp.maximum(product, _LOWEST)


class Rows(NamedTuple):
    """What scores need to know of each row, or None. In a block, each broadcasts along keys."""

    start: Any  # int32
    stop: Any
    diagonal: Any = None  # int32: the key whose position in the sequence is the row's own
    shift: Any = None  # float32, added to ALiBi's distance
    slope: Any = None  # float32
    first_word: Any = None  # uint32, for dropout
    second_word: Any = None


@dataclass(frozen=True)
class Scoring:
    """A call's static options, and the arithmetic on one block. `key` holds the keys' positions.

    A logit is `factor` times a score. Leaving the factor out of the scores saves a kernel a
    multiplication for each pair, since exp2 needs one anyway. Where a row's maximum is compared
    with other logits, all must be rounded alike, and only a power of two can be left out.
    """

    scale: float
    softcap: float | None
    alibi: bool
    alibi_root: bool
    keep_probability: float
    factor: float
    coarse_tanh: bool = False  # whether the compiler's own is too coarse to be multiplied by a cap
    keeps_zero: bool = False  # whether it keeps an addition of 0, as `ptxas` does and XLA does not

    @classmethod
    def of(
        cls,
        problem: Problem,
        operands: Operands,
        *,
        factored: bool = True,
        coarse_tanh: bool = False,
        keeps_zero: bool = False,
    ) -> "Scoring":
        alibi, multiplier = operands.slopes is not None, problem.softcap or problem.scale
        alone = operands.sinks is None and not problem.shares_statistics
        factored &= multiplier > 0 and not alibi and (alone or _is_power_of_two(multiplier))
        factor = multiplier if factored else 1.0
        terms = problem.scale, problem.softcap, alibi, problem.alibi_root
        return cls(*terms, problem.keep_probability, factor, coarse_tanh, keeps_zero)

    @property
    def has_exact_factor(self) -> bool:
        return _is_power_of_two(self.factor)

    def scores(
        self, dots: jax.Array, rows: Rows, key: jax.Array, bias: jax.Array | None = None
    ) -> jax.Array:
        """Scale, then the soft cap, then the bias and ALiBi. A bias needs a factor of 1."""
        # Adding 0 rounds a product at no cost, since the two become one FFMA.
        rounded = (lambda product: product + 0.0) if self.keeps_zero else _rounded
        if self.softcap is not None:
            dots = self._squashed(dots, self.softcap)
        if (multiplier := self.softcap or self.scale) != self.factor:
            dots = rounded(dots * multiplier)
        if bias is not None:
            dots += bias
        return dots - rounded(rows.slope * self.distance(rows, key)) if self.alibi else dots

    def distance(self, rows: Rows, key: jax.Array) -> jax.Array:
        """What ALiBi's slopes multiply."""
        signed = (rows.diagonal - key).astype(jnp.float32)
        if rows.shift is not None:
            signed += rows.shift
        return jnp.sqrt(jnp.abs(signed)) if self.alibi_root else jnp.abs(signed)

    def exp(self, difference: jax.Array) -> jax.Array:
        """e to the difference of two logits, from that of their scores."""
        return jnp.exp2(difference * (self.factor * LOG2_E))

    def kept(self, rows: Rows, key_word: jax.Array) -> jax.Array:
        return dropout.survives(self.keep_probability, rows.first_word, rows.second_word, key_word)

    def cap_slope(self, dots: jax.Array) -> jax.Array | float:
        """The derivative of the logits by `dots`, less the factor `scale`."""
        if self.softcap is None:
            return 1.0
        squashed = self._squashed(dots, self.softcap)
        return 1 - squashed * squashed

    def through_cap(self, d_logits: jax.Array, dots: jax.Array) -> jax.Array:
        """The gradient of `dots`, less the factor `scale`, which the sums get once at the end."""
        return d_logits if self.softcap is None else d_logits * self.cap_slope(dots)

    def finish(
        self, top_score: jax.Array, total: jax.Array, sink: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The top score and the row sum, both with the sink, and the summed values' factor."""
        share = 1 / self.keep_probability
        if sink is None:
            return top_score, total, share * softmax.reciprocal(total)
        row_max, total, decay = softmax.with_sink(top_score * self.factor, total, sink)
        return row_max * (1 / self.factor), total, share * decay * softmax.reciprocal(total)

    def _squashed(self, dots: jax.Array, softcap: float) -> jax.Array:
        """The capped score over the cap."""
        ratio = self.scale / softcap
        if not self.coarse_tanh:
            return jnp.tanh(dots * ratio)
        # 1 - 2 / (1 + e^2x), within 1e-6. A GPU has one instruction for rsqrt, and none to divide.
        root = jax.lax.rsqrt(1 + jnp.exp2(dots * (2 * LOG2_E * ratio)))
        squashed = 1 - 2 * root * root
        if softcap <= _LARGE_CAP:
            return squashed
        x = dots * ratio  # near 0, a large cap would magnify that error beyond the score's own
        return jnp.where(jnp.abs(x) < 1 / 16, x - x * x * x * (1 / 3), squashed)


def _is_power_of_two(x: float) -> bool:
    return math.frexp(x)[0] == 0.5


def visible(problem: Problem, pairs: Pairs) -> jax.Array:
    """Which pairs are inside their row's range and pass the dense mask."""
    start, stop = key_range(problem, pairs.sequence, pairs.i)
    seen = (pairs.j >= start) & (pairs.j < stop)
    if problem.mask is None:
        return seen
    marked = tables.read(problem, problem.mask_layout, problem.mask, pairs).astype(bool)
    return seen & (marked != problem.mask_hides)


def logits(problem: Problem, operands: Operands, pairs: Pairs, dots: jax.Array) -> jax.Array:
    """`Scoring.scores` for a block that is given by its pairs, with the dense bias."""
    bias = None
    if operands.bias is not None:
        entries = tables.read(problem, problem.bias_layout, operands.bias, pairs)
        bias = entries.astype(jnp.float32)
        if problem.bias_scale != 1:
            bias = -_rounded(-problem.bias_scale * bias)  # negated, so that -inf stays
    scoring = Scoring.of(problem, operands, factored=False)
    return scoring.scores(dots, rows_of(problem, operands, pairs), pairs.j, bias)


def rows_of(problem: Problem, operands: Operands, pairs: Pairs) -> Rows:
    """ALiBi's part of `Rows`, for keys that are counted inside their sequence."""
    slopes, shift = operands.slopes, problem.alibi_shift
    return Rows(
        start=None,
        stop=None,
        diagonal=pairs.i,
        shift=None if shift is None else shift[pairs.sequence].astype(jnp.float32),
        slope=None if slopes is None else slopes[slope_row(slopes, pairs.sequence), pairs.head],
    )


def slope_row(slopes: jax.Array, sequence: jax.Array) -> jax.Array:
    """The row of `slopes` that serves `sequence`."""
    return jnp.minimum(sequence, slopes.shape[0] - 1)
