"""What a stage of the ring holds, and where in global memory it comes from."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.moe.gpu.geometry import CHUNK, HALFWORDS, STRIP, Geometry
from jaxaclnn.moe.gpu.operands import Operands
from jaxaclnn.moe.gpu.schedule import Tile
from jaxaclnn.moe.hopper.tiles import WARPGROUPS
from jaxaclnn.pallas import gpu
from jaxaclnn.pallas.ring import Ring


class Buffers(NamedTuple):
    """Each is [stages, the warpgroups that do not share it, ...]."""

    halfwords: Any  # [depth, 64]
    x: Any  # [rows, depth]
    scales: Any  # if a stage holds whole groups: their scales, then any offsets; [groups, columns]


def halfwords_buffer(*shape: int) -> Any:
    """Not cut into tiles, which would make TMA want k and n in multiples of them."""
    swizzle = plgpu.SwizzleTransform(2 * shape[-1])  # type: ignore[abstract]
    return plgpu.SMEM(shape, jnp.int16, transforms=(swizzle,))


def scratch(geometry: Geometry) -> Ring:
    stages, depth = geometry.tiles.stages, geometry.depth
    by_rows, by_columns = (stages, geometry.row_shares), (stages, geometry.column_shares)
    scale = plgpu.SMEM((*by_columns, geometry.groups_per_stage, geometry.columns), jnp.float32)
    scales = [scale] * (1 + geometry.has_offset) if geometry.groups_per_stage else []
    copies = by_rows[1] * (1 + geometry.has_bias) + by_columns[1] * (1 + len(scales))
    buffers = Buffers(
        halfwords_buffer(*by_columns, depth, HALFWORDS),
        gpu.swizzled((*by_rows, geometry.operand_rows, depth), jnp.int8, widest=CHUNK),
        scales,
    )
    return Ring.scratch(buffers, stages, copies=copies, readers=WARPGROUPS, commits=True)


def fill(
    ring: Ring, geometry: Geometry, operands: Operands, tile: Tile, step: jax.Array, slot: jax.Array
) -> None:
    """Waits until the slot is free, and starts its copies."""

    def nth(number: jax.Array, size: int) -> Any:
        return pl.ds(number * size, size)

    halfwords, x, scales = ring.buffers
    rows, k = geometry.tiles.rows, nth(step, geometry.depth)
    ring.claim(slot)
    for share in range(geometry.column_shares):
        place = tile.column_tile * geometry.column_shares + share
        source = operands.halfwords.at[tile.expert_in(operands.halfwords), k, nth(place, HALFWORDS)]
        ring.copy(slot, source, halfwords.at[slot, share])
        for array, buffer in zip((operands.scale, operands.offset), scales, strict=False):
            part = nth(step, geometry.groups_per_stage), nth(place, geometry.columns)
            ring.copy(slot, array.at[tile.expert_in(array), *part], buffer.at[slot, share])
    for share in range(geometry.row_shares):
        top, target = pl.multiple_of(tile.top + share * rows, STRIP), x.at[slot, share]
        ring.copy(slot, operands.x.at[pl.ds(top, rows), k], target.at[:rows])
        if geometry.has_bias:
            ring.copy(slot, operands.x.at[-STRIP:, k], target.at[rows:])
