"""The kernel for bfloat16 rows and quantized weights: its loads and products."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.core.numerics import round_up
from jaxaclnn.moe.ampere import blocks
from jaxaclnn.moe.ampere.blocks import Stream
from jaxaclnn.moe.ampere.tiles import ROWS_AT_ONCE
from jaxaclnn.moe.gpu import decoded
from jaxaclnn.moe.gpu.decoded import X_SWIZZLE, Operands
from jaxaclnn.moe.gpu.geometry import HALFWORDS, DecodedGeometry
from jaxaclnn.moe.gpu.place import Place
from jaxaclnn.moe.gpu.products import Product
from jaxaclnn.moe.gpu.schedule import Tile, plan_tiles
from jaxaclnn.pallas import mma
from jaxaclnn.pallas.copies import UNSWIZZLED, Copies, Copy
from jaxaclnn.pallas.inline import Window


def product_of(
    operands: Operands, geometry: DecodedGeometry, offsets: jax.Array, shape: tuple[int, int]
) -> Product:
    schedule = plan_tiles(offsets, shape[0], geometry.tile_rows, alignment=1)
    return Product(schedule, operands, geometry, _launch, shape)


def _scale_names(geometry: DecodedGeometry) -> tuple[str, ...]:
    return ("scale", "offset") if geometry.has_offset else ("scale",)


def _launch(call: Product, out: jax.ShapeDtypeStruct, clears: bool) -> jax.Array:
    geometry, names = call.geometry, _scale_names(call.geometry)
    stages, rows = geometry.tiles.stages, round_up(geometry.tile_rows, ROWS_AT_ONCE)
    scales = jax.ShapeDtypeStruct((stages, *geometry.scales_shape), decoded.scale_bits(geometry))
    buffers = {
        "halfwords": jax.ShapeDtypeStruct((stages, *geometry.halfwords_shape), jnp.int16),
        "x": jax.ShapeDtypeStruct((stages, rows, geometry.depth), jnp.bfloat16),
        **dict.fromkeys(names, scales),
    }
    widest = {"x": X_SWIZZLE, **dict.fromkeys(names, UNSWIZZLED)}
    compute = functools.partial(_compute, geometry)
    return blocks.launch("decoded_grouped_matmul", compute, buffers, widest, call, out, clears)


def _compute(
    geometry: DecodedGeometry, operands: Operands, tile: Tile, out: Any, copies: Copies
) -> None:
    buffers, rows = copies.buffers, geometry.tile_rows
    options = {"interpret": geometry.tiles.interpret, "lhs_layout": plgpu.Layout.WGMMA}

    def multiply(slot: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        sums, scales = list(sums), [buffers[name].at[slot] for name in _scale_names(geometry)]
        for columns, terms in decoded.terms(geometry, buffers["halfwords"].at[slot], scales):
            x = mma.right(buffers["x"].at[slot, :rows, columns].T)
            for number, weights in terms:
                sums[number] = mma.add_product(sums[number], weights, x, **options)
        return sums

    fill = functools.partial(_fill, geometry, operands, tile)
    zeros = [mma.zeros((HALFWORDS, rows))] * geometry.products
    sums = Stream(copies, geometry.tiles.stages, fill).fold(geometry.steps, multiply, zeros)
    place = Place(geometry, tile)
    blocks.store_strips(place, decoded.finished(place, operands, sums), out)


def _fill(
    geometry: DecodedGeometry, operands: Operands, tile: Tile, step: Any, slot: Any, copy: Copy
) -> None:
    def from_corner(array: Any, top: Any, left: Any) -> Window:
        matrix = array.at[tile.expert_in(array)]
        return Window(matrix, top, left, array.shape[1] - top, array.shape[2] - left)

    block, groups = decoded.corners(geometry, step, tile.column_tile)
    copy("halfwords", slot, from_corner(operands.halfwords, *block))
    for name, array in zip(_scale_names(geometry), operands.scales, strict=True):
        copy(name, slot, from_corner(array, *groups))
    x, first = operands.x, step * geometry.depth
    own_rows = jnp.minimum(tile.stop - tile.top, geometry.tile_rows)
    copy("x", slot, Window(x, tile.top, first, own_rows, x.shape[1] - first))
