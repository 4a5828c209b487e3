"""The kernel for the gradient of float weights. A block sums all of an expert's rows, in order.

An expert's first and last steps hold other experts' rows too. Those are zeroed in shared memory, in
both operands, since zero times NaN is NaN. An expert without rows takes no step and gets zeros.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.core.numerics import ceil_div
from jaxaclnn.moe.gpu import gains
from jaxaclnn.moe.gpu.geometry import STRIP
from jaxaclnn.moe.hopper.floats import tiled
from jaxaclnn.moe.hopper.tiles import SQUARE, WARPGROUPS, FloatGeometry, gradient_geometry
from jaxaclnn.moe.hopper.tiles import GpuGroupedMatmulTiles as Tiles
from jaxaclnn.moe.hopper.walk import Walk
from jaxaclnn.moe.problem import Problem
from jaxaclnn.pallas import gpu
from jaxaclnn.pallas.ring import Ring


class _Operands(NamedTuple):
    offsets: Any
    x: Any  # [m, k]
    d_rows: Any  # [m, n]
    factors: Any  # float32 [e], or None


class _Tile(NamedTuple):
    expert: Any
    start: Any  # its rows
    stop: Any
    top: Any  # of the tile, along k
    left: Any

    @property
    def steps(self) -> jax.Array:
        return jnp.where(self.stop > self.start, pl.cdiv(self.stop - self.row(0), SQUARE), 0)

    def row(self, step: Any) -> jax.Array:
        """The first of a step."""
        return pl.multiple_of((self.start & -STRIP) + step * SQUARE, STRIP)


def weight_gradient(problem: Problem, d_rows: jax.Array, tiles: Tiles) -> jax.Array:
    (e, k, n), dtype, factors = problem.weights.shape, problem.x.dtype, None
    if d_rows.dtype != dtype:
        d_rows, factors = gains.by_expert(d_rows, dtype, problem.offsets)
    operands = _Operands(problem.offsets, tiled(problem.x), tiled(d_rows), factors)
    geometry = gradient_geometry(tiles, n)
    grid = e, ceil_div(k, geometry.tile_rows), ceil_div(n, geometry.columns)
    stages = geometry.tiles.stages
    buffers = (
        gpu.swizzled((stages, WARPGROUPS, SQUARE, SQUARE), dtype),
        gpu.swizzled((stages, SQUARE, geometry.columns), dtype),
    )
    out = gpu.launch(
        functools.partial(_kernel, geometry, grid),
        [operands],
        name="grouped_matmul_weight_gradient",
        out_shape=jax.ShapeDtypeStruct((e, operands.x.shape[1], operands.d_rows.shape[1]), dtype),
        grid={"block": min(tiles.blocks, e * grid[1] * grid[2])},
        warpgroups=WARPGROUPS + 1,
        scratch_shapes=[
            Ring.scratch(buffers, stages, copies=WARPGROUPS + 1, readers=WARPGROUPS, commits=False),
            plgpu.Barrier(num_arrivals=WARPGROUPS),
            gpu.swizzled((WARPGROUPS, 2, SQUARE, SQUARE), dtype),
        ],
        interpret=tiles.interpret,
        reduction_scratch_bytes=0,
    )
    return out[:, :k, :n]


def _kernel(
    geometry: FloatGeometry,
    grid: tuple[int, int, int],
    operands: _Operands,
    out: Any,
    ring: Ring,
    zeroed: Any,
    staging: Any,
) -> None:
    x, d_rows = ring.buffers

    def tile_of(number: jax.Array) -> _Tile:
        expert, place = lax.div(number, grid[1] * grid[2]), lax.rem(number, grid[1] * grid[2])
        top, left = lax.div(place, grid[2]), lax.rem(place, grid[2])
        rows = operands.offsets[expert], operands.offsets[expert + 1]
        return _Tile(expert, *rows, top * geometry.tile_rows, left * geometry.columns)

    def fill(tile: _Tile, step: jax.Array, slot: jax.Array) -> None:
        rows = pl.ds(tile.row(step), SQUARE)
        ring.claim(slot)
        for share in range(WARPGROUPS):
            own = pl.ds(tile.top + share * SQUARE, SQUARE)
            ring.copy(slot, operands.x.at[rows, own], x.at[slot, share])
        columns = pl.ds(tile.left, geometry.columns)
        ring.copy(slot, operands.d_rows.at[rows, columns], d_rows.at[slot])

    def load(tile: _Tile, slot: jax.Array) -> jax.Array:
        return ring.go_round(tile.steps, functools.partial(fill, tile), slot)

    def compute(tile: _Tile, slot: jax.Array) -> jax.Array:
        zeros = plgpu.ACC((SQUARE, geometry.columns), jnp.float32)
        total, slot = pl.run_scoped(functools.partial(_add_up, ring, zeroed, tile, slot), zeros)
        if operands.factors is not None:
            total *= operands.factors[tile.expert]
        _store(total.astype(out.dtype), tile, out, staging.at[gpu.warpgroup()])
        return slot

    finish = functools.partial(plgpu.wait_smem_to_gmem, 0)
    Walk(grid[0] * grid[1] * grid[2], tile_of).run(ring, load, compute, finish)


def _add_up(ring: Ring, zeroed: Any, tile: _Tile, slot: jax.Array, total: Any) -> Any:
    """This warpgroup's 64 rows of the tile, and the ring's next slot."""
    x, d_rows = ring.buffers

    def multiply(edge: Any, _: jax.Array, slot: jax.Array) -> None:
        ring.wait(slot)
        if edge is not None:
            _zero_other_rows(tile, edge, x.at[slot, gpu.warpgroup()], d_rows.at[slot], zeroed)
        plgpu.wgmma(total, x.at[slot, gpu.warpgroup()].T, d_rows.at[slot])
        plgpu.wgmma_wait(0)  # meanwhile the other warpgroup keeps the tensor cores busy
        ring.release(slot)

    steps = tile.steps
    for count, edge in ((steps > 0, 0), (steps - 2, None), (steps > 1, steps - 1)):
        slot = ring.go_round(count.astype(jnp.int32), functools.partial(multiply, edge), slot)
    return total[...], slot


def _zero_other_rows(tile: _Tile, step: Any, x: Any, d_rows: Any, zeroed: Any) -> None:
    """Each warpgroup does its own x and half of the cotangent, and then waits for the other."""
    row = lax.broadcasted_iota(jnp.int32, x.shape, 0)
    row = plgpu.layout_cast(row, plgpu.Layout.WGMMA) + tile.row(step)
    own = (row >= tile.start) & (row < tile.stop)
    half = d_rows.shape[1] // WARPGROUPS
    lefts = (gpu.warpgroup() * half + left for left in range(0, half, SQUARE))
    for part in (x, *(d_rows.at[:, pl.ds(left, SQUARE)] for left in lefts)):
        part[...] = jnp.where(own, part[...], 0)
    plgpu.commit_smem()
    plgpu.barrier_arrive(zeroed)
    plgpu.barrier_wait(zeroed)


def _store(total: jax.Array, tile: _Tile, out: Any, staging: Any) -> None:
    """Through two buffers in turn."""
    top = tile.top + gpu.warpgroup() * SQUARE
    for number, left in enumerate(range(0, total.shape[1], SQUARE)):
        plgpu.wait_smem_to_gmem(1, wait_read_only=True)
        staging[number % 2] = total[:, left : left + SQUARE]
        plgpu.commit_smem()
        source = staging.at[number % 2]
        target = out.at[tile.expert, pl.ds(top, SQUARE), pl.ds(tile.left + left, SQUARE)]
        # Mosaic drops an axis of one tile from a copy, so one past its end would overwrite it.
        inside = (top < out.shape[1]) & (tile.left + left < out.shape[2])
        pl.when(inside)(functools.partial(plgpu.copy_smem_to_gmem, source, target))
        # The next turn's wait counts on a copy in this one.
        pl.when(~inside)(functools.partial(plgpu.wait_smem_to_gmem, 0, wait_read_only=True))
