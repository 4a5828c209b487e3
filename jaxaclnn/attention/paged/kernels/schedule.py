"""Lists a paged call's steps, and deals them out evenly to a chip's workers.

A row here is one query head of one token. Those of a key head stand together, token after token,
and are cut into tiles. A piece is what a tile holds of one sequence, and a step is a piece beside
one block of its keys. Steps are numbered through the whole call, and each worker (a thread block or
a core) takes one run of them. So a long context is split, and always at the same places.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.attention.formula.ranges import key_range, positions
from jaxaclnn.attention.formula.scores import Rows, slope_row
from jaxaclnn.attention.problem import Operands, Problem
from jaxaclnn.core.numerics import ceil_div

_FEWEST_STEPS = 2  # of a worker; with fewer, its partial result costs more than they do


class Pieces(NamedTuple):
    """Those in use come first, and have at least one step each."""

    sequence: Any
    first_row: Any  # in its tile
    rows: Any
    end: Any  # the number after its last step's
    block_offset: Any  # added to a step's number, gives its block of keys
    start: Any  # the keys that some row sees
    stop: Any
    common_start: Any  # the keys that every row of the tile sees
    common_stop: Any


class Visit(NamedTuple):
    """A worker's steps in one tile."""

    tile: Any
    first: Any
    end: Any
    piece: Any  # of the first step
    part: Any  # where the result goes; `parts.py` has the order


class Schedule(NamedTuple):
    """Flat int32 arrays, or a kernel's references to them."""

    pieces: Pieces
    tile_step: Any  # each tile's first, and then the number of steps
    tile_piece: Any
    worker_step: Any  # likewise
    worker_piece: Any
    worker_tile: Any
    worker_visits: Any

    @property
    def tiles(self) -> int:
        return self.tile_piece.shape[0]

    @property
    def workers(self) -> int:
        return self.worker_piece.shape[0]

    def visit(self, worker: Any, number: Any) -> Visit:
        """A number beyond the worker's visits gives its last one again."""
        last = jnp.maximum(self.worker_visits[worker] - 1, 0)
        tile = self.worker_tile[worker] + jnp.minimum(number, last)
        first = jnp.maximum(self.worker_step[worker], self.tile_step[tile])
        end = jnp.minimum(self.worker_step[worker + 1], self.tile_step[tile + 1])
        piece = jnp.maximum(self.worker_piece[worker], self.tile_piece[tile])
        begins_tile = (first == self.tile_step[tile]) & (first < end)
        return Visit(tile, first, end, piece, jnp.where(begins_tile, tile, self.tiles + worker))

    def next_piece(self, piece: Any, step: Any) -> jax.Array:
        """The piece of the step after `step`."""
        following = jnp.minimum(piece + 1, self.pieces.end.shape[0] - 1)
        return jnp.where(step + 1 < self.pieces.end[piece], piece, following)

    def first_key(self, piece: Any, step: Any, keys: int) -> jax.Array:
        return (step + self.pieces.block_offset[piece]) * keys

    def is_seen_by_all(self, piece: Any, first_key: Any, keys: int) -> jax.Array:
        start, stop = self.pieces.common_start[piece], self.pieces.common_stop[piece]
        return (first_key >= start) & (first_key + keys <= stop)


class TileRows(NamedTuple):
    """Vectors of [1 or Nkv, all tiles' rows]. Keys are counted inside their sequence."""

    sequence: Any  # -1 on padding
    scored: Rows

    def seen_in(self, sequence: Any) -> tuple[jax.Array, jax.Array]:
        """Each row's range among the keys of `sequence`."""
        return self.scored.start, jnp.where(self.sequence == sequence, self.scored.stop, 0)


def row_count(operands: Operands) -> int:
    """Of one key head."""
    return len(operands.query) * _group(operands)


def most_pieces(problem: Problem, operands: Operands, tile_rows: int) -> int:
    return ceil_div(row_count(operands), tile_rows) + problem.query_offsets.size - 1


def describe_rows(problem: Problem, operands: Operands, tile_rows: int) -> TileRows:
    tokens, group = len(operands.query), _group(operands)
    sequence, i = positions(problem.query_offsets, tokens)
    start, stop = key_range(problem, sequence, i)
    live = jnp.arange(tokens, dtype=jnp.int32) < problem.query_offsets[-1]

    def padded(x: jax.Array, fill: int = 0) -> jax.Array:
        return jnp.pad(x, ((0, 0), (0, -x.shape[1] % tile_rows)), constant_values=fill)

    def spread(x: jax.Array, fill: int = 0) -> jax.Array:
        return padded(jnp.repeat(x, group)[None], fill)

    scored = Rows(spread(start), spread(stop))
    if operands.slopes is not None:
        assert problem.alibi_shift is not None
        slopes = operands.slopes[slope_row(operands.slopes, sequence)].reshape(tokens, -1, group)
        scored = scored._replace(
            slope=padded(slopes.swapaxes(0, 1).reshape(-1, tokens * group)),
            diagonal=spread(i + problem.alibi_shift[sequence]),
        )
    return TileRows(spread(jnp.where(live, sequence, -1), -1), scored)


def plan(rows: TileRows, most: int, tile_rows: int, keys: int, workers: int) -> Schedule:
    """`most` is `most_pieces`, and a step has `keys` keys."""
    sequence, starts, stops = rows.sequence[0], rows.scored.start[0], rows.scored.stop[0]
    number = jnp.arange(len(sequence), dtype=jnp.int32)
    begins = (number % tile_rows == 0) | (sequence != jnp.roll(sequence, 1))
    piece_of_row = jnp.cumsum(begins, dtype=jnp.int32) - 1
    edges = _count_below(piece_of_row, jnp.arange(most + 1, dtype=jnp.int32))
    first, last = edges[:-1], edges[1:] - 1
    own = sequence.at[first].get(mode="fill", fill_value=-1)
    # Ranges never move backwards, so a piece's first and last rows tell all.
    start, stop = starts.at[first].get(mode="clip"), stops[last]
    block = start // keys
    steps = jnp.where(own < 0, 0, jnp.maximum((stop + keys - 1) // keys - block, 1))
    before = jnp.cumulative_sum(steps, dtype=jnp.int32, include_initial=True)
    size = jnp.diff(edges)
    pieces = Pieces(
        sequence=own,
        first_row=first % tile_rows,
        rows=size,
        end=before[1:],
        block_offset=block - before[:-1],
        start=start,
        stop=stop,
        common_start=starts[last],
        common_stop=jnp.where(size == tile_rows, stops.at[first].get(mode="clip"), 0),
    )
    tile_piece, total = piece_of_row[::tile_rows], before[-1]
    tile_step = jnp.append(before[tile_piece], total[None])
    share = jnp.maximum((total + workers - 1) // workers, _FEWEST_STEPS)
    worker_step = jnp.minimum(jnp.arange(workers + 1, dtype=jnp.int32) * share, total)
    first_step, end = worker_step[:-1], worker_step[1:]
    worker_tile = jnp.minimum(_count_below(tile_step[1:], first_step + 1), len(tile_piece) - 1)
    visits = jnp.where(end > first_step, _count_below(tile_step, end) - worker_tile, 0)
    worker_piece = jnp.minimum(_count_below(pieces.end, first_step + 1), most - 1)
    return Schedule(pieces, tile_step, tile_piece, worker_step, worker_piece, worker_tile, visits)


def page_rows(
    table: Any, page_size: int, pages: int, first_entry: Any, key: Any
) -> tuple[jax.Array, jax.Array]:
    """In a kernel: the pool's row that holds `key`, and whether its page exists."""
    place, row = lax.div(key, jnp.int32(page_size)), lax.rem(key, jnp.int32(page_size))
    page = table[jnp.minimum(first_entry + place, table.shape[0] - 1)]
    return page * page_size + row, (page >= 0) & (page < pages)


def _group(operands: Operands) -> int:
    return operands.query.shape[1] // operands.key.shape[1]


def _count_below(rising: jax.Array, limits: jax.Array) -> jax.Array:
    """With no loop, for which a GPU would wait on the host."""
    method = "compare_all" if rising.size * limits.size <= 2**22 else "scan_unrolled"
    return jnp.searchsorted(rising, limits, method=method).astype(jnp.int32)
