"""One warpgroup's share of a tile: weights on the left in registers, rows of x on the right.

A warpgroup's product has 64 rows but as few as 8 columns, so this way round decoding wastes little.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.moe.gpu import registers
from jaxaclnn.moe.gpu.geometry import CHUNK, STRIP, Geometry
from jaxaclnn.moe.gpu.operands import Operands
from jaxaclnn.moe.gpu.place import Place, Strips


@dataclass(frozen=True)
class Share(Place, ABC):
    """A family supplies the loads and products. Its cursor says which stage comes next."""

    geometry: Geometry
    operands: Operands

    @abstractmethod
    def long_sums(self, cursor: Any, steps: int) -> tuple[Sequence[jax.Array], Any]:
        """Each plane's int32 sums over so many stages, and the next cursor."""

    @abstractmethod
    def in_stage(self, cursor: Any, body: Callable[[Any], Strips]) -> tuple[Strips, Any]:
        """What `body` makes of the next stage's slot, and the next cursor."""

    @abstractmethod
    def short_sums(self, slot: Any, base: Any, span: range) -> Sequence[jax.Array]:
        """Each plane's sums over `base + span` of a stage's k."""

    @abstractmethod
    def scales(self, slot: Any, number: Any) -> list[Any]:
        """Of one of a stage's groups: the scales, and any offsets."""


def product(share: Share, cursor: jax.Array) -> tuple[Strips, jax.Array]:
    """The finished float32 results, and the next cursor."""
    geometry, operands = share.geometry, share.operands
    if geometry.groups == 1:
        totals, cursor = _long_group(share, 0, geometry.steps, cursor)
    else:
        totals, cursor = _sum_of_groups(share, cursor)
    if operands.bias is not None:
        bias = share.spread(operands.bias.at[share.tile.expert, share.columns], 1)
        totals = [total + bias for total in totals]
    return share.times_row_factors(totals, operands.factors), cursor


def _sum_of_groups(share: Share, cursor: jax.Array) -> tuple[Strips, jax.Array]:
    geometry = share.geometry
    size, depth = geometry.size, geometry.depth

    def add_long_group(group: jax.Array, carry: Any) -> tuple[Strips, jax.Array]:
        terms, cursor = _long_group(share, group, size // depth, carry[1])
        return list(map(jnp.add, carry[0], terms)), cursor

    def add_short_groups(step: jax.Array, carry: Any) -> tuple[Strips, jax.Array]:
        return share.in_stage(carry[1], lambda slot: _add_stage(share, step, slot, carry[0]))

    zero = jnp.zeros((STRIP, geometry.columns), jnp.float32)
    zero = plgpu.layout_cast(zero, share.layout)
    first = [zero] * (geometry.tiles.rows // STRIP), cursor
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
            sums, scales = share.short_sums(slot, part * span, kept), share.scales(slot, number)
            terms = _scaled(share, step * geometry.groups_per_stage + number, sums, *scales)
            totals = list(map(jnp.add, totals, terms))
        return totals

    return lax.fori_loop(0, geometry.depth // span, add, totals)


def _long_group(share: Share, group: Any, steps: int, cursor: Any) -> tuple[Strips, Any]:
    sums, cursor = share.long_sums(cursor, steps)
    arrays = (x for x in (share.operands.scale, share.operands.offset) if x is not None)
    own = (array.at[share.tile.expert_in(array), group, share.columns] for array in arrays)
    return _scaled(share, group, sums, *own), cursor


def _scaled(
    share: Share, group: Any, sums: Sequence[jax.Array], scale_ref: Any, offset_ref: Any = None
) -> Strips:
    exact = registers.interleave(sums, len(sums), share.geometry.tiles.interpret)
    if share.geometry.has_bias:
        exact = [strip - exact[-1] for strip in exact[:-1]]
    scale = share.spread(scale_ref, 1)
    if share.geometry.planes == 4:
        scale *= 1 / 16
    terms = [strip.astype(jnp.float32) * scale for strip in exact]
    if offset_ref is not None:
        offset = share.spread(offset_ref, 1)
        for i in range(len(terms)):
            terms[i] += share.spread(share.operands.x_sums.at[group, share.rows(i)], 0) * offset
    return terms


def chunks(
    geometry: Geometry, halfwords: Any, base: Any, span: range
) -> Iterator[tuple[Any, range, list[jax.Array]]]:
    """Each chunk that meets `base + span` of a stage's k, the part that does, and its planes."""
    for start in range(span.start // CHUNK * CHUNK, span.stop, CHUNK):
        k = pl.ds(base + start, CHUNK)
        packed = plgpu.load(halfwords.at[k].T, layout=plgpu.Layout.WGMMA)
        kept = range(max(span.start - start, 0), min(span.stop - start, CHUNK))
        yield k, kept, registers.unpack(packed, geometry.planes, kept, geometry.tiles.interpret)
