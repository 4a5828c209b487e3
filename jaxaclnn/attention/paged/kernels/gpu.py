"""The GPU kernel: one warpgroup copies pages a few steps ahead, and computes.

Decoding waits for memory and not for arithmetic, so there is no loading warpgroup. Two blocks share
a multiprocessor instead, and fill each other's pauses.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.attention.formula.scores import Scoring
from jaxaclnn.attention.gpu import blocks
from jaxaclnn.attention.gpu.blocks import PERIOD, along_rows
from jaxaclnn.attention.gpu.forward import weigh
from jaxaclnn.attention.paged.kernels import parts, schedule
from jaxaclnn.attention.paged.kernels.limits import GPU_ROWS, strip_width
from jaxaclnn.attention.paged.kernels.schedule import Schedule, TileRows
from jaxaclnn.attention.paged.problem import Paging
from jaxaclnn.attention.problem import Operands, Problem, Result
from jaxaclnn.pallas import gpu

# Reads the page table. For each run of a step's keys, by its place: its first row and its use.
Runs = Callable[[], dict[int, tuple[jax.Array, jax.Array]]]


class Memory(Protocol):
    """A block's shared memory, with a family's loads and products."""

    @property
    def stages(self) -> Sequence[Any]:
        """For keys and for values, each [stages, keys, width]."""

    def begin(self) -> None: ...

    def load_query(self, query: Any, head: jax.Array, rows: Any) -> None: ...

    def await_query(self) -> None: ...

    def fetch(self, slot: Any, wanted: Any, pools: Sequence[Any], head: Any, runs: Runs) -> None:
        """Starts a step's copies if it is `wanted`, with zeros for the runs that are not used."""

    def await_step(self, slot: jax.Array) -> None: ...

    def read(self, strip: Any) -> jax.Array: ...

    def widen(self, narrow: Any, wide: Any, dtype: Any) -> None:
        """From FP8 of that `dtype`."""

    def publish(self) -> None:
        """Lets the products see what was stored."""

    def dots(self, keys: Any) -> jax.Array: ...

    def add_product(self, total: jax.Array, weights: jax.Array, values: Any) -> jax.Array: ...

    def finish(self) -> None: ...


class Family(NamedTuple):
    name: str
    keys: int  # of a step
    stages: int
    memory: Memory  # to ask the launcher for
    pool: Callable[[jax.Array], jax.Array]  # in the shape that it takes


@dataclass(frozen=True)
class _Settings:
    scoring: Scoring
    page_size: int
    table_width: int
    keys: int  # of a step
    stages: int
    dtype: Any  # of the pages


class _Inputs(NamedTuple):
    plan: Schedule
    table: Any  # flat
    rows: TileRows
    query: Any
    pools: Any  # of keys and of values
    key_scale: Any


def forward(
    family: Family, problem: Problem, operands: Operands, paging: Paging, tiles: Any
) -> Result:
    query, pools, keys = operands.query, operands[1:3], family.keys
    key_heads, dtype, widest = operands.key.shape[1], operands.key.dtype, 2 * strip_width(*pools)
    rows = schedule.describe_rows(problem, operands, GPU_ROWS)
    most = schedule.most_pieces(problem, operands, GPU_ROWS)
    plan = schedule.plan(rows, most, GPU_ROWS, keys, max(tiles.blocks // key_heads, 1))
    # For FP8, one step's keys and values in the query's type.
    widened = [gpu.swizzled((keys, x.shape[2]), query.dtype, widest=widest) for x in pools]
    scoring = Scoring.of(problem, operands, coarse_tanh=True, keeps_zero=not tiles.interpret)
    sizes = paging.page_size, paging.table.shape[1], keys, family.stages
    matrices = parts.query_rows(operands, GPU_ROWS), [family.pool(x) for x in pools]
    (results,) = gpu.launch(
        functools.partial(_kernel, _Settings(scoring, *sizes, dtype)),
        [_Inputs(plan, paging.table.ravel(), rows, *matrices, paging.key_scale)],
        name=family.name,
        out_shape=[parts.shapes(operands, plan, GPU_ROWS)],
        grid={"worker": plan.workers, "head": key_heads},
        scratch_shapes=[family.memory, widened if dtype != query.dtype else None],
        interpret=tiles.interpret,
        approx_math=True,
        reduction_scratch_bytes=0,  # a row's values never leave their warp
    )
    return parts.merged(problem, operands, paging, plan, results)


def _kernel(
    settings: _Settings, inputs: _Inputs, results: Result, memory: Memory, widened: Any
) -> None:
    plan, worker, head = inputs.plan, lax.axis_index("worker"), lax.axis_index("head")
    first, end = plan.worker_step[worker], plan.worker_step[worker + 1]
    key_scale = None if inputs.key_scale is None else inputs.key_scale[head]

    def slot_of(step: jax.Array) -> jax.Array:
        return lax.rem(step, jnp.int32(settings.stages))

    def fetch(step: jax.Array, piece: jax.Array) -> jax.Array:
        runs = functools.partial(_runs, settings, inputs, piece, step)
        memory.fetch(slot_of(step), step < end, inputs.pools, head, runs)
        return plan.next_piece(piece, step)

    def visit_tile(number: jax.Array, piece_ahead: jax.Array) -> jax.Array:
        visit = plan.visit(worker, number)
        own = pl.ds(pl.multiple_of(visit.tile * GPU_ROWS, GPU_ROWS), GPU_ROWS)
        memory.load_query(inputs.query, head, own)

        def vector(x: Any) -> jax.Array:
            part = x.at[head if x.shape[0] > 1 else 0, own]
            return plgpu.load(part, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)

        rows = jax.tree.map(vector, inputs.rows)
        memory.await_query()

        def one_step(step: jax.Array, carry: Any) -> Any:
            state, piece, piece_ahead = carry
            first_key, slot = plan.first_key(piece, step, settings.keys), slot_of(step)
            memory.await_step(slot)
            ready = [x.at[slot] for x in memory.stages]
            if widened is not None:
                for narrow, wide in zip(ready, widened, strict=True):
                    memory.widen(narrow, wide, settings.dtype)
                memory.publish()
            keys, values = widened or ready
            is_clear = plan.is_seen_by_all(piece, first_key, settings.keys)
            pl.when(~is_clear)(lambda: _clean(memory, keys, values))
            dots = memory.dots(keys)
            dots = parts.nan_if_infinite(dots if key_scale is None else dots * key_scale)
            seen = rows.seen_in(plan.pieces.sequence[piece])
            so_far = state.row_max, state.row_sum
            new = weigh(settings.scoring, rows.scored, dots, first_key, *so_far, seen)
            out = memory.add_product(state.out * along_rows(new.decay, width), new.weights, values)
            state = Result(out, new.top, new.total)
            return state, plan.next_piece(piece, step), fetch(step + settings.stages, piece_ahead)

        width, top = results.out.shape[3], blocks.row_constant(GPU_ROWS, -jnp.inf)
        state = Result(blocks.zeros(GPU_ROWS, width), top, blocks.zeros(GPU_ROWS, PERIOD))
        start, piece = map(gpu.loop_start, (visit.first, visit.piece))
        carry = state, piece, piece_ahead
        state, _, piece_ahead = lax.fori_loop(start, visit.end, one_step, carry)
        # A value that every row sees is not cleaned, and has spoiled only its own column.
        row_sum = (state.row_sum + blocks.sum_by_thread(state.out * 0)).sum(1)
        for ref, result in zip(results, state._replace(row_sum=row_sum), strict=True):
            ref[visit.part, head] = result
        return piece_ahead

    start, piece = map(gpu.loop_start, (first, plan.worker_piece[worker]))
    memory.begin()
    piece_ahead = lax.fori_loop(start, start + settings.stages, fetch, piece)
    lax.fori_loop(0, plan.worker_visits[worker], visit_tile, piece_ahead)
    memory.finish()


def _runs(settings: _Settings, inputs: _Inputs, piece: Any, step: Any) -> dict[int, Any]:
    """All entries are read before the first copy, so that their latencies overlap."""
    pieces, size = inputs.plan.pieces, math.gcd(settings.keys, settings.page_size)
    pages = inputs.pools[0].shape[0] // settings.page_size
    first_key = inputs.plan.first_key(piece, step, settings.keys)
    first_entry = pieces.sequence[piece] * settings.table_width
    start, stop = pieces.start[piece], pieces.stop[piece]

    def run(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        row, exists = schedule.page_rows(inputs.table, settings.page_size, pages, first_entry, key)
        return row, exists & (key + size > start) & (key < stop)

    return {offset: run(first_key + offset) for offset in range(0, settings.keys, size)}


def _clean(memory: Memory, keys: Any, values: Any) -> None:
    """Makes every value finite. NaN in any column of a key spoils its score instead."""
    width = strip_width(keys, values)  # for the registers' sake
    marked = memory.read(keys.at[:, :width])
    for first in range(0, values.shape[1], width):
        strip = values.at[:, first : first + width]
        marked, strip[...] = parts.cleaned(marked, memory.read(strip))
    keys[:, :width] = marked
    memory.publish()
