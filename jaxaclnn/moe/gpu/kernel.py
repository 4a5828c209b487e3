"""The grouped matmul on a Hopper GPU: resident blocks take the tiles that have rows in turn.

Every warpgroup of a block walks the same tiles and steps, so the barriers' phases stay in step,
and the loader starts on the next tile while the others store the last.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.moe.gpu import registers
from jaxaclnn.moe.gpu.combine import sum_rows
from jaxaclnn.moe.gpu.product import Share, product
from jaxaclnn.moe.gpu.stages import Operands, Ring, Tile
from jaxaclnn.moe.gpu.tiles import STRIP, WARPGROUPS, Geometry, GpuGroupedMatmulTiles, misfit
from jaxaclnn.moe.problem import Problem
from jaxaclnn.moe.weights import Int4Weights, QuantizedWeights
from jaxaclnn.numerics import round_up
from jaxaclnn.pallas import gpu

# Three warpgroups start with 168 registers a thread, and these must not come to more.
_LOADER_REGISTERS, _COMPUTE_REGISTERS = 24, 240


class Schedule(NamedTuple):
    row_tiles: Any  # int32 [most, 4]: the first fields of a `Tile`
    counts: Any  # int32 [2]: the row tiles in use, and the rows that have an expert


def forward(problem: Problem, tiles: GpuGroupedMatmulTiles) -> jax.Array:
    if why_not := misfit(problem, tiles):
        raise NotImplementedError(f"the grouped matmul cannot run with {tiles}: {why_not}")
    m, geometry = len(problem.x), Geometry.of(problem, tiles)
    operands = _operands(problem, geometry)
    schedule = plan_tiles(problem.offsets, m, geometry.row_shares * tiles.rows)
    most = len(schedule.row_tiles) * _column_tiles(geometry, operands)
    geometry = replace(geometry, tiles=replace(tiles, blocks=min(tiles.blocks, most)))
    # At least a strip, because a store's shape is checked even if it never runs.
    shape = max(m, STRIP), operands.scale.shape[2]
    staging = geometry.tiles.blocks, WARPGROUPS, STRIP, geometry.columns
    rows, _ = gpu.launch(
        functools.partial(_kernel, geometry, problem.combine is None),
        [schedule, operands],
        name="grouped_matmul",
        out_shape=[jax.ShapeDtypeStruct(x, jnp.float32) for x in (shape, staging)],
        grid={"block": geometry.tiles.blocks},
        warpgroups=WARPGROUPS + 1,
        scratch_shapes=[Ring.scratch(geometry)],
        interpret=tiles.interpret,
        reduction_scratch_bytes=0,
    )
    if problem.combine is None:
        return rows[:m, : problem.columns]
    return sum_rows(rows, problem.combine, tiles.interpret)[:, : problem.columns]


def plan_tiles(offsets: jax.Array, m: int, rows: int) -> Schedule:
    """Covers each expert's rows with tiles of `rows`; an expert without any gets none."""
    starts, stops, busy = offsets[:-1], offsets[1:], min(len(offsets) - 1, m)
    tops = starts // STRIP * STRIP
    counts = jnp.where(stops > starts, (stops - tops + rows - 1) // rows, 0)
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    number = jnp.arange((m + busy * (STRIP - 1)) // rows + busy, dtype=jnp.int32)
    expert = (ends[None, :-1] <= number[:, None]).sum(1, dtype=jnp.int32)
    top = (tops - (ends - counts) * rows)[expert] + number * rows
    row_tiles = jnp.stack([expert, top, starts[expert], stops[expert]], 1)
    return Schedule(row_tiles, jnp.stack([ends[-1], offsets[-1]]))


def _operands(problem: Problem, geometry: Geometry) -> Operands:
    weights, tiles, m = problem.weights, geometry.tiles, len(problem.x)
    assert isinstance(weights, QuantizedWeights)
    rows = round_up(m, STRIP) + STRIP + geometry.row_shares * tiles.rows
    k, width = geometry.steps * geometry.depth, geometry.column_shares * geometry.columns

    def whole_columns(array: jax.Array | None) -> jax.Array | None:
        return None if array is None else _pad_last(array, width)

    x = jnp.pad(problem.x, ((0, 0), (0, k - geometry.k)))
    x = jnp.pad(registers.in_register_order(x), ((0, rows - m), (0, 0)), constant_values=8)
    factors = jnp.ones(m, jnp.float32) if problem.x_scale is None else problem.x_scale
    if problem.combine is not None and problem.combine.weights is not None:
        factors *= problem.combine.weights
    x_sums = None
    if weights.offset is not None:
        sums = problem.x.reshape(m, geometry.groups, -1).sum(-1, dtype=jnp.int32)
        spare_groups = max(k // geometry.size - geometry.groups, 0)
        x_sums = jnp.pad(sums.T.astype(jnp.float32), ((0, spare_groups), (0, rows - m)))
    scale, offset, bias = map(whole_columns, (weights.scale, weights.offset, problem.bias))
    factors = jnp.pad(factors, (0, rows - m))
    return Operands(x, _halfwords(weights), scale, offset, bias, factors, x_sums)


def _halfwords(weights: QuantizedWeights) -> jax.Array:
    """The same bytes, unless a row has to be padded to the 16 that TMA steps by."""
    if isinstance(weights, Int4Weights):
        return _pad_last(weights.packed, 4).view(jnp.int16)
    return _pad_last(weights.values, 16).view(jnp.int16)


def _pad_last(array: jax.Array, unit: int) -> jax.Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % unit)])


def _column_tiles(geometry: Geometry, operands: Operands) -> int:
    return operands.scale.shape[2] // (geometry.column_shares * geometry.columns)


def _kernel(
    geometry: Geometry,
    clears_padding: bool,
    schedule: Schedule,
    operands: Operands,
    out_ref: Any,
    staging: Any,
    ring: Ring,
) -> None:
    tiles, column_tiles = geometry.tiles, _column_tiles(geometry, operands)

    def for_each_tile(body: Callable[[Tile, jax.Array], jax.Array]) -> None:
        # Columns run fastest, so that the blocks at work share rows and experts in L2.
        block, total = lax.axis_index("block"), schedule.counts[0] * column_tiles

        def take(turn: jax.Array, slot: jax.Array) -> jax.Array:
            number = turn * tiles.blocks + block
            fields = [schedule.row_tiles[lax.div(number, column_tiles), i] for i in range(4)]
            return body(Tile._make([*fields, lax.rem(number, column_tiles)]), slot)

        lax.fori_loop(0, pl.cdiv(total - block, tiles.blocks), take, jnp.int32(0))

    def load(tile: Tile, slot: jax.Array) -> jax.Array:
        def fill(step: jax.Array, slot: jax.Array) -> jax.Array:
            ring.fill(geometry, operands, tile, step, slot)
            return ring.after(slot)

        return lax.fori_loop(0, geometry.steps, fill, slot)

    def compute(tile: Tile, slot: jax.Array) -> jax.Array:
        share = Share(geometry, operands, ring, tile)
        strips, slot = product(share, slot)
        own_staging = staging.at[lax.axis_index("block"), gpu.warpgroup()]
        for number, strip in enumerate(strips):
            _store(share, share.rows(number), strip, out_ref, own_staging)
        return slot

    @pl.when(gpu.warpgroup() == WARPGROUPS)
    def _() -> None:
        plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
        for_each_tile(load)
        for slot in range(tiles.stages):  # each is released once more than it is filled
            plgpu.barrier_wait(ring.released.at[slot])

    @pl.when(gpu.warpgroup() < WARPGROUPS)
    def _() -> None:
        plgpu.set_max_registers(_COMPUTE_REGISTERS, action="increase")
        for slot in range(tiles.stages):  # so that a first fill is like any other
            plgpu.barrier_arrive(ring.released.at[slot])
        for_each_tile(compute)
        if clears_padding:
            _clear_from(schedule.counts[1], out_ref, geometry)


def _store(share: Share, rows: Any, strip: jax.Array, out_ref: Any, staging: Any) -> None:
    """Stores the rows of a strip that are the expert's own; the others are another block's."""
    low = jnp.maximum(share.tile.start - rows.start, 0)
    high = jnp.minimum(share.tile.stop - rows.start, STRIP)

    @pl.when(high - low == STRIP)
    def _() -> None:
        out_ref[rows, share.columns] = strip

    @pl.when((high > low) & (high - low < STRIP))
    def _() -> None:  # a store cannot be masked, so the strip is put aside and copied by the row
        staging[...] = strip

        @pl.loop(low, high)
        def _(row: jax.Array) -> None:
            out_ref[rows.start + row, share.columns] = staging[row]


def _clear_from(first_row: jax.Array, out_ref: Any, geometry: Geometry) -> None:
    tiles, (m, n) = geometry.tiles, out_ref.shape
    own = first_row + lax.axis_index("block") * WARPGROUPS + gpu.warpgroup()

    @pl.loop(own, m, step=tiles.blocks * WARPGROUPS)
    def _(row: jax.Array) -> None:
        @pl.loop(0, n, step=geometry.columns)
        def _(column: jax.Array) -> None:
            out_ref[row, pl.ds(column, geometry.columns)] = jnp.zeros(geometry.columns, jnp.float32)
