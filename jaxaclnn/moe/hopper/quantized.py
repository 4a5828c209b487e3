"""The kernel for int8 rows and quantized weights: its loads and products."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.moe.gpu import product
from jaxaclnn.moe.gpu.geometry import HALFWORDS, STRIP, Geometry
from jaxaclnn.moe.gpu.operands import Operands
from jaxaclnn.moe.gpu.place import Strips
from jaxaclnn.moe.gpu.products import Product
from jaxaclnn.moe.gpu.schedule import Tile, plan_tiles
from jaxaclnn.moe.hopper import stages, strips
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
        totals = body(cursor)
        self.ring.release(cursor)
        return totals, self.ring.after(cursor)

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


def _multiply(
    ring: Ring, geometry: Geometry, operands: Operands, tile: Tile, slot: jax.Array
) -> tuple[Strips, jax.Array]:
    return product.product(_Share(geometry, tile, operands, ring), slot)


_launch = strips.Kernel("grouped_matmul", stages.scratch, stages.fill, _multiply).launch
