"""The kernel for int8 rows and quantized weights: its loads and products."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.moe.gpu import product
from jaxaclnn.moe.gpu.geometry import HALFWORDS, STRIP, Geometry
from jaxaclnn.moe.gpu.operands import Operands
from jaxaclnn.moe.gpu.product import Strips
from jaxaclnn.moe.gpu.products import Product
from jaxaclnn.moe.gpu.schedule import Schedule, Tile, plan_tiles, tiles_of
from jaxaclnn.moe.hopper import stages
from jaxaclnn.moe.hopper.tiles import WARPGROUPS
from jaxaclnn.moe.hopper.walk import Walk, blocks_for, spare_rows
from jaxaclnn.pallas import gpu
from jaxaclnn.pallas.ring import Ring


def product_of(operands: Operands, geometry: Geometry, offsets: jax.Array, m: int) -> Product:
    # At least a strip, because a store's shape is checked even if it never runs.
    shape = max(m, STRIP), operands.scale.shape[2]
    return Product(plan_tiles(offsets, m, geometry.tile_rows), operands, geometry, _launch, shape)


@dataclass(frozen=True)
class _Share(product.Share):
    """Its cursor is the ring's slot."""

    ring: Ring

    def long_sums(self, cursor: Any, steps: int) -> tuple[Sequence[jax.Array], Any]:
        def multiply(sums: Sequence[Any]) -> jax.Array:
            def step(_: jax.Array, slot: jax.Array) -> None:
                self.ring.wait(slot)
                self._multiply(slot, 0, range(self.geometry.depth), sums)
                self.ring.release(slot)

            return self.ring.go_round(steps, step, cursor)

        return self._fresh_sums(multiply)

    def in_stage(self, cursor: Any, body: Callable[[Any], Strips]) -> tuple[Strips, Any]:
        self.ring.wait(cursor)
        strips = body(cursor)
        self.ring.release(cursor)
        return strips, self.ring.after(cursor)

    def short_sums(self, slot: Any, base: Any, span: range) -> Sequence[jax.Array]:
        return self._fresh_sums(functools.partial(self._multiply, slot, base, span))[0]

    def scales(self, slot: Any, number: Any) -> list[Any]:
        return [buffer.at[slot, self.column_share, number] for buffer in self.ring.buffers.scales]

    def _fresh_sums(self, multiply: Callable[[Sequence[Any]], Any]) -> tuple[list[jax.Array], Any]:
        """What `multiply` adds to zeros, and what it returns."""

        def add_up(*sums: Any) -> tuple[list[jax.Array], Any]:
            result = multiply(sums)
            return [plane[...] for plane in sums], result

        zeros = plgpu.ACC((HALFWORDS, self.geometry.operand_rows), jnp.int32)
        return pl.run_scoped(add_up, *[zeros] * self.geometry.planes)

    def _multiply(self, slot: jax.Array, base: Any, span: range, sums: Sequence[Any]) -> None:
        buffers = self.ring.buffers
        halfwords = buffers.halfwords.at[slot, self.column_share]
        for k, _, planes in product.chunks(self.geometry, halfwords, base, span):
            for plane, total in zip(planes, sums, strict=True):
                plgpu.wgmma(total, plane, buffers.x.at[slot, self.row_share, :, k].T)
            plgpu.wgmma_wait(len(planes))  # this chunk runs on while the next is unpacked
        plgpu.wgmma_wait(0)


def _launch(call: Product, out: jax.ShapeDtypeStruct, clears: bool) -> jax.Array:
    geometry, blocks = call.geometry, blocks_for(call, out.shape[1])
    staging = jax.ShapeDtypeStruct((blocks, WARPGROUPS, STRIP, geometry.columns), jnp.float32)
    return gpu.launch(
        functools.partial(_kernel, geometry, clears),
        [call.schedule, call.operands],
        name="grouped_matmul",
        out_shape=[out, staging],
        grid={"block": blocks},
        warpgroups=WARPGROUPS + 1,
        scratch_shapes=[stages.scratch(geometry)],
        interpret=geometry.tiles.interpret,
        reduction_scratch_bytes=0,
    )[0]


def _kernel(
    geometry: Geometry,
    clears: bool,
    schedule: Schedule,
    operands: Operands,
    out_ref: Any,
    staging: Any,
    ring: Ring,
) -> None:
    def load(tile: Tile, slot: jax.Array) -> jax.Array:
        fill = functools.partial(stages.fill, ring, geometry, operands, tile)
        return ring.go_round(geometry.steps, fill, slot)

    def compute(tile: Tile, slot: jax.Array) -> jax.Array:
        share = _Share(geometry, operands, tile, ring)
        strips, slot = product.product(share, slot)
        own_staging = staging.at[lax.axis_index("block"), gpu.warpgroup()]
        for number, strip in enumerate(strips):
            _store(share, share.rows(number), strip, out_ref, own_staging)
        return slot

    def clear(row: jax.Array) -> None:
        @pl.loop(0, out_ref.shape[1], step=geometry.columns)
        def _(column: jax.Array) -> None:
            out_ref[row, pl.ds(column, geometry.columns)] = jnp.zeros(geometry.columns, jnp.float32)

    def finish() -> None:
        if clears:
            spare_rows(schedule, out_ref.shape[0])(clear)

    walk = Walk(*tiles_of(schedule, out_ref.shape[1], geometry.tile_columns))
    walk.run(ring, load, compute, finish)


def _store(share: _Share, rows: Any, strip: jax.Array, out_ref: Any, staging: Any) -> None:
    """Stores the rows of a strip that are the expert's own; the others are another block's."""
    low = jnp.maximum(share.tile.start - rows.start, 0)
    high = jnp.minimum(share.tile.stop - rows.start, STRIP)

    @pl.when(high - low == STRIP)
    def _() -> None:
        out_ref[rows, share.out_columns] = strip

    @pl.when((high > low) & (high - low < STRIP))
    def _() -> None:  # a store cannot be masked, so the strip is put aside and copied by the row
        staging[...] = strip

        @pl.loop(low, high)
        def _(row: jax.Array) -> None:
            out_ref[rows.start + row, share.out_columns] = staging[row]
