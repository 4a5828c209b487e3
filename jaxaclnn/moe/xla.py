"""The grouped matmul in plain XLA: a loop over the experts that have rows, a tile at a time.

Only a few columns of one expert are ever unpacked, so they are still in cache for the dot.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.moe import int4
from jaxaclnn.moe.combine import sum_rows
from jaxaclnn.moe.problem import Problem
from jaxaclnn.moe.tiles import GroupedMatmulTiles
from jaxaclnn.moe.weights import Int4Weights, QuantizedWeights
from jaxaclnn.numerics import ceil_div, contract
from jaxaclnn.tiling import Tile, for_each_span, for_each_tile
from jaxaclnn.transforms import full


def forward(problem: Problem, tiles: GroupedMatmulTiles) -> jax.Array:
    x, weights, n = problem.x, problem.weights, problem.columns
    if isinstance(weights, Int4Weights) and n % 8:
        weights, bias = _pad_to_whole_words(weights, problem.bias)
    else:
        bias = problem.bias
    width = weights.shape[1 if problem.transposed else 2]
    # Equal steps, so that the last one does not repeat most of the one before.
    step = 8 * ceil_div(width, 8 * ceil_div(width, tiles.columns))

    def row_tile(expert: jax.Array, rows: Tile, out: jax.Array) -> jax.Array:
        lhs = rows.read(x)

        def column_tile(columns: Tile, out: jax.Array) -> jax.Array:
            if isinstance(weights, QuantizedWeights):
                product = _quantized_product(lhs, weights, bias, expert, columns)
            elif problem.transposed:
                product = contract("mk,nk->mn", lhs, _expert_slice(weights, expert, columns, 1))
            else:
                product = contract("mk,kn->mn", lhs, _expert_slice(weights, expert, columns))
            if problem.x_scale is not None:
                product *= rows.read(problem.x_scale)[:, None]
            corner = (rows.origin, columns.origin)
            old = lax.dynamic_slice(out, corner, product.shape)
            return lax.dynamic_update_slice(out, jnp.where(rows.owned(2), product, old), corner)

        return for_each_span(0, width, step, width, column_tile, out)

    out = full((len(x), width), 0, jnp.float32, like=x)
    out = for_each_tile(problem.offsets, len(x), tiles.rows, tiles.overhead, row_tile, out)
    if problem.combine is not None:
        out = sum_rows(out, problem.combine, tiles.combine_rows)
    return out[:, :n]


def weight_gradient(problem: Problem, d_rows: jax.Array, tiles: GroupedMatmulTiles) -> jax.Array:
    """Each expert's `x.T @ d_rows`, as float32 [e, k, n]."""

    def row_tile(expert: jax.Array, rows: Tile, total: jax.Array) -> jax.Array:
        part = contract("mk,mn->kn", rows.read_owned(problem.x), rows.read_owned(d_rows))
        return lax.dynamic_update_index_in_dim(total, total[expert] + part, expert, 0)

    zeros = full(problem.weights.shape, 0, jnp.float32, like=d_rows)
    return for_each_tile(problem.offsets, len(d_rows), tiles.rows, tiles.overhead, row_tile, zeros)


def _quantized_product(
    x: jax.Array,
    weights: QuantizedWeights,
    bias: jax.Array | None,
    expert: jax.Array,
    columns: Tile,
) -> jax.Array:
    (rows, k), groups = x.shape, weights.scale.shape[1]
    lhs = x.reshape(rows, groups, k // groups).swapaxes(0, 1)
    offset_term = None
    if weights.offset is not None:
        sums = lhs.sum(-1, dtype=jnp.int32)
        offset_term = contract("gm,gn->mn", sums, _expert_slice(weights.offset, expert, columns))
    if bias is not None:  # x - 8 does not fit int8, so a row of eights joins the dot instead
        lhs = jnp.pad(lhs, ((0, 0), (0, 1), (0, 0)), constant_values=8)

    def dots(integers: jax.Array) -> jax.Array:
        rhs = integers.reshape(groups, k // groups, -1)
        return jnp.einsum("gmk,gkn->gmn", lhs, rhs, preferred_element_type=jnp.int32)

    if isinstance(weights, Int4Weights):
        words = Tile(columns.origin // 8, None, columns.size // 8, weights.packed.shape[2])
        # Interleaving the products is far less work than interleaving the weights.
        planes = int4.planes(_expert_slice(weights.packed, expert, words))
        exact = int4.interleave(*map(dots, planes))
    else:
        exact = dots(_expert_slice(weights.values, expert, columns))
    if bias is not None:
        exact = exact[:, :rows] - exact[:, rows:]
    scale = _expert_slice(weights.scale, expert, columns)
    product = (exact.astype(jnp.float32) * scale[:, None]).sum(0)
    if bias is not None:
        product += _expert_slice(bias[:, None], expert, columns)
    return product if offset_term is None else product + offset_term


def _expert_slice(array: jax.Array, expert: jax.Array, span: Tile, axis: int = 2) -> jax.Array:
    """`span` along `axis` of one expert's matrix."""
    corner, sizes = [expert, jnp.int32(0), jnp.int32(0)], [1, *array.shape[1:]]
    corner[axis], sizes[axis] = span.origin, span.size
    return lax.dynamic_slice(array, corner, sizes, allow_negative_indices=False)[0]


def _pad_to_whole_words(
    weights: Int4Weights, bias: jax.Array | None
) -> tuple[Int4Weights, jax.Array | None]:
    def pad(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 8)])

    scale, offset, bias = jax.tree.map(pad, (weights.scale, weights.offset, bias))
    return Int4Weights(weights.packed, scale, offset), bias
