"""The TPU kernel: a tile of rows stays in VMEM for all key heads, while whole pages stream past.

A page holds each token's heads together, so a step first sorts its keys and values by head.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxaclnn.attention.formula import softmax
from jaxaclnn.attention.formula.scores import Scoring
from jaxaclnn.attention.paged.kernels import parts, schedule
from jaxaclnn.attention.paged.kernels.schedule import Schedule, TileRows
from jaxaclnn.attention.paged.problem import Paging
from jaxaclnn.attention.problem import Operands, Problem, Result
from jaxaclnn.attention.tpu import stream
from jaxaclnn.attention.tpu.layout import as_column, matmul, widened
from jaxaclnn.attention.tpu.tiles import VMEM_LIMIT, TpuAttentionTiles
from jaxaclnn.dispatch.chips import LANES
from jaxaclnn.pallas.tpu import launch

_FEW_ROWS = 32  # a piece that lies within so many, such as a single token, computes only those


@dataclass(frozen=True)
class _Settings:
    scoring: Scoring
    page_size: int
    table_width: int
    interpret: bool


class _Scratch(NamedTuple):
    state: Result  # each [Nkv, rows, 128]
    columns: TileRows  # each [1 or Nkv, rows, 128]
    pages: Any  # for keys and for values, each [2, keys, Nkv, 128]
    by_head: Any  # likewise, [Nkv, keys, 128] in the query's type
    arrived: Any


def forward(
    problem: Problem, operands: Operands, paging: Paging, tiles: TpuAttentionTiles
) -> Result:
    (size, keys), pools, key_heads = tiles.forward, operands[1:3], operands.key.shape[1]
    rows = schedule.describe_rows(problem, operands, size)
    most = schedule.most_pieces(problem, operands, size)
    plan = schedule.plan(rows, most, size, keys, tiles.cores)
    vectors = jax.tree.map(lambda x: x[:, None], rows)
    key_scale = None if paging.key_scale is None else paging.key_scale[:, None, None]
    key_scale = jax.tree.map(lambda x: jnp.tile(x, (1, 1, LANES)), key_scale)

    def vector(x: jax.Array) -> pl.BlockSpec:
        return pl.BlockSpec((len(x), 1, size), lambda *at: (0, 0, _visit(*at).tile))

    def part(x: jax.ShapeDtypeStruct) -> pl.BlockSpec:
        return pl.BlockSpec((None, *x.shape[1:]), lambda *at: (_visit(*at).part, 0, 0, 0))

    shapes = parts.shapes(operands, plan, size)
    statistic = jax.ShapeDtypeStruct((*shapes.row_max.shape[:2], 1, size), jnp.float32)
    shapes = Result._make((shapes.out, statistic, statistic))
    scratch = _Scratch(
        Result(*[pltpu.VMEM((key_heads, size, LANES), jnp.float32)] * 3),
        jax.tree.map(lambda x: pltpu.VMEM((len(x), size, LANES), x.dtype), rows),
        [pltpu.VMEM((2, keys, key_heads, LANES), x.dtype) for x in pools],
        [pltpu.VMEM((key_heads, keys, LANES), operands.query.dtype)] * 2,
        pltpu.SemaphoreType.DMA((2,)),
    )
    scoring = Scoring.of(problem, operands)
    settings = _Settings(scoring, paging.page_size, paging.table.shape[1], tiles.interpret)
    out, *statistics = launch(
        functools.partial(_kernel, settings),
        [plan, paging.table.ravel()],
        [parts.query_rows(operands, size), vectors, key_scale, pools],
        name="paged_attention",
        out_shape=shapes,
        grid=(plan.workers, plan.tiles),
        semantics=("parallel", "arbitrary"),
        in_specs=[
            pl.BlockSpec((key_heads, size, LANES), lambda *at: (0, _visit(*at).tile, 0)),
            jax.tree.map(vector, vectors),
            jax.tree.map(lambda x: pl.BlockSpec(x.shape, lambda *_: (0, 0, 0)), key_scale),
            stream.in_hbm(pools),
        ],
        out_specs=jax.tree.map(part, shapes),
        scratch_shapes=[scratch],
        vmem_limit_bytes=VMEM_LIMIT,
        interpret=tiles.interpret,
    )
    results = Result(out, *(x[:, :, 0] for x in statistics))
    return parts.merged(problem, operands, paging, plan, results)


def _visit(worker: Any, number: Any, plan: Schedule, table: Any) -> schedule.Visit:
    return plan.visit(worker, number)


def _kernel(
    settings: _Settings,
    plan: Schedule,
    table: Any,
    query: Any,
    vectors: TileRows,
    key_scale: Any,
    pools: Any,
    *results_and_scratch: Any,
) -> None:
    *results, scratch = results_and_scratch
    worker, number = pl.program_id(0), pl.program_id(1)
    visit, state = plan.visit(worker, number), scratch.state
    (key_heads, size, _), keys = query.shape, scratch.by_head[0].shape[1]
    copy_pages = functools.partial(_copy_pages, settings, plan, table, pools, scratch)

    def one_step(step: jax.Array, piece: jax.Array) -> jax.Array:
        following = plan.next_piece(piece, step)
        is_last = step + 1 == plan.worker_step[worker + 1]
        pl.when(~is_last)(lambda: copy_pages(following, step + 1, wait=False))
        copy_pages(piece, step, wait=True)
        _sort_by_head(scratch, step & 1, settings.interpret)
        first_key, first_row = plan.first_key(piece, step, keys), plan.pieces.first_row[piece]
        attend = functools.partial(
            _attend, settings.scoring, query, key_scale, scratch, plan.pieces.sequence[piece]
        )
        # Narrow floats lie in tiles of 16 rows.
        few = pl.multiple_of(jnp.minimum(first_row & -16, size - _FEW_ROWS), 16)

        def few_rows() -> None:
            for head in range(key_heads):  # unrolled, since each alone mostly waits
                attend(first_key, pl.ds(few, _FEW_ROWS), head)

        def all_rows() -> None:
            pl.loop(0, key_heads)(functools.partial(attend, first_key, slice(None)))

        lax.cond(first_row + plan.pieces.rows[piece] <= few + _FEW_ROWS, few_rows, all_rows)
        return following

    def store(head: Any) -> None:
        out, top, row_sum = results
        out[head], top[head] = state.out[head], state.row_max[head].T[:1]
        row_sum[head] = state.row_sum[head].T.sum(0, keepdims=True)

    def visit_tile() -> None:
        pl.when(number == 0)(lambda: copy_pages(visit.piece, visit.first, wait=False))
        for ref, start in zip(state, (0, -jnp.inf, 0), strict=True):
            ref[...] = jnp.full(ref.shape, start, ref.dtype)
        for vector, column in zip(*map(jax.tree.leaves, (vectors, scratch.columns)), strict=True):
            for head in range(column.shape[0]):
                column[head] = as_column(vector[head])
        lax.fori_loop(visit.first, visit.end, one_step, visit.piece)
        pl.loop(0, key_heads)(store)

    pl.when(number < plan.worker_visits[worker])(visit_tile)


def _copy_pages(
    settings: _Settings,
    plan: Schedule,
    table: Any,
    pools: Any,
    scratch: _Scratch,
    piece: Any,
    step: Any,
    *,
    wait: bool,
) -> None:
    """Starts a step's copies, or waits for them. What no row sees keeps its old contents."""
    slot, keys, pieces = step & 1, scratch.pages[0].shape[1], plan.pieces
    size, pages = math.gcd(keys, settings.page_size), pools[0].shape[0] // settings.page_size
    first_key = plan.first_key(piece, step, keys)
    first_entry = pieces.sequence[piece] * settings.table_width

    def copies_before(key: jax.Array) -> jax.Array:
        return lax.div(jnp.clip(key - first_key, 0, keys), jnp.int32(size))

    @pl.loop(copies_before(pieces.start[piece]), copies_before(pieces.stop[piece] + size - 1))
    def _(number: Any) -> None:
        key = first_key + number * size
        row, exists = schedule.page_rows(table, settings.page_size, pages, first_entry, key)
        targets = [x.at[slot, pl.ds(number * size, size)] for x in scratch.pages]

        @pl.when(exists)
        def _() -> None:
            for pool, target in zip(pools, targets, strict=True):
                source = pool.at[pl.ds(row, size)]
                copy = pltpu.make_async_copy(source, target, scratch.arrived.at[slot])
                copy.wait() if wait else copy.start()

        def clear() -> None:
            for target in targets:
                target[...] = jnp.zeros(target.shape, target.dtype)

        if wait:
            pl.when(~exists)(clear)


def _sort_by_head(scratch: _Scratch, slot: Any, interpret: bool) -> None:
    keys, values = (_each_head(pages.at[slot], interpret) for pages in scratch.pages)
    for head, pair in enumerate(zip(keys, values, strict=True)):
        for target, x in zip(scratch.by_head, parts.cleaned(*pair), strict=True):
            target[head] = x.astype(target.dtype)


def _each_head(pages: Any, interpret: bool) -> Iterator[jax.Array]:
    """Float32 [keys, 128] for each head. A load with a stride moves words of 32 bits."""
    (keys, heads, _), bits = pages.shape, 8 * pages.dtype.itemsize
    stride = heads * bits // 32
    if interpret:  # it can neither reshape nor reinterpret a reference
        words = pltpu.bitcast(pages[...].reshape(keys * heads, LANES), jnp.uint32)
    else:
        words = pages.reshape(keys * heads, LANES).bitcast(jnp.uint32)
    for first in range(stride):
        word = words[first::stride, :]
        for shift in range(0, 32, bits):
            if bits == 8:
                code = (word >> shift).astype(jnp.uint8)
                yield lax.bitcast_convert_type(code, pages.dtype).astype(jnp.float32)
            else:  # bfloat16 is the upper half of a float32
                yield lax.bitcast_convert_type(word >> shift << 32 - bits, jnp.float32)


def _attend(
    scoring: Scoring,
    query: Any,
    key_scale: Any,
    scratch: _Scratch,
    sequence: Any,
    first_key: Any,
    rows: Any,
    head: Any,
) -> None:
    """One step of the online softmax, for some rows of one key head."""
    state, (keys, values) = scratch.state, (x[head] for x in scratch.by_head)
    size = len(keys)
    own = jax.tree.map(lambda x: x[head if x.shape[0] > 1 else 0, rows], scratch.columns)
    dots = matmul(query[head, rows], keys, rhs_axis=1)
    if key_scale is not None:
        dots *= widened(key_scale[head], size)
    key = first_key + lax.broadcasted_iota(jnp.int32, dots.shape, 1)
    spread = jax.tree.map(lambda x: widened(x, size), own.scored)
    block = scoring.scores(parts.nan_if_infinite(dots), spread, key)
    start, stop = (widened(x, size) for x in own.seen_in(sequence))
    block = jnp.where((key >= start) & (key < stop), block, -jnp.inf)
    before = state.row_max[head, rows]
    state.row_max[head, rows] = top = jnp.maximum(before, block.max(1, keepdims=True))
    shift = softmax.shift_for(top)
    weights, decay = scoring.exp(block - widened(shift, size)), scoring.exp(before - shift)
    by_lane = functools.reduce(jnp.add, jnp.split(weights, size // LANES, axis=1))
    state.row_sum[head, rows] = state.row_sum[head, rows] * decay + by_lane
    mixed = matmul(weights.astype(values.dtype), values)
    state.out[head, rows] = state.out[head, rows] * decay + mixed
