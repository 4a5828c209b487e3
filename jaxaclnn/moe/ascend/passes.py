"""The grouped matmul on aclnnGroupedMatmulFinalizeRouting.

CANN adds a token's rows in any order and writes wherever an index points. So each row is sent to
an output row of its own, and `combine.sum_rows` adds them up.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.ascend import calls
from jaxaclnn.moe import int4
from jaxaclnn.moe.combine import sum_rows
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Problem
from jaxaclnn.moe.xla.tiles import ACCELERATOR_COMBINE_ROWS


def forward(problem: Problem, tiles: None) -> jax.Array:
    x, weights, combine = problem.x, problem.without_other_layers().weights, problem.combine
    assert isinstance(weights, Packed)
    counts, ones = jnp.diff(problem.offsets), jnp.ones(len(x), jnp.float32)
    rows = calls.grouped_matmul(
        x,
        weights.elements,
        weights.scale,
        _compensation(weights, counts) if problem.bias is None else problem.bias,
        ones if problem.x_scale is None else problem.x_scale,
        counts,
        ones if combine is None or combine.weights is None else combine.weights,
        jnp.arange(len(x), dtype=jnp.int32),
    )
    if combine is None:
        return rows
    return sum_rows(rows, combine, ACCELERATOR_COMBINE_ROWS)


def _compensation(weights: Packed, counts: jax.Array) -> jax.Array:
    """The bias that restores the 8 which CANN takes from x. An idle expert is not read."""

    def sums(expert: jax.Array) -> jax.Array:
        columns = int4.unpack(weights.elements[expert]).sum(0, dtype=jnp.int32)
        return 8 * columns.astype(jnp.float32) * weights.scale[expert, 0]

    def one_expert(expert: jax.Array) -> jax.Array:
        return lax.cond(counts[expert] > 0, sums, lambda e: 0 * weights.scale[e, 0], expert)

    return lax.map(one_expert, jnp.arange(len(counts), dtype=jnp.int32))
