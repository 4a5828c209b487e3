"""An attention call as the kernels see it: a few vectors with an entry for each row or key.

Positions here count along the packed arrays, so a tile may span sequences. Ranges never move
backwards, and so each key, too, is seen by one run of rows. A kernel loads a tile's share of the
vectors, shapes them to broadcast against its block of dot products, and hands them to `Scoring`.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxaclnn.attention import dropout, scores
from jaxaclnn.attention.problem import Operands, Problem
from jaxaclnn.attention.ranges import key_range
from jaxaclnn.numerics import segment_of_rows

LOG2_E = math.log2(math.e)
MAX_HEAD_SIZE = 256


class Ranges(NamedTuple):
    """Entry i sees the other side's entries from `start[i]` up to, not including, `stop[i]`."""

    start: jax.Array
    stop: jax.Array


class Bounds(NamedTuple):
    """For each tile, the run that some entry of it sees, and the run that all of them see."""

    start: jax.Array
    stop: jax.Array
    common_start: jax.Array
    common_stop: jax.Array


class Rows(NamedTuple):
    """What scores need to know of each row: [1, T] if all heads share it, else [N, T], or None."""

    start: Any  # int32
    stop: Any
    diagonal: Any = None  # int32: the key whose position in the sequence is the row's own
    shift: Any = None  # float32, added to ALiBi's distance
    slope: Any = None  # float32
    first_word: Any = None  # uint32, for dropout
    second_word: Any = None


def refusal(problem: Problem, operands: Operands, dtypes: tuple[Any, ...]) -> str | None:
    """Why a kernel for `dtypes` that knows only these vectors cannot take the call."""
    tables = {"dense mask": problem.mask, "bias": operands.bias, "drop mask": problem.keep_bits}
    for name, table in tables.items():
        if table is not None:
            return f"the kernel reads no {name}"
    if operands.query.dtype not in dtypes:
        names = " and ".join(jnp.dtype(dtype).name for dtype in dtypes)
        return f"the kernel takes {names}, not {operands.query.dtype}"
    if (size := max(operands.key.shape[2], operands.value.shape[2])) > MAX_HEAD_SIZE:
        return f"the kernel takes head sizes up to {MAX_HEAD_SIZE}, not {size}"
    return None


def positions(offsets: jax.Array, total: int) -> tuple[jax.Array, jax.Array]:
    """Each entry's sequence and its position there. Padding continues the last sequence."""
    sequence = jnp.minimum(segment_of_rows(offsets, total), offsets.size - 2)
    return sequence, jnp.arange(total, dtype=jnp.int32) - offsets[sequence]


def key_ranges(problem: Problem, total: int) -> Ranges:
    """The keys of each of `total` rows, which may be more than the query has."""
    sequence, i = positions(problem.query_offsets, total)
    first, end = problem.key_offsets[sequence], problem.key_offsets[sequence + 1]
    start, stop = key_range(problem, sequence, i)
    live = jnp.arange(total, dtype=jnp.int32) < problem.query_offsets[-1]
    start = jnp.where(live, jnp.minimum(first + start, end), end)
    return Ranges(start, jnp.clip(first + stop, start, end))


def transposed(ranges: Ranges, total: int) -> Ranges:
    """The rows that see each of `total` keys."""

    def reached(edges: jax.Array) -> jax.Array:
        counts = jnp.zeros(total, jnp.int32).at[edges].add(1, mode="drop", indices_are_sorted=True)
        return jnp.cumsum(counts, dtype=jnp.int32)

    return Ranges(reached(ranges.stop), reached(ranges.start))


def tile_bounds(ranges: Ranges, size: int) -> Bounds:
    """`size` divides the number of entries. A tile that sees nothing has start = stop = 0."""
    start, stop = (x.reshape(-1, size) for x in ranges)
    last = jnp.where(stop > start, stop, 0).max(1)
    first = jnp.where(stop > start, start, last[:, None]).min(1)
    return Bounds(first, last, start.max(1), stop.min(1))


def describe_rows(problem: Problem, operands: Operands, ranges: Ranges) -> Rows:
    """`Rows` for as many rows as `ranges` has."""
    sequence, i = positions(problem.query_offsets, len(ranges.start))
    rows = Rows(ranges.start[None], ranges.stop[None])
    if operands.slopes is not None:
        slope = operands.slopes[scores.slope_row(operands.slopes, sequence)].T
        rows = rows._replace(slope=slope, diagonal=(problem.key_offsets[sequence] + i)[None])
        if problem.alibi_shift is not None:
            rows = rows._replace(shift=problem.alibi_shift[sequence].astype(jnp.float32)[None])
    if problem.dropout_seed is not None:
        head = jnp.arange(operands.query.shape[1], dtype=jnp.int32)[:, None]
        first, second = dropout.row_words(problem, sequence[None], head, i[None])
        rows = rows._replace(first_word=first, second_word=second)
    return rows


def key_words(problem: Problem, total: int) -> jax.Array | None:
    """Dropout's uint32 for each of `total` keys."""
    if problem.dropout_seed is None:
        return None
    return dropout.key_word(problem, *positions(problem.key_offsets, total))


def sinks_of_rows(problem: Problem, operands: Operands, total: int) -> jax.Array | None:
    """float32 [N, `total`], with -inf for padding."""
    if operands.sinks is None:
        return None
    live = jnp.arange(total, dtype=jnp.int32) < problem.query_offsets[-1]
    return jnp.where(live[None], operands.sinks[:, None], -jnp.inf)


@dataclass(frozen=True)
class Scoring:
    """A call's static options, and the arithmetic on one block. `key` holds the keys' positions.

    A logit is `factor` times a score. Leaving the factor out of the scores saves a multiplication
    for each pair, since exp2 needs one anyway.
    """

    scale: float
    softcap: float | None
    alibi: bool
    alibi_root: bool
    keep_probability: float

    @classmethod
    def of(cls, problem: Problem, operands: Operands) -> "Scoring":
        alibi = (operands.slopes is not None, problem.alibi_root)
        return cls(problem.scale, problem.softcap, *alibi, problem.keep_probability)

    @property
    def factor(self) -> float:
        return self._multiplier if self._multiplier > 0 and not self.alibi else 1.0

    @property
    def _multiplier(self) -> float:
        return self.scale if self.softcap is None else self.softcap

    def scores(self, dots: jax.Array, rows: Rows, key: jax.Array) -> jax.Array:
        if self.softcap is not None:
            dots = scores.squashed(dots, self.scale, self.softcap)
        if self._multiplier != self.factor:
            dots *= self._multiplier
        return dots - rows.slope * self.distance(rows, key) if self.alibi else dots

    def distance(self, rows: Rows, key: jax.Array) -> jax.Array:
        return scores.distance(rows.diagonal - key, rows.shift, self.alibi_root)

    def exp(self, difference: jax.Array) -> jax.Array:
        """e to the difference of two logits, from that of their scores."""
        return jnp.exp2(difference * (self.factor * LOG2_E))

    def kept(self, rows: Rows, key_word: jax.Array) -> jax.Array:
        return dropout.survives(self.keep_probability, rows.first_word, rows.second_word, key_word)

    def through_cap(self, d_logits: jax.Array, dots: jax.Array) -> jax.Array:
        """The gradient of `dots`, less the factor `scale`, which the sums get once at the end."""
        if self.softcap is None:
            return d_logits
        squashed = scores.squashed(dots, self.scale, self.softcap)
        return d_logits * (1 - squashed * squashed)

    def finish(
        self, top_score: jax.Array, total: jax.Array, sink: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The row maximum, the row sum, and what to multiply the summed values by."""
        row_max, share = top_score * self.factor, 1 / self.keep_probability
        if sink is None:
            return row_max, total, share * scores.reciprocal(total)
        with_sink = jnp.maximum(row_max, sink)
        shift = scores.shift_for(with_sink)
        decay = jnp.exp(row_max - shift)
        total = total * decay + jnp.exp(sink - shift)
        return with_sink, total, share * decay * scores.reciprocal(total)
