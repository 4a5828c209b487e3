"""The kernel for 16-bit float rows and weights, either way round, and the layout of its operands.

A warpgroup stores 64 rows that are all its expert's straight from registers. A store cannot be
masked, so fewer rows go through shared memory, and leave it in runs of 32, 16, ... and 1.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.core.numerics import padded_to, round_up
from jaxaclnn.moe.gpu import gains
from jaxaclnn.moe.gpu.geometry import STRIP
from jaxaclnn.moe.gpu.products import Product
from jaxaclnn.moe.gpu.schedule import Schedule, Tile, plan_tiles, tiles_of
from jaxaclnn.moe.hopper.tiles import SQUARE, WARPGROUPS, FloatGeometry
from jaxaclnn.moe.hopper.tiles import GpuGroupedMatmulTiles as Tiles
from jaxaclnn.moe.hopper.walk import Walk, blocks_for, spare_rows
from jaxaclnn.moe.problem import Problem
from jaxaclnn.pallas import gpu
from jaxaclnn.pallas.ring import Ring


class Operands(NamedTuple):
    x: Any  # [m, k]
    weights: Any  # [e, k, n], or [e, n, k]
    factors: Any  # float32 [m and a tile more], or None


def laid_out(problem: Problem, tiles: Tiles) -> Product:
    """TMA reads zeros past an array's end, so arrays are copied only if their sizes are odd."""
    weights, m = problem.weights, len(problem.x)
    assert isinstance(weights, jax.Array)
    geometry = FloatGeometry(tiles, problem.columns, problem.transposed)
    x, factors = gains.narrowed_rows(problem, geometry.tile_rows + SQUARE)
    operands = Operands(tiled(x), problem.padded(weights, *_units(weights)), factors)
    schedule = plan_tiles(problem.offsets, m, geometry.tile_rows)
    shape = max(m, SQUARE), round_up(problem.columns, SQUARE)
    return Product(schedule, operands, geometry, _launch, shape)


def tiled(x: jax.Array) -> jax.Array:
    """Padded, if TMA cannot cut it into the pieces that `wgmma` reads."""
    return padded_to(x, *_units(x))


def _units(x: jax.Array) -> tuple[int, int]:
    return STRIP if x.shape[-2] >= SQUARE else SQUARE, SQUARE


def _launch(call: Product, out: jax.ShapeDtypeStruct, clears: bool) -> jax.Array:
    geometry, dtype = call.geometry, call.operands.x.dtype
    stages = geometry.tiles.stages
    matrix = (geometry.columns, SQUARE) if geometry.transposed else (SQUARE, geometry.columns)
    buffers = (
        gpu.swizzled((stages, geometry.row_shares, SQUARE, SQUARE), dtype),
        gpu.swizzled((stages, geometry.column_shares, *matrix), dtype),
    )
    copies = geometry.row_shares + geometry.column_shares
    return gpu.launch(
        functools.partial(_kernel, geometry, clears),
        [call.schedule, call.operands],
        name="float_grouped_matmul",
        out_shape=out,
        grid={"block": blocks_for(call, out.shape[1])},
        warpgroups=WARPGROUPS + 1,
        scratch_shapes=[
            Ring.scratch(buffers, stages, copies=copies, readers=WARPGROUPS, commits=False),
            plgpu.SMEM((WARPGROUPS, SQUARE, SQUARE), out.dtype),
        ],
        interpret=geometry.tiles.interpret,
        reduction_scratch_bytes=0,
    )


def _kernel(
    geometry: FloatGeometry,
    clears: bool,
    schedule: Schedule,
    operands: Operands,
    out: Any,
    ring: Ring,
    staging: Any,
) -> None:
    steps, (x, weights) = operands.x.shape[1] // SQUARE, ring.buffers
    row_share = gpu.warpgroup() if geometry.row_shares > 1 else 0
    column_share = gpu.warpgroup() if geometry.column_shares > 1 else 0

    def top_of(tile: Tile, share: Any) -> jax.Array:
        return pl.multiple_of(tile.top + share * SQUARE, STRIP)

    def left_of(column_tile: jax.Array, share: Any) -> jax.Array:
        return (column_tile * geometry.column_shares + share) * geometry.columns

    def fill(tile: Tile, step: jax.Array, slot: jax.Array) -> None:
        k = pl.ds(step * SQUARE, SQUARE)
        ring.claim(slot)
        for share in range(geometry.row_shares):
            ring.copy(slot, operands.x.at[pl.ds(top_of(tile, share), SQUARE), k], x.at[slot, share])
        for share in range(geometry.column_shares):
            columns = pl.ds(left_of(tile.column_tile, share), geometry.columns)
            window = (columns, k) if geometry.transposed else (k, columns)
            source = operands.weights.at[tile.expert_in(operands.weights), *window]
            ring.copy(slot, source, weights.at[slot, share])

    def load(tile: Tile, slot: jax.Array) -> jax.Array:
        return ring.go_round(steps, functools.partial(fill, tile), slot)

    def add_up(slot: jax.Array, total: Any) -> tuple[jax.Array, jax.Array]:
        def multiply(_: jax.Array, slot: jax.Array) -> None:
            ring.wait(slot)
            matrix = weights.at[slot, column_share]
            plgpu.wgmma(total, x.at[slot, row_share], matrix.T if geometry.transposed else matrix)
            plgpu.wgmma_wait(0)  # meanwhile the other warpgroup keeps the tensor cores busy
            ring.release(slot)

        slot = ring.go_round(steps, multiply, slot)
        return total[...], slot

    def compute(tile: Tile, slot: jax.Array) -> jax.Array:
        zeros = plgpu.ACC((SQUARE, geometry.columns), jnp.float32)
        total, slot = pl.run_scoped(functools.partial(add_up, slot), zeros)
        top = top_of(tile, row_share)
        if operands.factors is not None:
            own = operands.factors.at[pl.ds(top, SQUARE)]
            factors = plgpu.load(own, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
            total *= lax.broadcast_in_dim(factors, total.shape, (0,))
        left = left_of(tile.out_tile, column_share)
        _store(total.astype(out.dtype), tile, top, left, out, staging.at[gpu.warpgroup()])
        return slot

    def finish() -> None:
        if clears:
            _clear(schedule, out, staging.at[gpu.warpgroup()])
        plgpu.wait_smem_to_gmem(0)

    Walk(*tiles_of(schedule, out.shape[1], geometry.tile_columns)).run(ring, load, compute, finish)


def _store(total: jax.Array, tile: Tile, top: Any, left: Any, out: Any, staging: Any) -> None:
    """Stores the rows of `total` that are the expert's own; the others are another block's."""
    first = jnp.maximum(tile.start - top, 0)
    count = jnp.minimum(tile.stop - top, SQUARE) - first

    def store_whole(part: jax.Array, columns: Any) -> None:
        gpu.store_unchecked(out.at[pl.ds(top, SQUARE), columns], part)

    def store_some(part: jax.Array, columns: Any) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        gpu.store_unchecked(staging, part)
        plgpu.commit_smem()
        for run in (32, 16, 8, 4, 2, 1):
            row = first + (count & -2 * run)
            source, target = staging.at[pl.ds(row, run)], out.at[pl.ds(top + row, run), columns]
            copy = functools.partial(plgpu.copy_smem_to_gmem, source, target, commit_group=False)
            pl.when(count & run != 0)(copy)
        plgpu.commit_smem_to_gmem_group()

    for start in range(0, total.shape[1], SQUARE):
        arguments = total[:, start : start + SQUARE], pl.ds(left + start, SQUARE)
        inside = (left + start < out.shape[1]) & (count > 0)
        pl.when(inside & (count == SQUARE))(functools.partial(store_whole, *arguments))
        pl.when(inside & (count < SQUARE))(functools.partial(store_some, *arguments))


def _clear(schedule: Schedule, out: Any, staging: Any) -> None:
    """Writes zeros to the rows that have no expert."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    gpu.store_unchecked(staging, jnp.zeros(staging.shape, out.dtype))
    plgpu.commit_smem()

    @spare_rows(schedule, out.shape[0])
    def _(row: jax.Array) -> None:
        @pl.loop(0, out.shape[1], step=SQUARE)
        def _(left: jax.Array) -> None:
            plgpu.copy_smem_to_gmem(staging.at[:1], out.at[pl.ds(row, 1), pl.ds(left, SQUARE)])
