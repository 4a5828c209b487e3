"""The grouped matmul on aclnnGroupedMatmulFinalizeRouting.

CANN adds a token's rows in any order and writes wherever an index points. So each row is sent to
an output row of its own, and `combine.sum_rows` adds them up.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.ascend import calls, plugin
from jaxaclnn.ascend.limits import outside
from jaxaclnn.chips import Chip
from jaxaclnn.dispatch import Backend
from jaxaclnn.moe import int4
from jaxaclnn.moe.combine import sum_rows
from jaxaclnn.moe.problem import Problem
from jaxaclnn.moe.tiles import ACCELERATOR_COMBINE_ROWS
from jaxaclnn.moe.weights import Int4Weights
from jaxaclnn.vendor import limits

_PAGE_K, _PAGE_N = 2048, 7168


def refusal(chip: Chip, problem: Problem) -> str | None:
    """What CANN's own checks reject."""
    weights = problem.weights
    if not isinstance(weights, Int4Weights):
        return "CANN's operator takes int4 weights only"
    if weights.offset is not None:
        return "CANN's operator takes no weight offset"
    experts, k, n = weights.shape
    if k % 64 or not 128 < k <= 18432:
        return f"CANN's operator takes k from 192 to 18432 in steps of 64, not {k}"
    if n % 8 or n <= 64:
        return f"CANN's operator takes n from 72 in steps of 8, not {n}"
    return _outside_the_page(problem, (experts, _PAGE_K, _PAGE_N))


def veto(chip: Chip, problem: Problem) -> str | None:
    """Unasked, only the one k and n that CANN documents go to it."""
    documented = _outside_the_page(problem, problem.weights.shape)
    return documented or plugin.obstacle(plugin.GROUPED_MATMUL)


BACKEND = Backend(__name__, refusal=refusal, veto=veto)


def forward(problem: Problem) -> jax.Array:
    x, weights, combine = problem.x, problem.weights, problem.combine
    assert isinstance(weights, Int4Weights)
    counts, ones = jnp.diff(problem.offsets), jnp.ones(len(x), jnp.float32)
    rows = calls.grouped_matmul(
        x,
        weights.packed,
        weights.scale,
        _compensation(weights, counts) if problem.bias is None else problem.bias,
        ones if problem.x_scale is None else problem.x_scale,
        counts,
        ones if combine is None or combine.weights is None else combine.weights,
        jnp.arange(len(x), dtype=jnp.int32),
    )
    if combine is None:
        return rows
    return sum_rows(rows, dataclasses.replace(combine, weights=None), ACCELERATOR_COMBINE_ROWS)


def _outside_the_page(problem: Problem, shape: tuple[int, ...]) -> str | None:
    assert isinstance(problem.weights, Int4Weights)
    m, groups = len(problem.x), problem.weights.scale.shape[1]
    return outside(limits.grouped_matmul, m, shape, groups, 0, m)


def _compensation(weights: Int4Weights, counts: jax.Array) -> jax.Array:
    """The bias that restores the 8 which CANN takes from x. An idle expert is not read."""

    def sums(expert: jax.Array) -> jax.Array:
        columns = int4.unpack(weights.packed[expert]).sum(0, dtype=jnp.int32)
        return 8 * columns.astype(jnp.float32) * weights.scale[expert, 0]

    def one_expert(expert: jax.Array) -> jax.Array:
        return lax.cond(counts[expert] > 0, sums, lambda e: 0 * weights.scale[e, 0], expert)

    return lax.map(one_expert, jnp.arange(len(counts), dtype=jnp.int32))
