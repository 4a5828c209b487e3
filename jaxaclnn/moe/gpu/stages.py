"""The ring of stages in shared memory, which one warpgroup fills and the others multiply."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.moe.gpu.tiles import CHUNK, HALFWORDS, STRIP, WARPGROUPS, Geometry
from jaxaclnn.pallas import gpu


class Operands(NamedTuple):
    """A call in global memory. Rows and columns are padded to whole tiles."""

    x: Any  # int8 [m, k] in register order; the last strip is eights
    halfwords: Any  # int16 [e, k, n / planes]
    scale: Any  # [e, G, n]
    offset: Any  # [e, G, n] or None
    bias: Any  # [e, n] or None
    factors: Any  # [m]
    x_sums: Any  # float32 [G, m], only with an offset


class Tile(NamedTuple):
    """A block of one expert's results."""

    expert: Any
    top: Any  # a multiple of 8, so that TMA can start there
    start: Any  # the expert's rows, of which the tile may hold only some
    stop: Any
    column_tile: Any


class Ring(NamedTuple):
    """Each buffer is [stages, the warpgroups that do not share it, ...]."""

    halfwords: Any  # [depth, 64]
    x: Any  # [rows, depth]
    scales: Any  # if a stage holds whole groups: their scales, then any offsets; [groups, columns]
    filled: Any
    released: Any

    @classmethod
    def scratch(cls, geometry: Geometry) -> "Ring":
        stages, depth = geometry.tiles.stages, geometry.depth
        by_rows, by_columns = (stages, geometry.row_shares), (stages, geometry.column_shares)
        scale = plgpu.SMEM((*by_columns, geometry.groups_per_stage, geometry.columns), jnp.float32)
        scales = [scale] * (1 + geometry.has_offset) if geometry.groups_per_stage else []
        copies = by_rows[1] * (1 + geometry.has_bias) + by_columns[1] * (1 + len(scales))
        # Not cut into tiles, which would make TMA want k and n in multiples of them.
        swizzle = (plgpu.SwizzleTransform(2 * HALFWORDS),)  # type: ignore[abstract]
        return cls(
            plgpu.SMEM((*by_columns, depth, HALFWORDS), jnp.int16, transforms=swizzle),
            gpu.swizzled((*by_rows, geometry.operand_rows, depth), jnp.int8, widest=CHUNK),
            scales,
            plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
            plgpu.Barrier(num_arrivals=WARPGROUPS, num_barriers=stages),
        )

    def after(self, slot: jax.Array) -> jax.Array:
        return jnp.where(slot == self.x.shape[0] - 1, 0, slot + 1)

    def fill(
        self, geometry: Geometry, operands: Operands, tile: Tile, step: jax.Array, slot: jax.Array
    ) -> None:
        """Waits until the slot is free, and starts its copies. Past an edge they give zeros."""

        def copy(source: Any, target: Any) -> None:
            plgpu.copy_gmem_to_smem(source, target, self.filled.at[slot])

        def nth(number: jax.Array, size: int) -> Any:
            return pl.ds(number * size, size)

        rows, k = geometry.tiles.rows, nth(step, geometry.depth)
        plgpu.barrier_wait(self.released.at[slot])
        for share in range(geometry.column_shares):
            place = tile.column_tile * geometry.column_shares + share
            source = operands.halfwords.at[tile.expert, k, nth(place, HALFWORDS)]
            copy(source, self.halfwords.at[slot, share])
            for array, buffer in zip((operands.scale, operands.offset), self.scales, strict=False):
                part = nth(step, geometry.groups_per_stage), nth(place, geometry.columns)
                copy(array.at[tile.expert, *part], buffer.at[slot, share])
        for share in range(geometry.row_shares):
            top, target = pl.multiple_of(tile.top + share * rows, STRIP), self.x.at[slot, share]
            copy(operands.x.at[pl.ds(top, rows), k], target.at[:rows])
            if geometry.has_bias:
                copy(operands.x.at[-STRIP:, k], target.at[rows:])

    def release(self, slot: jax.Array) -> None:
        """Every wgmma that reads the slot must have been waited for."""
        plgpu.commit_smem()  # plain loads are not otherwise ordered before the next copy
        plgpu.barrier_arrive(self.released.at[slot])
