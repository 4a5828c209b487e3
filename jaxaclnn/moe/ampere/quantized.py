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

from jaxaclnn.core.numerics import round_up
from jaxaclnn.moe.ampere import blocks
from jaxaclnn.moe.ampere.blocks import Stream
from jaxaclnn.moe.ampere.tiles import ROWS_AT_ONCE
from jaxaclnn.moe.gpu import product
from jaxaclnn.moe.gpu.geometry import CHUNK, HALFWORDS, Geometry
from jaxaclnn.moe.gpu.operands import Operands
from jaxaclnn.moe.gpu.place import Strips
from jaxaclnn.moe.gpu.products import Product
from jaxaclnn.moe.gpu.schedule import Tile, plan_tiles
from jaxaclnn.pallas import mma
from jaxaclnn.pallas.copies import Copies, Copy, Gather
from jaxaclnn.pallas.inline import Window

_SCALES = "scale", "offset"


def product_of(operands: Operands, geometry: Geometry, offsets: jax.Array, m: int) -> Product:
    schedule = plan_tiles(offsets, m, geometry.tile_rows, alignment=1)
    return Product(schedule, operands, geometry, _launch, (m, operands.scale.shape[2]))


def _launch(call: Product, out: jax.ShapeDtypeStruct, clears: bool) -> jax.Array:
    geometry = call.geometry
    stages, depth, groups = geometry.tiles.stages, geometry.depth, geometry.groups_per_stage
    rows = round_up(geometry.operand_rows, ROWS_AT_ONCE)
    scales = jax.ShapeDtypeStruct((stages * groups, geometry.columns), jnp.float32)
    buffers = {
        "halfwords": jax.ShapeDtypeStruct((stages, depth, HALFWORDS), jnp.int16),
        "x": jax.ShapeDtypeStruct((stages, rows, depth), jnp.int8),
        **dict.fromkeys(_SCALES[: 1 + geometry.has_offset] if groups else (), scales),
    }
    compute = functools.partial(_compute, geometry)
    return blocks.launch("grouped_matmul", compute, buffers, {"x": CHUNK}, call, out, clears)


@dataclass(frozen=True)
class _Share(product.Share):
    """The whole tile. Its cursor is the number of the step."""

    stream: Stream

    def long_sums(self, cursor: Any, steps: int) -> tuple[Sequence[jax.Array], Any]:
        def step(number: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            return self._multiply(
                self.stream.open(cursor + number), 0, range(self.geometry.depth), sums
            )

        return lax.fori_loop(0, steps, step, self._zeros()), cursor + steps

    def in_stage(self, cursor: Any, body: Callable[[Any], Strips]) -> tuple[Strips, Any]:
        return body(self.stream.open(cursor)), cursor + 1

    def short_sums(self, slot: Any, base: Any, span: range) -> Sequence[jax.Array]:
        return self._multiply(slot, base, span, self._zeros())

    def scales(self, slot: Any, number: Any) -> list[Any]:
        buffers, place = self.stream.copies.buffers, slot * self.geometry.groups_per_stage + number
        return [buffers[name].at[place] for name in _SCALES if name in buffers]

    def _zeros(self) -> list[jax.Array]:
        return [
            mma.zeros((HALFWORDS, self.geometry.operand_rows), jnp.int32)
        ] * self.geometry.planes

    def _multiply(self, slot: Any, base: Any, span: range, sums: Any) -> list[jax.Array]:
        geometry, buffers = self.geometry, self.stream.copies.buffers
        options = {"interpret": geometry.tiles.interpret, "lhs_layout": plgpu.Layout.WGMMA_8BIT}
        for k, kept, planes in product.chunks(geometry, buffers["halfwords"].at[slot], base, span):
            own = slice(kept.start, kept.stop)
            x = mma.right(buffers["x"].at[slot, : geometry.operand_rows, k].T)[own]
            pairs = zip(sums, planes, strict=True)
            sums = [mma.add_product(total, plane[:, own], x, **options) for total, plane in pairs]
        return sums


def _compute(geometry: Geometry, operands: Operands, tile: Tile, out: Any, copies: Copies) -> None:
    stream = Stream(
        copies, geometry.tiles.stages, functools.partial(_fill, geometry, operands, tile)
    )
    share = _Share(geometry, tile, operands, stream)
    stream.begin()
    strips, _ = product.product(share, jnp.int32(0))
    blocks.store_strips(share, strips, out)
    copies.wait()  # a block must not end while a copy into its memory is on its way


def _fill(
    geometry: Geometry, operands: Operands, tile: Tile, step: Any, slot: Any, copy: Copy
) -> None:
    first, x, rows = step * geometry.depth, operands.x, geometry.tile_rows
    matrix = operands.halfwords.at[tile.expert_in(operands.halfwords)]
    left = tile.column_tile * HALFWORDS
    columns = matrix.shape[1] - left if matrix.shape[1] % HALFWORDS else None
    copy("halfwords", slot, Window(matrix, first, left, geometry.k - first, columns))
    if geometry.has_bias:
        window = Window(x, 0, first, jnp.where(first < geometry.k, geometry.operand_rows, 0))
        eights = x.shape[0] - 1
        copy("x", slot, Gather(window, lambda row: jnp.where(row < rows, row + tile.top, eights)))
    else:
        own = jnp.where(first < geometry.k, jnp.minimum(tile.stop - tile.top, rows), 0)
        copy("x", slot, Window(x, tile.top, first, own))
    own_columns = pl.ds(tile.column_tile * geometry.columns, geometry.columns)
    for number in range(geometry.groups_per_stage):
        # Past the last group the sums are zero, so any scale will do.
        group = jnp.minimum(step * geometry.groups_per_stage + number, geometry.groups - 1)
        for name in _SCALES[: 1 + geometry.has_offset]:
            array = getattr(operands, name)
            source = array.at[tile.expert_in(array), group, own_columns]
            copy(name, slot * geometry.groups_per_stage + number, source)
