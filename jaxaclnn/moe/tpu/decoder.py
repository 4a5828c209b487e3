"""bfloat16 rows times quantized weights, which are decoded in VMEM a step at a time.

Either way round, a step is whole registers of the stored matrix, so the gradient of the rows
differs from the product only in the axis along which it steps.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxaclnn.core.numerics import round_up
from jaxaclnn.dispatch import chips
from jaxaclnn.dispatch.chips import LANES
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.tpu import formats
from jaxaclnn.moe.tpu.product import aligned_span, float_dot, sum_over_steps
from jaxaclnn.moe.tpu.tiles import COLUMNS, decoded_block


class Widened(NamedTuple):
    """A block's scales and offsets as float32 [columns / 1024, groups, 1024].

    Only in this form can one group's row be loaded from any place.
    """

    scale: Any
    offset: Any


class Decoder:
    """The blocks of `weights`, and their product. In a kernel, `expert` holds a block's refs."""

    def __init__(self, weights: Packed, transposed: bool, depth: int) -> None:
        self._weights, self._transposed, self._depth = weights, transposed, depth
        self._block = decoded_block(weights, transposed)
        self._columns_per_lane = 8 if weights.has_nibbles else 1
        self._native_e4m3 = chips.traced_for(weights).tpu.native_e4m3

    def operands(self) -> Packed:
        return formats.loadable(self._weights)

    def specs(self) -> Any:
        block = self._block

        def spec(rows: int, lanes: int, is_cut: bool = False) -> Any:
            def place(j: Any, i: Any, visits: Any, _: Any) -> tuple[Any, ...]:
                corner = (j if is_cut else 0, 0) if self._transposed else (0, j)
                return visits.expert[i], *corner

            return pl.BlockSpec((None, rows, lanes), place)

        by_group = spec(block.groups, block.columns, not block.has_every_group)
        return dataclasses.replace(
            jax.tree.map(lambda _: by_group, self._weights),
            elements=spec(block.rows, block.columns // self._columns_per_lane, is_cut=True),
            factor=None if self._weights.factor is None else spec(1, block.columns),
        )

    def scratch(self) -> Widened:
        shape = self._block.columns // COLUMNS, self._block.groups, COLUMNS
        given = Widened(self._weights.scale, self._weights.offset)
        return jax.tree.map(lambda _: pltpu.VMEM(shape, jnp.float32), given)

    def widen(self, expert: Packed, widened: Widened) -> None:
        def fill(target: Any, source: Any) -> None:
            for panel in range(target.shape[0]):
                stored = source[:, pl.ds(panel * COLUMNS, COLUMNS)]
                target[panel] = formats.scale_values(stored, native_e4m3=self._native_e4m3)

        jax.tree.map(fill, widened, Widened(expert.scale, expert.offset))

    def product(
        self, x_ref: Any, expert: Packed, widened: Widened, block_number: Any, tile: pl.Slice
    ) -> jax.Array:
        """float32 [rows, 1024]. What lies past the matrix is cut off, or is never stored."""

        def along_rows(start: Any, length: int) -> jax.Array:
            matrix = self._decode(expert, widened, start, round_up(length, LANES), 0, start)
            return float_dot(x_ref[tile, aligned_span(start, length)], matrix[:length], False)

        def along_columns(start: Any, length: int) -> jax.Array:
            top = block_number * COLUMNS if self._block.has_every_group else 0
            matrix = self._decode(expert, widened, 0, COLUMNS, start // COLUMNS, top)
            return float_dot(x_ref[tile, aligned_span(start, length)], matrix[:, :length], True)

        if self._transposed:
            return sum_over_steps(along_columns, x_ref.shape[1], COLUMNS)
        sums = sum_over_steps(along_rows, x_ref.shape[1], self._depth)
        return sums if expert.factor is None else sums * expert.factor[...]

    def _decode(
        self, expert: Packed, widened: Widened, start: Any, rows: int, panel: Any, top: Any
    ) -> jax.Array:
        """bfloat16 [rows, 1024], from row `start` of the block, which is `top` to the scales."""
        size, lanes = self._weights.group_size, COLUMNS // self._columns_per_lane
        run = rows if self._weights.groups == 1 else math.gcd(size, LANES)  # within one group
        last = self._block.groups - 1
        groups = [jnp.minimum((top + row) // size, last) for row in range(0, rows, run)]

        def for_each_row(by_group: Any) -> jax.Array:
            runs = (by_group[panel, pl.ds(group, 1), :] for group in groups)
            return jnp.concatenate([jnp.broadcast_to(row, (run, COLUMNS)) for row in runs])

        stored = expert.elements[aligned_span(start, rows), aligned_span(panel * lanes, lanes)]
        values = formats.element_values(expert.element, stored, native_e4m3=self._native_e4m3)
        real = values * for_each_row(widened.scale)
        if widened.offset is not None:
            real += for_each_row(widened.offset)
        return real.astype(jnp.bfloat16)
