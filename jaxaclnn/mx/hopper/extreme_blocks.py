"""The end of a GPU's matmul, which adds the blocks that its dots had to leave out.

Ordinary data has none, so this is plain arithmetic from global memory, a row at a time. In XLA it
would be a conditional, for which the GPU waits for the host on every call.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxaclnn.core.numerics import padded_to
from jaxaclnn.mx.format import BIAS, BLOCK, NAN_CODE, MXArray, decode, times_power_of_two
from jaxaclnn.mx.hopper.tiles import STRIP


class Scales(NamedTuple):
    extreme: Any  # int32 [blocks]: whether the block is
    stop: Any  # int32 [1]: no block is from here on
    lhs_pairs: Any  # the left codes as uint16 [blocks, m / 2]
    rhs: Any  # uint8 [blocks, n]

    @classmethod
    def of(cls, extreme: jax.Array, lhs: MXArray, rhs: MXArray, m: int, n: int) -> "Scales":
        """Padded to `m` rows and `n` columns."""
        ends = jnp.arange(1, len(extreme) + 1, dtype=jnp.int32)
        stop = ends.max(where=extreme, initial=0, keepdims=True)
        codes = in_pairs(padded_to(lhs.scales, m)), padded_to(rhs.scales, n)
        return cls(extreme.astype(jnp.int32), stop, *codes)


def in_pairs(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x.reshape(len(x), -1, 2), jnp.uint16)


def add_extreme_blocks(
    scales: Scales,
    lhs_pairs: Any,
    lhs_type: DTypeLike,
    rhs: Any,
    rhs_type: DTypeLike,
    out: Any,
    pairs: Any,
    first_column: jax.Array,
    width: int,
) -> None:
    """Adds their terms to `out[pairs, :, first_column : first_column + width]`."""
    shape, layout = (pairs.size, STRIP), plgpu.Layout.WGMMA

    def vector(ref: Any, axis: int) -> jax.Array:
        return plgpu.load(ref, layout=layout.reduce(1 - axis), optimized=False)

    def spread(values: jax.Array, axis: int) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, (axis,)), layout)

    def add(block: jax.Array, parity: jax.Array, columns: Any) -> None:
        def left(array: Any, row: jax.Array) -> jax.Array:
            return vector(array.at[row, pairs], 0).astype(jnp.int32) >> 8 * parity & 0xFF

        def add_row(row: jax.Array, dot: jax.Array) -> jax.Array:
            right = vector(rhs.at[row, columns], 1)
            if right.dtype == jnp.uint8:  # an A100 cannot convert FP8
                right = decode(right.astype(jnp.int32), rhs_type)
            right = right.astype(jnp.float32)
            return dot + spread(decode(left(lhs_pairs, row), lhs_type), 0) * spread(right, 1)

        rows = block * BLOCK, jnp.minimum((block + 1) * BLOCK, rhs.shape[0])
        dot = lax.fori_loop(
            *rows, add_row, plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)
        )
        by_row = spread(left(scales.lhs_pairs, block), 0)
        by_column = spread(vector(scales.rhs.at[block, columns], 1).astype(jnp.int32), 1)
        term = times_power_of_two(dot, by_row + by_column - 2 * BIAS)
        term = jnp.where((by_row == NAN_CODE) | (by_column == NAN_CODE), jnp.nan, term)
        target = out.at[pairs, parity, columns]
        target[...] = plgpu.load(target, layout=layout, optimized=False) + term

    @pl.loop(0, scales.stop[0])
    def _(block: jax.Array) -> None:
        strips = lax.div(jnp.minimum(width, out.shape[2] - first_column), STRIP)

        @pl.loop(0, scales.extreme[block] * 2 * strips)
        def _(piece: jax.Array) -> None:
            add(block, piece & 1, pl.ds(first_column + (piece >> 1) * STRIP, STRIP))
