"""The kernel for bfloat16 rows and quantized weights: its loads and products."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.core.numerics import round_up
from jaxaclnn.moe.gpu import decoded
from jaxaclnn.moe.gpu.decoded import X_SWIZZLE, Operands
from jaxaclnn.moe.gpu.geometry import HALFWORDS, STRIP, DecodedGeometry
from jaxaclnn.moe.gpu.place import Place, Strips
from jaxaclnn.moe.gpu.products import Product
from jaxaclnn.moe.gpu.schedule import Tile, plan_tiles
from jaxaclnn.moe.hopper import strips
from jaxaclnn.moe.hopper.stages import Buffers, halfwords_buffer
from jaxaclnn.moe.hopper.tiles import WARPGROUPS
from jaxaclnn.pallas import gpu
from jaxaclnn.pallas.ring import Ring


def product_of(
    operands: Operands, geometry: DecodedGeometry, offsets: jax.Array, shape: tuple[int, int]
) -> Product:
    m, n = shape
    spare = max(round_up(m, STRIP), geometry.tiles.rows) - m
    operands = operands._replace(x=jnp.pad(operands.x, ((0, spare), (0, 0))))
    schedule = plan_tiles(offsets, m, geometry.tile_rows)
    return Product(schedule, operands, geometry, _launch, (max(m, STRIP), n))


def _scratch(geometry: DecodedGeometry) -> Ring:
    stages, rows = geometry.tiles.stages, geometry.tiles.rows
    by_rows, by_columns = (stages, geometry.row_shares), (stages, geometry.column_shares)
    scale = plgpu.SMEM((*by_columns, *geometry.scales_shape), decoded.scale_bits(geometry))
    buffers = Buffers(
        halfwords_buffer(*by_columns, *geometry.halfwords_shape),
        gpu.swizzled((*by_rows, rows, geometry.depth), jnp.bfloat16, widest=X_SWIZZLE),
        [scale] * (1 + geometry.has_offset),
    )
    copies = geometry.row_shares + geometry.column_shares * (1 + len(buffers.scales))
    return Ring.scratch(buffers, stages, copies=copies, readers=WARPGROUPS, commits=True)


def _fill(
    ring: Ring, geometry: DecodedGeometry, operands: Operands, tile: Tile, step: Any, slot: Any
) -> None:
    def copy(source: Any, corner: tuple[Any, Any], target: Any) -> None:
        ring.copy(slot, source.at[*map(pl.ds, corner, target.shape)], target)

    halfwords, x, scales = ring.buffers
    ring.claim(slot)
    for share in range(geometry.column_shares):
        place = tile.column_tile * geometry.column_shares + share
        block, groups = decoded.corners(geometry, step, place)
        matrix = operands.halfwords.at[tile.expert_in(operands.halfwords)]
        copy(matrix, block, halfwords.at[slot, share])
        for array, buffer in zip(operands.scales, scales, strict=True):
            copy(array.at[tile.expert_in(array)], groups, buffer.at[slot, share])
    for share in range(geometry.row_shares):
        top = pl.multiple_of(tile.top + share * geometry.tiles.rows, STRIP)
        copy(operands.x, (top, step * geometry.depth), x.at[slot, share])


def _multiply(
    ring: Ring, geometry: DecodedGeometry, operands: Operands, tile: Tile, slot: jax.Array
) -> tuple[Strips, jax.Array]:
    place, (halfwords, x, scales) = Place(geometry, tile), ring.buffers

    def add_up(*sums: Any) -> tuple[list[jax.Array], jax.Array]:
        def step(_: jax.Array, slot: jax.Array) -> None:
            ring.wait(slot)
            block, *own = (buffer.at[slot, place.column_share] for buffer in (halfwords, *scales))
            for columns, terms in decoded.terms(geometry, block, own):
                for number, weights in terms:
                    plgpu.wgmma(sums[number], weights, x.at[slot, place.row_share, :, columns].T)
                plgpu.wgmma_wait(len(terms))  # these run on while the next are decoded
            plgpu.wgmma_wait(0)
            ring.release(slot)

        after = ring.go_round(geometry.steps, step, slot)
        return [total[...] for total in sums], after

    zeros = plgpu.ACC((HALFWORDS, geometry.tiles.rows), jnp.float32)
    sums, after = pl.run_scoped(add_up, *[zeros] * geometry.products)
    return decoded.finished(place, operands, sums), after


_launch = strips.Kernel("decoded_grouped_matmul", _scratch, _fill, _multiply).launch
