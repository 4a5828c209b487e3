"""Paged attention as the dense formula on a copy of each sequence's whole capacity."""

import jax
import jax.numpy as jnp

from jaxaclnn.attention import reference
from jaxaclnn.attention.formula.ranges import positions
from jaxaclnn.attention.paged.problem import Paging, slots_of
from jaxaclnn.attention.problem import Operands, Problem, Result
from jaxaclnn.core.numerics import take_rows


def forward(problem: Problem, operands: Operands, paging: Paging, tiles: None) -> Result:
    sequence, j = positions(problem.key_offsets, paging.table.size * paging.page_size)
    slots = slots_of(paging, len(operands.key), sequence, j)

    def packed(pool: jax.Array, scale: jax.Array | None) -> jax.Array:
        rows = take_rows(pool, slots).astype(jnp.float32)
        return rows if scale is None else rows * scale[None, :, None]

    dense = operands._replace(
        query=operands.query.astype(jnp.float32),
        key=packed(operands.key, paging.key_scale),
        value=packed(operands.value, paging.value_scale),
    )
    result = reference.forward(problem, dense, None)
    return result._replace(out=result.out.astype(operands.query.dtype))
