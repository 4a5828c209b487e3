"""One warpgroup's share of a tile: weights on the left in registers, rows of x on the right.

A wgmma always has 64 rows but as few as 8 columns, so this way round decoding wastes little.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.moe.gpu import registers
from jaxaclnn.moe.gpu.stages import Operands, Ring, Tile
from jaxaclnn.moe.gpu.tiles import CHUNK, HALFWORDS, STRIP, Geometry
from jaxaclnn.pallas import gpu

Strips = list[jax.Array]  # each [8, columns]


@dataclass(frozen=True)
class Share:
    geometry: Geometry
    operands: Operands
    ring: Ring
    tile: Tile

    @property
    def row_share(self) -> Any:
        return gpu.warpgroup() if self.geometry.row_shares > 1 else 0

    @property
    def column_share(self) -> Any:
        return gpu.warpgroup() if self.geometry.column_shares > 1 else 0

    @property
    def columns(self) -> Any:
        place = self.tile.column_tile * self.geometry.column_shares + self.column_share
        return pl.ds(place * self.geometry.columns, self.geometry.columns)

    def rows(self, strip: int) -> Any:
        top = self.tile.top + self.row_share * self.geometry.tiles.rows + strip * STRIP
        return pl.ds(pl.multiple_of(top, STRIP), STRIP)

    def spread(self, vector: Any, axis: int) -> jax.Array:
        """Loads a vector, and repeats it to fill a strip in which it runs along `axis`."""
        layout = registers.strip_layout(self.geometry.planes)
        values = plgpu.load(vector, layout=layout.reduce(1 - axis), optimized=False)
        strip = lax.broadcast_in_dim(values, (STRIP, self.geometry.columns), (axis,))
        return plgpu.layout_cast(strip, layout)


def product(share: Share, slot: jax.Array) -> tuple[Strips, jax.Array]:
    """The finished float32 results, and the ring's next slot."""
    geometry, operands = share.geometry, share.operands
    if geometry.groups == 1:
        totals, slot = _long_group(share, 0, geometry.steps, slot)
    else:
        totals, slot = _sum_of_groups(share, slot)
    if operands.bias is not None:
        bias = share.spread(operands.bias.at[share.tile.expert, share.columns], 1)
        totals = [total + bias for total in totals]
    factors = (share.spread(operands.factors.at[share.rows(i)], 0) for i in range(len(totals)))
    return [total * factor for total, factor in zip(totals, factors, strict=True)], slot


def _sum_of_groups(share: Share, slot: jax.Array) -> tuple[Strips, jax.Array]:
    geometry, ring = share.geometry, share.ring
    size, depth = geometry.size, geometry.depth

    def add_long_group(group: jax.Array, carry: Any) -> tuple[Strips, jax.Array]:
        terms, slot = _long_group(share, group, size // depth, carry[1])
        return list(map(jnp.add, carry[0], terms)), slot

    def add_short_groups(step: jax.Array, carry: Any) -> tuple[Strips, jax.Array]:
        totals, slot = carry
        plgpu.barrier_wait(ring.filled.at[slot])
        totals = _add_stage(share, step, slot, totals)
        ring.release(slot)
        return totals, ring.after(slot)

    zero = jnp.zeros((STRIP, geometry.columns), jnp.float32)
    zero = plgpu.layout_cast(zero, registers.strip_layout(geometry.planes))
    first = [zero] * (geometry.tiles.rows // STRIP), slot
    if geometry.groups_per_stage:
        return lax.fori_loop(0, geometry.steps, add_short_groups, first)
    return lax.fori_loop(0, geometry.groups, add_long_group, first)


def _add_stage(share: Share, step: jax.Array, slot: jax.Array, totals: Strips) -> Strips:
    """Adds the terms of a stage's scale groups. Unrolled, they would spill registers."""
    geometry, size = share.geometry, share.geometry.size
    span = max(size, CHUNK)

    def add(part: jax.Array, totals: Strips) -> Strips:
        for i, start in enumerate(range(0, span, size)):
            kept, number = range(start, start + size), part * (span // size) + i
            multiply = functools.partial(_multiply, share, slot, part * span, kept)
            exact, _ = _exact_sums(geometry, multiply)
            own = (buffer.at[slot, share.column_share, number] for buffer in share.ring.scales)
            terms = _scaled(share, step * geometry.groups_per_stage + number, exact, *own)
            totals = list(map(jnp.add, totals, terms))
        return totals

    return lax.fori_loop(0, geometry.depth // span, add, totals)


def _long_group(share: Share, group: Any, steps: int, slot: jax.Array) -> tuple[Strips, jax.Array]:
    ring = share.ring

    def multiply(sums: Sequence[Any]) -> jax.Array:
        def step(_: jax.Array, slot: jax.Array) -> jax.Array:
            plgpu.barrier_wait(ring.filled.at[slot])
            _multiply(share, slot, 0, range(share.geometry.depth), sums)
            ring.release(slot)
            return ring.after(slot)

        return lax.fori_loop(0, steps, step, slot)

    exact, slot = _exact_sums(share.geometry, multiply)
    arrays = (x for x in (share.operands.scale, share.operands.offset) if x is not None)
    own = (array.at[share.tile.expert, group, share.columns] for array in arrays)
    return _scaled(share, group, exact, *own), slot


def _exact_sums(geometry: Geometry, multiply: Callable[[Sequence[Any]], Any]) -> tuple[Strips, Any]:
    """What `multiply` adds to fresh int32 sums, one for each plane, and what it returns."""

    def add_up(*sums: Any) -> tuple[list[jax.Array], Any]:
        result = multiply(sums)
        return [plane[...] for plane in sums], result

    zeros = plgpu.ACC((HALFWORDS, geometry.operand_rows), jnp.int32)
    sums, result = pl.run_scoped(add_up, *[zeros] * geometry.planes)
    exact = registers.interleave(sums, geometry.tiles.interpret)
    return [strip - exact[-1] for strip in exact[:-1]] if geometry.has_bias else exact, result


def _scaled(
    share: Share, group: Any, exact: Strips, scale_ref: Any, offset_ref: Any = None
) -> Strips:
    scale = share.spread(scale_ref, 1)
    if share.geometry.planes == 4:
        scale *= 1 / 16
    terms = [strip.astype(jnp.float32) * scale for strip in exact]
    if offset_ref is not None:
        offset = share.spread(offset_ref, 1)
        for i in range(len(terms)):
            terms[i] += share.spread(share.operands.x_sums.at[group, share.rows(i)], 0) * offset
    return terms


def _multiply(share: Share, slot: jax.Array, base: Any, span: range, sums: Sequence[Any]) -> None:
    """Adds a stage's products over `base + span` of its k to each plane's sums, and waits."""
    geometry, ring, layout = share.geometry, share.ring, plgpu.Layout.WGMMA
    for start in range(span.start // CHUNK * CHUNK, span.stop, CHUNK):
        k = pl.ds(base + start, CHUNK)
        halfwords = plgpu.load(ring.halfwords.at[slot, share.column_share, k].T, layout=layout)
        kept = range(max(span.start - start, 0), min(span.stop - start, CHUNK))
        planes = registers.unpack(halfwords, geometry.planes, kept, geometry.tiles.interpret)
        for plane, total in zip(planes, sums, strict=True):
            plgpu.wgmma(total, plane, ring.x.at[slot, share.row_share, :, k].T)
        plgpu.wgmma_wait(geometry.planes)  # this chunk runs on while the next is unpacked
    plgpu.wgmma_wait(0)
