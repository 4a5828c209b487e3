"""What the kernels for quantized weights have in common: their results leave in strips of rows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxaclnn.moe.gpu.geometry import STRIP
from jaxaclnn.moe.gpu.place import Place, Strips
from jaxaclnn.moe.gpu.products import Product
from jaxaclnn.moe.gpu.schedule import Schedule, Tile, tiles_of
from jaxaclnn.moe.hopper.tiles import WARPGROUPS
from jaxaclnn.moe.hopper.walk import Walk, blocks_for, spare_rows
from jaxaclnn.pallas import gpu
from jaxaclnn.pallas.ring import Ring


class Kernel(NamedTuple):
    """`fill` and `multiply` first take the ring, the geometry, the operands and the tile."""

    name: str
    scratch: Callable[[Any], Ring]  # for a geometry
    fill: Callable[..., None]  # then a step and its slot
    multiply: Callable[..., tuple[Strips, jax.Array]]  # then the first slot; it gives the next

    def launch(self, call: Product, out: jax.ShapeDtypeStruct, clears: bool) -> jax.Array:
        geometry, blocks = call.geometry, blocks_for(call, out.shape[1])
        staging = jax.ShapeDtypeStruct((blocks, WARPGROUPS, STRIP, geometry.columns), jnp.float32)
        return gpu.launch(
            functools.partial(_run, self, geometry, clears),
            [call.schedule, call.operands],
            name=self.name,
            out_shape=[out, staging],
            grid={"block": blocks},
            warpgroups=WARPGROUPS + 1,
            scratch_shapes=[self.scratch(geometry)],
            interpret=geometry.tiles.interpret,
            reduction_scratch_bytes=0,
        )[0]


def _run(
    kernel: Kernel,
    geometry: Any,
    clears: bool,
    schedule: Schedule,
    operands: Any,
    out_ref: Any,
    staging: Any,
    ring: Ring,
) -> None:
    def load(tile: Tile, slot: jax.Array) -> jax.Array:
        fill = functools.partial(kernel.fill, ring, geometry, operands, tile)
        return ring.go_round(geometry.steps, fill, slot)

    def compute(tile: Tile, slot: jax.Array) -> jax.Array:
        strips, slot = kernel.multiply(ring, geometry, operands, tile, slot)
        place = Place(geometry, tile)
        own_staging = staging.at[lax.axis_index("block"), gpu.warpgroup()]
        for number, strip in enumerate(strips):
            _store(place, place.rows(number), strip, out_ref, own_staging)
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


def _store(place: Place, rows: Any, strip: jax.Array, out_ref: Any, staging: Any) -> None:
    """Stores the rows of a strip that are the expert's own; the others are another block's."""
    low = jnp.maximum(place.tile.start - rows.start, 0)
    high = jnp.minimum(place.tile.stop - rows.start, STRIP)

    @pl.when(high - low == STRIP)
    def _() -> None:
        out_ref[rows, place.out_columns] = strip

    @pl.when((high > low) & (high - low < STRIP))
    def _() -> None:  # a store cannot be masked, so the strip is put aside and copied by the row
        staging[...] = strip

        @pl.loop(low, high)
        def _(row: jax.Array) -> None:
            out_ref[rows.start + row, place.out_columns] = staging[row]
