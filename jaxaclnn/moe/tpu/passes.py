"""The grouped matmul on a TPU: for each block of columns, a walk over the experts that have rows.

A grid step is a visit: one expert's share of one block of rows. Pallas fetches a block only when
its index changes, so each packed weight leaves HBM once.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxaclnn.core.numerics import ceil_div
from jaxaclnn.core.transforms import varying_axes
from jaxaclnn.dispatch.chips import LANES
from jaxaclnn.moe.combine import sum_rows
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Problem
from jaxaclnn.moe.tpu.decoder import Decoder
from jaxaclnn.moe.tpu.product import Expert, float_dot, integer_product
from jaxaclnn.moe.tpu.tiles import COLUMNS, ROW_UNIT, TpuGroupedMatmulTiles, vmem_bytes
from jaxaclnn.moe.xla.tiles import ACCELERATOR_COMBINE_ROWS
from jaxaclnn.pallas.tpu import launch


class Visits(NamedTuple):
    """For each grid step: the expert, the block of rows, and the expert's rows inside it."""

    expert: Any
    block: Any
    start: Any
    stop: Any

    def begins_expert(self, step: jax.Array) -> jax.Array:
        return (step == 0) | (self.expert[jnp.maximum(step - 1, 0)] != self.expert[step])


class Rows(NamedTuple):
    """What is fetched by block of rows."""

    x: Any
    factors: Any  # [m, 2]: each row's factor, and 1 if the row is kept


TileProduct: TypeAlias = Callable[[pl.Slice], jax.Array]  # float32 [rows of the tile, columns]


class Weights(NamedTuple):
    """How weights of one kind are fetched and multiplied."""

    operands: Any
    specs: Any
    scratch: Any
    begin_visit: Callable[..., TileProduct]  # takes the visits, the step, x, operands and scratch


def forward(problem: Problem, tiles: TpuGroupedMatmulTiles) -> jax.Array:
    combine = problem.combine
    if combine is None or tiles.fuse_combine:
        return _call(problem, tiles)
    rows = _call(dataclasses.replace(problem, x_scale=problem.row_factors(), combine=None), tiles)
    return sum_rows(rows, combine, ACCELERATOR_COMBINE_ROWS)


def plan_visits(offsets: jax.Array, m: int, block_rows: int) -> tuple[Visits, jax.Array, jax.Array]:
    """The visits in row order, how many have an expert, and how many there are in all.

    Those without an expert come last, one for each block that holds only padding. They name the
    last expert again, so that no weights are fetched for them. Spare entries do nothing.
    """
    blocks, experts = ceil_div(m, block_rows), len(offsets) - 1
    first, beyond = offsets[:-1] // block_rows, (offsets[1:] + block_rows - 1) // block_rows
    counts = jnp.where(offsets[1:] > offsets[:-1], beyond - first, 0)
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    step = jnp.arange(blocks + min(experts, m) - 1, dtype=jnp.int32)
    working = jnp.minimum(step, ends[-1] - 1)
    expert = (ends[None, :] <= working[:, None]).sum(1, dtype=jnp.int32)
    block = jnp.where(step < ends[-1], (beyond - ends)[expert], beyond[-1] - ends[-1]) + step
    block = jnp.minimum(block, blocks - 1)
    start, stop = (
        jnp.clip(offsets[expert + side] - block * block_rows, 0, block_rows) for side in (0, 1)
    )
    total = ends[-1] + blocks - beyond[-1]
    start, stop = (jnp.where(step < total, row, block_rows) for row in (start, stop))
    return Visits(expert, block, start, stop), ends[-1], total


def _call(problem: Problem, tiles: TpuGroupedMatmulTiles) -> jax.Array:
    (m, k), n, combine = problem.x.shape, problem.columns, problem.combine
    visits, working, total = plan_visits(problem.offsets, m, tiles.block_rows)
    if problem.first_expert is not None:
        visits = visits._replace(expert=problem.first_expert + visits.expert)

    def by_rows(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((tiles.block_rows, width), lambda j, i, plan, _: (plan.block[i], 0))

    body: Callable[..., None]
    steps: Any
    if combine is None:
        body, out_rows, steps, scalars, scratch = _store_rows, m, total, problem.offsets[-1:], []
        shape = tiles.block_rows, COLUMNS
        out_spec = pl.BlockSpec(shape, lambda j, i, plan, _: (plan.block[i], j))
    else:
        body, out_rows, steps = _add_rows, combine.num_rows, jnp.maximum(working, 1)
        # A dropped row adds zeros to token 0, which spares the kernel a branch for each row.
        scalars = jnp.pad(jnp.where(combine.kept(), combine.row_index, 0), (0, tiles.rows))
        scratch = [pltpu.VMEM((tiles.rows, COLUMNS), jnp.float32), pltpu.SMEM((1,), jnp.int32)]
        out_spec = pl.BlockSpec((out_rows, COLUMNS), lambda j, *_: (0, j))

    if tiles.interpret and varying_axes(steps):  # the interpreter cannot type such a grid
        steps = len(visits.block)
    weights = _decoded(problem, tiles) if problem.decodes else _as_stored(problem, tiles)
    return launch(
        functools.partial(body, tiles, weights.begin_visit),
        [visits, scalars],
        [_row_operands(problem), weights.operands],
        name="grouped_matmul",
        out_shape=jax.ShapeDtypeStruct((out_rows, n), jnp.float32),
        grid=(ceil_div(n, COLUMNS), steps),
        semantics=("parallel", "arbitrary"),
        in_specs=[Rows(by_rows(k), by_rows(2)), weights.specs],
        out_specs=out_spec,
        scratch_shapes=[weights.scratch, *scratch],
        vmem_limit_bytes=vmem_bytes(problem, tiles),
        interpret=tiles.interpret,
    )


def _as_stored(problem: Problem, tiles: TpuGroupedMatmulTiles) -> Weights:
    """Float weights, or integers that meet int8 rows."""
    k, weights = problem.x.shape[1], problem.weights

    def by_expert(array: jax.Array) -> pl.BlockSpec:
        if array.ndim == 2:  # the bias, whose rows lie eight to a tile
            return pl.BlockSpec((8, COLUMNS), lambda j, i, plan, _: (plan.expert[i] // 8, j))
        if problem.transposed:
            return pl.BlockSpec((None, COLUMNS, k), lambda j, i, plan, _: (plan.expert[i], j, 0))
        shape = None, array.shape[1], LANES if array.dtype == jnp.int32 else COLUMNS
        return pl.BlockSpec(shape, lambda j, i, plan, _: (plan.expert[i], 0, j))

    def begin_visit(visits: Visits, step: Any, x: Any, expert: Expert, _: None) -> TileProduct:
        if expert.scale is None:
            return lambda tile: float_dot(x[tile, :], expert.matrix[...], problem.transposed)
        own = _with_own_bias(expert, visits.expert[step])
        return lambda tile: integer_product(x, tile, own, tiles)

    if isinstance(weights, Packed):
        expert = Expert(weights.elements, weights.scale, weights.offset, problem.bias)
    else:
        expert = Expert(weights, None, None, None)
    return Weights(expert, jax.tree.map(by_expert, expert), None, begin_visit)


def _decoded(problem: Problem, tiles: TpuGroupedMatmulTiles) -> Weights:
    assert isinstance(problem.weights, Packed)
    decoder = Decoder(problem.weights, problem.transposed, tiles.depth)

    def begin_visit(visits: Visits, step: Any, x: Any, expert: Packed, widened: Any) -> TileProduct:
        pl.when(visits.begins_expert(step))(lambda: decoder.widen(expert, widened))
        return functools.partial(decoder.product, x, expert, widened, pl.program_id(0))

    return Weights(decoder.operands(), decoder.specs(), decoder.scratch(), begin_visit)


def _row_operands(problem: Problem) -> Rows:
    kept, combine = jnp.ones(len(problem.x), jnp.float32), problem.combine
    if combine is not None:
        kept = combine.kept().astype(jnp.float32)
    x = problem.x.astype(jnp.bfloat16) if problem.decodes else problem.x
    return Rows(x, jnp.stack([problem.row_factors(), kept], 1))


def _store_rows(
    tiles: TpuGroupedMatmulTiles,
    begin_visit: Callable[..., TileProduct],
    visits: Visits,
    routed_rows_ref: Any,
    rows: Rows,
    expert: Any,
    out_ref: Any,
    expert_scratch: Any,
) -> None:
    step = pl.program_id(1)
    product = begin_visit(visits, step, rows.x, expert, expert_scratch)
    holds_padding = (visits.block[step] + 1) * tiles.block_rows > routed_rows_ref[0]
    pl.when(holds_padding & (visits.start[step] == 0))(lambda: clear(out_ref))

    def store(tile: pl.Slice, owned: jax.Array) -> None:
        values, _ = _scaled_product(product, tile, rows)
        pltpu.store(out_ref.at[tile], values, mask=jnp.broadcast_to(owned, values.shape))

    for_each_tile(tiles, visits, store)


def _add_rows(
    tiles: TpuGroupedMatmulTiles,
    begin_visit: Callable[..., TileProduct],
    visits: Visits,
    tokens_ref: Any,
    rows: Rows,
    expert: Any,
    out_ref: Any,
    expert_scratch: Any,
    terms_ref: Any,
    first_term_ref: Any,
) -> None:
    """Adds each tile's terms while the next tile is multiplied.

    Adding is a chain of scalar work, loads and stores, which fits in the slots that the matmul
    leaves free only if both are in one stretch of code without branches.
    """
    step = pl.program_id(1)
    product = begin_visit(visits, step, rows.x, expert, expert_scratch)
    block_start = visits.block[step] * tiles.block_rows

    def add_terms(unroll: bool) -> None:
        first = first_term_ref[0]

        @pl.loop(0, tiles.rows, unroll=unroll)
        def _(row: jax.Array) -> None:
            out_ref[pl.ds(tokens_ref[first + row], 1), :] += terms_ref[pl.ds(row, 1), :]

    @pl.when(step == 0)
    def _() -> None:
        clear(out_ref)
        clear(terms_ref)
        first_term_ref[0] = 0

    def multiply(tile: pl.Slice, owned: jax.Array) -> None:
        add_terms(unroll=True)
        values, kept = _scaled_product(product, tile, rows)
        terms_ref[...] = jnp.where(owned & kept, values, 0)
        first_term_ref[0] = block_start + tile.start

    for_each_tile(tiles, visits, multiply)
    pl.when(step == pl.num_programs(1) - 1)(lambda: add_terms(unroll=False))


def for_each_tile(
    tiles: TpuGroupedMatmulTiles, visits: Visits, body: Callable[[pl.Slice, jax.Array], None]
) -> None:
    """Covers this visit's rows with calls of `body(tile, which of its rows are new)`."""
    step = pl.program_id(1)
    start, stop = visits.start[step], visits.stop[step]
    aligned = start // ROW_UNIT * ROW_UNIT

    @pl.loop(0, pl.cdiv(stop - aligned, tiles.rows))
    def _(number: jax.Array) -> None:
        wanted = aligned + number * tiles.rows
        top = pl.multiple_of(jnp.minimum(wanted, tiles.block_rows - tiles.rows), ROW_UNIT)
        row = top + lax.broadcasted_iota(jnp.int32, (tiles.rows, 1), 0)
        body(pl.ds(top, tiles.rows), (row >= jnp.maximum(start, wanted)) & (row < stop))


def _with_own_bias(expert: Expert, number: jax.Array) -> Expert:
    if expert.bias is None:
        return expert
    return expert._replace(bias=expert.bias[pl.ds(number % 8, 1), :])


def _scaled_product(
    product: TileProduct, tile: pl.Slice, rows: Rows
) -> tuple[jax.Array, jax.Array]:
    """The tile's results, and which of its rows the combine keeps."""
    factors = rows.factors[tile, :]
    return product(tile) * factors[:, :1], factors[:, 1:] > 0


def clear(ref: Any) -> None:
    """In a loop, so that the code does not grow with the block."""
    whole, rest = divmod(ref.shape[0], ROW_UNIT)

    def zero(start: Any, size: int) -> None:
        ref[pl.ds(start, size), :] = jnp.zeros((size, COLUMNS), jnp.float32)

    if whole:
        pl.loop(0, whole)(lambda i: zero(pl.multiple_of(i * ROW_UNIT, ROW_UNIT), ROW_UNIT))
    if rest:
        zero(whole * ROW_UNIT, rest)
