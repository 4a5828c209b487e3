"""The grouped matmul and the sum of rows on a GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxaclnn.core.numerics import padded_to
from jaxaclnn.moe.combine import terms_by_token
from jaxaclnn.moe.gpu import combine, operands
from jaxaclnn.moe.gpu.combine import Terms
from jaxaclnn.moe.gpu.geometry import COMBINE_UNIT, Geometry
from jaxaclnn.moe.gpu.products import Product
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Problem, RowSum


class Family(NamedTuple):
    """What lays a call out for each of its kernels."""

    quantized: Callable[[operands.Operands, Geometry, jax.Array, int], Product]  # offsets and m
    floats: Callable[[Problem, Any], Product]

    def forward(self, problem: Problem, tiles: Any) -> jax.Array:
        if isinstance(problem.weights, Packed):
            geometry = Geometry.of(problem, tiles)
            arrays = operands.laid_out(problem, geometry)
            product = self.quantized(arrays, geometry, problem.offsets, len(problem.x))
        else:
            product = self.floats(problem, tiles)
        if problem.combine is None:
            out = product.rows(problem.rounded_to or jnp.float32)
        else:
            out = product.combined(Terms(*terms_by_token(problem.combine)))
        return out[: problem.rows, : problem.columns].astype(jnp.float32)


def row_sums(call: RowSum, tiles: Any) -> jax.Array:
    rows, terms = padded_to(call.rows, COMBINE_UNIT), Terms(*terms_by_token(call.combine))
    return combine.sum_rows(rows, terms, rows.dtype, tiles.interpret)[:, : call.rows.shape[1]]
