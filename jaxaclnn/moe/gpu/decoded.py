"""The float loop over quantized weights, either way round, but for a family's loads and products.

Decoded weights are the left operand. Forward, each plane of a block has its own sums, as with
integers. Transposed, the planes are terms of one sum, so the columns of x are sorted by plane.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaclnn.core.numerics import padded_to
from jaxaclnn.moe.gpu import registers
from jaxaclnn.moe.gpu.decoding import decode
from jaxaclnn.moe.gpu.geometry import CHUNK, HALFWORDS, STRIP, DecodedGeometry
from jaxaclnn.moe.gpu.operands import halfwords_of
from jaxaclnn.moe.gpu.place import Place, Strips
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Problem
from jaxaclnn.pallas.inline import CHUNK_BYTES

X_SWIZZLE = 64  # in bytes: a product takes so much of a row at least
_DEPTH = X_SWIZZLE // 2


class Operands(NamedTuple):
    """A call in global memory."""

    x: Any  # bfloat16 [m, columns in whole chunks]
    halfwords: Any  # int16 [e, k, n / planes]
    scales: Any  # [e, G, n], and then any offsets, as integers of their size
    column_factors: Any  # [e, n in whole tiles] or None
    row_factors: Any  # [m and a tile more] or None


class Terms(NamedTuple):
    """For each pair of a product's number and weights, it gains `weights @ x[:, columns].T`."""

    columns: slice
    weights: list[tuple[int, jax.Array]]


def laid_out(problem: Problem, geometry: DecodedGeometry) -> Operands:
    """Copies give zeros past an array's end, so the weights stay as they are stored."""
    weights, m = problem.weights, len(problem.x)
    assert isinstance(weights, Packed)
    x = padded_to(problem.x.astype(jnp.bfloat16), geometry.depth if geometry.transposed else CHUNK)
    if geometry.transposed:
        x = x.reshape(m, -1, geometry.depth // geometry.planes, geometry.planes).mT.reshape(x.shape)
    scales = [
        problem.padded(array.view(scale_bits(geometry)), CHUNK_BYTES // array.dtype.itemsize)
        for array in (weights.scale, weights.offset)
        if array is not None
    ]
    by_column = jax.tree.map(
        lambda x: problem.padded(x[:, 0], geometry.tile_columns), weights.factor
    )
    spare = 0, STRIP + geometry.tile_rows
    by_row = jnp.pad(problem.row_factors(), spare) if problem.has_factors else None
    return Operands(x, halfwords_of(problem), scales, by_column, by_row)


def scale_bits(geometry: DecodedGeometry) -> np.dtype:
    """The type as which scales are copied."""
    return np.dtype(f"i{geometry.scale_type.itemsize}")


def corners(geometry: DecodedGeometry, step: Any, place: Any) -> tuple[Any, Any]:
    """Where a step's halfwords and scales start, for the results' columns of that `place`."""
    down, across = (place, step) if geometry.transposed else (step, place)
    top, size = jnp.int32(down * geometry.block[0]), geometry.group_size
    group = 0 if size is None else lax.div(top, jnp.int32(size))
    return (top, across * geometry.halfwords_shape[1]), (group, across * geometry.block[1])


def terms(geometry: DecodedGeometry, halfwords: Any, scales: Sequence[Any]) -> Iterator[Terms]:
    """Those of a stage, as many at a time as are decoded together."""
    rows = HALFWORDS if geometry.transposed else _DEPTH
    for number, top in enumerate(range(0, geometry.block[0], rows)):
        k = slice(top, top + rows)
        operands = decode(geometry, halfwords, scales, k)
        if geometry.transposed:
            yield Terms(slice(0, geometry.depth), [(number, operands[0])])
        else:
            yield Terms(k, list(enumerate(operands)))


def finished(place: Place, operands: Operands, sums: Sequence[jax.Array]) -> Strips:
    """The results, from each product's sums."""
    geometry = place.geometry
    strips = registers.interleave(sums, geometry.adjacent_columns, geometry.tiles.interpret)
    if (by_column := operands.column_factors) is not None:
        factors = place.spread(by_column.at[place.tile.expert_in(by_column), place.columns], 1)
        strips = [strip * factors for strip in strips]
    if operands.row_factors is not None:
        strips = place.times_row_factors(strips, operands.row_factors)
    return strips
