"""Reads dense masks, biases and drop bits one block at a time, in the layout they came in."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.attention.problem import Layout, Pairs, Problem, extent


def locate(problem: Problem, layout: Layout, table: jax.Array, pairs: Pairs) -> list[jax.Array]:
    """Each pair's index along each axis of `table`; an axis of size 1 is shared by all."""
    sequence, head, i, j = pairs
    sizes, heads = extent(problem, sequence), head.size
    if layout == "padded":  # [B, N, Sq, Skv]
        index = [sequence, head, i, j]
    elif layout == "packed":  # [Tq, Tkv]
        row, key = sizes.first_query, sizes.first_key
        if problem.mask_at_corner is not None:
            row, key = (jnp.where(problem.mask_at_corner, 0, x) for x in (row, key))
        index = [row + i, key + j]
    elif layout == "per_key":  # each sequence's [N, Skv], end to end
        index = [heads * sizes.first_key + head * sizes.keys + j]
    elif layout == "ragged":  # each sequence's [N, Sq, Skv], end to end
        areas = jnp.diff(problem.query_offsets) * jnp.diff(problem.key_offsets)
        earlier = _sum_of_earlier(areas)[sequence]
        index = [heads * earlier + (head * sizes.queries + i) * sizes.keys + j]
    else:  # the last rows of a square [B, N, W, W]; earlier rows slide down their diagonals
        row = i - (table.shape[3] - table.shape[2])
        index = [sequence, head, jnp.maximum(row, 0), j - jnp.minimum(row, 0)]
    shared = jnp.zeros((1, 1, 1), jnp.int32)
    return [
        shared if size == 1 else shared + jnp.clip(place, 0, size - 1)
        for place, size in zip(index, table.shape, strict=True)
    ]


def read(problem: Problem, layout: Layout, table: jax.Array, pairs: Pairs) -> jax.Array:
    """The entries for `pairs`. A pair beyond the table gets the nearest entry."""
    if layout == "ragged" and problem.bias_per_key is not None:
        block = jnp.broadcast_shapes(*(x.shape for x in pairs))
        return _by_form(problem, lambda p, x: jnp.broadcast_to(read(p, x, table, pairs), block))
    index = tuple(locate(problem, layout, table, pairs))
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def accumulate(
    problem: Problem, layout: Layout, table: jax.Array, pairs: Pairs, values: jax.Array
) -> jax.Array:
    """Adds `values` [N, rows, keys] of one sequence to `table`: the transpose of `read`.

    No scatter gets two nonzero values for one entry, since a GPU would add them in any order.
    """
    if layout == "ragged" and problem.bias_per_key is not None:
        return _by_form(problem, lambda p, x: accumulate(p, x, table, pairs, values))
    index = jnp.broadcast_arrays(*locate(problem, layout, table, pairs))
    shared_axes = [axis for axis in range(3) if index[0].shape[axis] == 1]
    values = values.sum(shared_axes, keepdims=True)
    if layout != "diagonal":
        return table.at[tuple(index)].add(values, wrap_negative_indices=False)

    def add_row(row: jax.Array, table: jax.Array) -> jax.Array:
        return table.at[tuple(place[:, row] for place in index)].add(values[:, row])

    return lax.fori_loop(0, values.shape[1], add_row, table)


def _by_form(problem: Problem, use: Callable[[Problem, Layout], jax.Array]) -> jax.Array:
    """A branch for each form of a flat bias, since one for each key has far fewer entries."""
    settled = dataclasses.replace(problem, bias_per_key=None)
    per_key, ragged = (functools.partial(use, settled, x) for x in ("per_key", "ragged"))
    return lax.cond(problem.bias_per_key, per_key, ragged)


def read_bits(problem: Problem, bits: jax.Array, pairs: Pairs) -> jax.Array:
    """The bits for `pairs` from a "ragged" table packed 8 to a byte, lowest bit first.

    A bit's number can pass 2^32, so whole bytes and leftover bits are counted apart.
    """
    sequence, head, i, j = pairs
    sizes = extent(problem, sequence)
    all_rows = head.size * jnp.diff(problem.query_offsets)
    whole, leftover = _bytes_and_bits(all_rows, jnp.diff(problem.key_offsets))
    row_whole, row_leftover = _bytes_and_bits(head * sizes.queries + i, sizes.keys)
    bit = _sum_of_earlier(leftover)[sequence] + row_leftover + j
    byte = bits.at[_sum_of_earlier(whole)[sequence] + row_whole + (bit >> 3)].get(
        mode="clip", wrap_negative_indices=False
    )
    return (byte.astype(jnp.int32) >> (bit & 7)) & 1 == 1


def _bytes_and_bits(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """(whole, leftover) with a * b = 8 * whole + leftover, without forming a * b."""
    return a * (b >> 3) + (a >> 3) * (b & 7), (a & 7) * (b & 7)


def _sum_of_earlier(sizes: jax.Array) -> jax.Array:
    return jnp.cumsum(sizes, dtype=jnp.int32) - sizes
