"""The grouped matmul in plain XLA: a loop over the experts that have rows, a tile at a time.

An expert's matrix is taken in slabs of whole rows, which are contiguous in memory and small
enough to be still in cache, once unpacked, for the dot.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.core.numerics import ceil_div, contract, even_size, integer_dot, operand_type
from jaxaclnn.core.ragged import Tile, for_each_tile, read_block
from jaxaclnn.core.transforms import full
from jaxaclnn.moe import int4
from jaxaclnn.moe.combine import sum_rows
from jaxaclnn.moe.packed import Packed, decode
from jaxaclnn.moe.problem import Problem, RowSum
from jaxaclnn.moe.xla.tiles import GroupedMatmulTiles


def forward(problem: Problem, tiles: GroupedMatmulTiles) -> jax.Array:
    x, weights, combine = problem.x, problem.weights, problem.combine
    depth = max(tiles.slab // problem.columns, 1)

    def row_tile(expert: jax.Array, rows: Tile, out: jax.Array) -> jax.Array:
        own = rows.read(x)
        expert = expert if problem.first_expert is None else problem.first_expert + expert
        if not isinstance(weights, Packed):
            product = _float_product(own, weights, problem.transposed, expert, depth)
        elif problem.multiplies_integers:
            product = _integer_product(own, weights, problem.bias, expert, depth)
        else:
            product = _decoded_product(own, weights, problem.transposed, expert, tiles.slab)
        for factor in (problem.x_scale, None if combine is None else combine.weights):
            if factor is not None:
                product *= rows.read(factor)[:, None]
        return rows.write(out, product)

    out = full((len(x), problem.columns), 0, jnp.float32, like=x)
    out = for_each_tile(problem.offsets, len(x), tiles.rows, tiles.overhead, row_tile, out)
    return out if combine is None else sum_rows(out, combine, tiles.combine_rows)


def weight_gradient(problem: Problem, d_rows: jax.Array, tiles: GroupedMatmulTiles) -> jax.Array:
    """Each expert's `x.T @ d_rows`, summed in float32 and then rounded to the weights' type."""
    assert not isinstance(problem.weights, Packed)

    def row_tile(expert: jax.Array, rows: Tile, total: jax.Array) -> jax.Array:
        part = contract("mk,mn->kn", rows.read_owned(problem.x), rows.read_owned(d_rows))
        return lax.dynamic_update_index_in_dim(total, total[expert] + part, expert, 0)

    zeros = full(problem.weights.shape, 0, jnp.float32, like=d_rows)
    sums = for_each_tile(problem.offsets, len(d_rows), tiles.rows, tiles.overhead, row_tile, zeros)
    return sums.astype(problem.weights.dtype)


def row_sums(call: RowSum, tiles: GroupedMatmulTiles) -> jax.Array:
    return sum_rows(*call, tiles.combine_rows).astype(call.rows.dtype)


def _float_product(
    x: jax.Array, weights: jax.Array, transposed: bool, expert: jax.Array, depth: int
) -> jax.Array:
    def dot(start: Any, size: int) -> jax.Array:
        lhs = lax.dynamic_slice_in_dim(x, start, size, 1)
        rhs = _slab(weights, expert, start, size, axis=2 if transposed else 1)
        return contract("mk,nk->mn" if transposed else "mk,kn->mn", lhs, rhs)

    return _sum_over_slabs(dot, x.shape[1], depth)


def _decoded_product(
    x: jax.Array, weights: Packed, transposed: bool, expert: jax.Array, slab: int
) -> jax.Array:
    (_, k, n), size = weights.shape, weights.group_size
    x = x.astype(jnp.bfloat16 if x.dtype == jnp.int8 else operand_type(x.dtype))
    # A float takes four times the room of an integer, and no slab is a whole expert.
    depth = max(min(slab // (4 * n), ceil_div(k, 2)), 1)
    depth = even_size(k, depth) if weights.groups == 1 else max(depth // size, 1) * size

    def decoded(start: Any, rows: int) -> jax.Array:
        scale, offset = jax.tree.map(
            lambda by_group: _slab(by_group, expert, start // size, ceil_div(rows, size)),
            (weights.scale, weights.offset),
        )
        elements = _slab(weights.elements, expert, start, rows)
        return decode(weights.element, elements, scale, offset, size).astype(x.dtype)

    def add(start: Any, rows: int, total: jax.Array) -> jax.Array:
        if transposed:
            part = contract("mn,kn->mk", x, decoded(start, rows))
            return lax.dynamic_update_slice_in_dim(total, part, start, 1)
        lhs = lax.dynamic_slice_in_dim(x, start, rows, 1)
        return total + contract("mk,kn->mn", lhs, decoded(start, rows))

    whole, rest = divmod(k, depth)
    total = full((len(x), k if transposed else n), 0, jnp.float32, like=x)
    total = lax.fori_loop(
        jnp.int32(0), jnp.int32(whole), lambda i, total: add(i * depth, depth, total), total
    )
    total = add(whole * depth, rest, total) if rest else total
    return total if weights.factor is None else total * weights.factor[expert]


def _integer_product(
    x: jax.Array, weights: Packed, bias: jax.Array | None, expert: jax.Array, depth: int
) -> jax.Array:
    (rows, k), (_, groups, n) = x.shape, weights.scale.shape
    size, packed = k // groups, weights.has_nibbles
    # x - 8 does not fit int8, so a row of eights joins the dot instead.
    lhs = x if bias is None else jnp.pad(x, ((0, 1), (0, 0)), constant_values=8)
    stored = weights.elements
    # Int4 columns stay in two planes until the end: the products are far fewer than the weights.
    scales = int4.deinterleave(weights.scale[expert]) if packed else [weights.scale[expert]]

    def scaled_group(group: Any, _: int) -> list[jax.Array]:
        def dots(start: Any, length: int) -> list[jax.Array]:
            part = lax.dynamic_slice_in_dim(lhs, group * size + start, length, 1)
            slab = _slab(stored, expert, group * size + start, length)
            planes = int4.planes_times_16(slab) if packed else [slab]
            return [integer_dot(part, plane) for plane in planes]

        def scaled(exact: jax.Array, scale: jax.Array) -> jax.Array:
            exact = exact if bias is None else exact[:rows] - exact[rows:]
            return (exact >> 4 if packed else exact).astype(jnp.float32) * scale[group][None]

        return list(map(scaled, _sum_over_slabs(dots, size, depth), scales))

    planes = _sum_over_slabs(scaled_group, groups, 1)
    product = int4.interleave(*planes)[:, :n] if packed else planes[0]
    if bias is not None:
        product += bias[expert][None]
    if weights.offset is not None:
        sums = x.reshape(rows, groups, size).sum(-1, dtype=jnp.int32)
        product += contract("mg,gn->mn", sums, weights.offset[expert])
    return product


def _sum_over_slabs(term: Callable[[Any, int], Any], total: int, most: int) -> Any:
    """Sums `term(start, size)` over `total` rows, in nearly equal slabs of at most `most`."""
    size = even_size(total, most)
    whole, rest = divmod(total, size)
    if size == total:
        return term(0, size)

    def add(number: jax.Array, partial: Any) -> Any:
        return jax.tree.map(jnp.add, partial, term(number * size, size))

    first = term(whole * size, rest) if rest else jax.tree.map(jnp.zeros_like, term(0, size))
    return lax.fori_loop(jnp.int32(0), jnp.int32(whole), add, first)


def _slab(array: jax.Array, expert: jax.Array, start: Any, size: int, axis: int = 1) -> jax.Array:
    """`size` entries from `start` along `axis` of one expert's matrix."""
    corner, sizes = [expert, 0, 0], [1, *array.shape[1:]]
    corner[axis], sizes[axis] = start, size
    return read_block(array, corner, sizes)[0]
