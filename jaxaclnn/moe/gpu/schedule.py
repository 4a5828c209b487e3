"""Which tiles a product has."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxaclnn.moe.gpu.geometry import STRIP


class Tile(NamedTuple):
    """A block of one expert's results."""

    expert: Any
    top: Any  # on Hopper a multiple of 8, so that TMA can start there
    start: Any  # the expert's rows, of which the tile may hold only some
    stop: Any
    column_tile: Any  # of the weights
    out_tile: Any  # likewise of the results, which may be only some of the columns
    experts: int  # of the call
    first_expert: Any  # as in `Problem`

    def expert_in(self, part: Any) -> Any:
        """Its place in a part of the weights, which is a whole stack's unless it was padded."""
        return self.expert if part.shape[0] == self.experts else self.first_expert + self.expert


class Schedule(NamedTuple):
    row_tiles: Any  # int32 [most, 4]: the first fields of a `Tile`
    ends: Any  # int32 [e]: how many row tiles there are up to each expert
    offsets: Any
    first_column: Any = None  # int32 [1], at the start of a tile; None for 0
    first_expert: Any = None  # int32 [1], if the weights are a stack


def plan_tiles(offsets: jax.Array, m: int, rows: int, alignment: int = STRIP) -> Schedule:
    """Covers each expert's rows with tiles of `rows`; an expert without any gets none.

    Sums over comparisons stand in for scans and gathers, which would each take a launch.
    """
    starts, stops, busy = offsets[:-1], offsets[1:], min(len(offsets) - 1, m)
    tops, experts = starts // alignment * alignment, jnp.arange(len(starts), dtype=jnp.int32)
    counts = jnp.where(stops > starts, (stops - tops + rows - 1) // rows, 0)
    ends = jnp.where(experts[None] <= experts[:, None], counts[None], 0).sum(1, dtype=jnp.int32)
    shape = (m + busy * (alignment - 1)) // rows + busy, 4, len(experts)
    number, field = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
    expert, top, start, stop, count, end = (
        jnp.broadcast_to(x, shape) for x in (experts, tops, starts, stops, counts, ends)
    )
    own = number - (end - count)
    fields = lax.select_n(field, expert, top + own * rows, start, stop)
    row_tiles = jnp.where((own >= 0) & (own < count), fields, 0).sum(2, dtype=jnp.int32)
    return Schedule(row_tiles, ends, offsets)


def tiles_of(schedule: Schedule, n: int, width: int) -> tuple[Any, Callable[[jax.Array], Tile]]:
    """In a kernel: how many there are over `n` columns, and each by its number.

    Columns run fastest, so that the blocks at work share their rows in L2.
    """
    column_tiles, experts = pl.cdiv(n, width), schedule.ends.shape[0]

    def tile(number: jax.Array) -> Tile:
        fields = [schedule.row_tiles[lax.div(number, column_tiles), i] for i in range(4)]
        place, first = lax.rem(number, column_tiles), schedule.first_column
        skipped = 0 if first is None else lax.div(first[0], width)
        first_expert = None if schedule.first_expert is None else schedule.first_expert[0]
        return Tile._make([*fields, skipped + place, place, experts, first_expert])

    return schedule.ends[experts - 1] * column_tiles, tile
