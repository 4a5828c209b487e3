"""An attention call as the kernels see it: a few vectors with an entry for each row or key.

Positions here count along the packed arrays, so a tile may span sequences. Ranges never move
backwards, and so each key, too, is seen by one run of rows. A kernel loads a tile's share of the
vectors, shapes them to broadcast against its block of dot products, and hands them to `Scoring`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxaclnn.attention.formula import dropout, scores
from jaxaclnn.attention.formula.ranges import positions
from jaxaclnn.attention.formula.scores import Rows
from jaxaclnn.attention.problem import Operands, Problem, Ranges

MAX_HEAD_SIZE = 256


class Bounds(NamedTuple):
    """For each tile, the run that some entry of it sees, and the run that all of them see."""

    start: jax.Array
    stop: jax.Array
    common_start: jax.Array
    common_stop: jax.Array


def refusal(operands: Operands, dtypes: tuple[Any, ...]) -> str | None:
    """Why a Pallas kernel for `dtypes` cannot take these arrays."""
    if operands.query.dtype not in dtypes:
        names = " and ".join(jnp.dtype(dtype).name for dtype in dtypes)
        return f"the kernel takes {names}, not {operands.query.dtype}"
    if (size := max(operands.key.shape[2], operands.value.shape[2])) > MAX_HEAD_SIZE:
        return f"the kernel takes head sizes up to {MAX_HEAD_SIZE}, not {size}"
    return None


def tile_bounds(ranges: Ranges, size: int) -> Bounds:
    """`size` divides the number of entries. A tile that sees nothing has start = stop = 0."""
    start, stop = (x.reshape(-1, size) for x in ranges)
    last = jnp.where(stop > start, stop, 0).max(1)
    first = jnp.where(stop > start, start, last[:, None]).min(1)
    return Bounds(first, last, start.max(1), stop.min(1))


def describe_rows(problem: Problem, operands: Operands, ranges: Ranges) -> Rows:
    """`Rows` for the T rows that `ranges` has: [1, T] where all heads share one, else [N, T]."""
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


def slope_gradient(problem: Problem, operands: Operands, shares: jax.Array) -> jax.Array:
    """Sums each row's share, [Tq, N], by a scan: a scatter would add in any order on a GPU."""
    assert operands.slopes is not None
    offsets = problem.query_offsets

    def join(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return jnp.where(right[1], right[0], left[0] + right[0]), left[1] | right[1]

    restarts = positions(offsets, len(shares))[1][:, None] == 0
    running, _ = jax.lax.associative_scan(join, (shares, restarts))
    by_sequence = jnp.where((jnp.diff(offsets) > 0)[:, None], running[offsets[1:] - 1], 0)
    return by_sequence.sum(0, keepdims=True) if len(operands.slopes) == 1 else by_sequence
