"""The grouped matmul and the sum of rows on a GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxaclnn.core.numerics import padded_to, round_up
from jaxaclnn.moe.combine import terms_by_token
from jaxaclnn.moe.gpu import combine, decoded, operands
from jaxaclnn.moe.gpu.combine import Terms
from jaxaclnn.moe.gpu.geometry import COMBINE_UNIT, DecodedGeometry, Geometry, packed_geometry
from jaxaclnn.moe.gpu.products import Product
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Problem, RowSum


class Family(NamedTuple):
    """What lays a call out for each of its kernels."""

    quantized: Callable[[operands.Operands, Geometry, jax.Array, int], Product]  # offsets and m
    decoded: Callable[[decoded.Operands, DecodedGeometry, jax.Array, tuple[int, int]], Product]
    floats: Callable[[Problem, Any], Product]

    def forward(self, problem: Problem, tiles: Any) -> jax.Array:
        product = self._product(problem, tiles).in_stack(problem.first_expert)
        if problem.combine is None:
            narrows = problem.rounded_to and not isinstance(problem.weights, Packed)
            out = product.rows(problem.rounded_to if narrows else jnp.float32)
        else:
            out = product.combined(Terms(*terms_by_token(problem.combine)))
        return out[: problem.rows, : problem.columns].astype(jnp.float32)

    def _product(self, problem: Problem, tiles: Any) -> Product:
        if not isinstance(problem.weights, Packed):
            return self.floats(problem, tiles)
        geometry, m = packed_geometry(problem, tiles), len(problem.x)
        if isinstance(geometry, Geometry):
            arrays = operands.laid_out(problem, geometry)
            return self.quantized(arrays, geometry, problem.offsets, m)
        shape = m, round_up(problem.columns, geometry.tile_columns)
        return self.decoded(decoded.laid_out(problem, geometry), geometry, problem.offsets, shape)


def row_sums(call: RowSum, tiles: Any) -> jax.Array:
    rows, terms = padded_to(call.rows, COMBINE_UNIT), Terms(*terms_by_token(call.combine))
    return combine.sum_rows(rows, terms, rows.dtype, tiles.interpret)[:, : call.rows.shape[1]]
