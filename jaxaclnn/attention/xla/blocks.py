"""A tile of rows against a block of keys, and the online softmax over such blocks.

Since 0 x NaN is NaN, whatever meets a zero weight in a dot product is made finite on the way in. A
non-finite row reaches the logits of the pairs that see it instead, and so their row sums, which
carry it into the backward pass.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxaclnn.attention.formula import dropout, scores, softmax
from jaxaclnn.attention.formula.ranges import key_range
from jaxaclnn.attention.problem import Operands, Pairs, Problem, Result, result_type
from jaxaclnn.attention.xla.tiles import AttentionTiles
from jaxaclnn.core.numerics import contract, finite_or
from jaxaclnn.core.ragged import Tile, buffer_type, for_each_tile
from jaxaclnn.core.transforms import full

Carry = TypeVar("Carry")


class Block(NamedTuple):
    key: jax.Array  # [keys, Nkv, D]
    value: jax.Array
    bad: jax.Array  # `not_finite(value)`
    pairs: Pairs
    seen: jax.Array  # which pairs count


# Takes a sequence, a tile of its rows, a function and a state, and folds the function over blocks.
OverKeys = Callable[[jax.Array, Tile, Callable[[Block, Result], Result], Result], Result]


def online_softmax(
    problem: Problem, operands: Operands, tiles: AttentionTiles, over_keys: OverKeys
) -> Result:
    query, dtype = operands.query, result_type(problem, operands)
    (total, heads, _), (_, key_heads, width) = query.shape, operands.value.shape

    def zeros(shape: tuple[int, ...], dtype: Any = jnp.float32) -> jax.Array:
        return full(shape, 0, dtype, like=query)

    def row_tile(sequence: jax.Array, rows: Tile, result: Result) -> Result:
        q = finite_or(by_head(rows.read(query), key_heads), jnp.nan)

        def key_tile(block: Block, state: Result) -> Result:
            k = jnp.where(block.bad, jnp.nan, finite_or(block.key, jnp.nan))
            dots = pairwise(q, by_head(k, key_heads), heads)
            logits = scores.logits(problem, operands, block.pairs, dots)
            logits = jnp.where(block.seen, logits, -jnp.inf)
            row_max = jnp.maximum(state.row_max, logits.max(-1))
            shift = softmax.shift_for(row_max)
            weights = jnp.exp(logits - shift[..., None])
            decay = jnp.exp(state.row_max - shift)
            row_sum = state.row_sum * decay + weights.sum(-1)
            keep = dropout.kept(problem, block.pairs)
            if keep is not None:
                weights = jnp.where(keep, weights, 0)
            mixed = sum_over_keys(weights, by_head(finite_or(block.value, 0), key_heads))
            return Result(state.out * decay[..., None] + mixed, row_max, row_sum)

        sinks = None if operands.sinks is None else operands.sinks[:, None]
        state = softmax.before_any_key(zeros((heads, rows.size, width)), sinks)
        state = over_keys(sequence, rows, key_tile, state)
        normaliser = softmax.reciprocal(state.row_sum) / problem.keep_probability
        state = state._replace(out=state.out * normaliser[..., None])
        return jax.tree.map(lambda old, new: rows.write(old, new.swapaxes(0, 1)), result, state)

    # No tile reaches the rows past a sequence's length, where the kernels leave the sink.
    unvisited = None if problem.lengths is None else softmax.sinks_of_rows(problem, operands, total)
    out = zeros((total, heads, width), buffer_type(dtype))
    empty = softmax.before_any_key(out, None if unvisited is None else unvisited.T)
    result = for_each_row_tile(problem, total, tiles, row_tile, empty)
    return result._replace(out=result.out.astype(dtype))


def reach(
    problem: Problem, sequence: jax.Array, rows: Tile
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The positions of `rows` as [1, rows, 1], and the run of keys that any of them sees."""
    i = rows.rows - problem.query_offsets[sequence]
    starts, stops = key_range(problem, sequence, i)
    sees = rows.owned() & (stops > starts)
    stop = jnp.where(sees, stops, 0).max()
    return i[None, :, None], jnp.where(sees, starts, stop).min(), stop


def not_finite(x: jax.Array) -> jax.Array:
    """x * 0 is NaN unless x is finite; on CPU this sum is cheaper than `isfinite` and `all`."""
    return jnp.isnan((x.astype(jnp.float32) * 0).sum(-1, keepdims=True))


def for_each_row_tile(
    problem: Problem,
    total: int,
    tiles: AttentionTiles,
    body: Callable[[jax.Array, Tile, Carry], Carry],
    carry: Carry,
) -> Carry:
    sizes = [rows for rows, _ in tiles.shapes]
    lengths = None if problem.lengths is None else problem.lengths.queries
    return for_each_tile(problem.query_offsets, total, sizes, tiles.overhead, body, carry, lengths)


def by_head(x: jax.Array, key_heads: int) -> jax.Array:
    """[rows, heads, width] as [key heads, the rows of all heads that share one, width]."""
    return x.swapaxes(0, 1).reshape(key_heads, -1, x.shape[-1])


def pairwise(rows: jax.Array, keys: jax.Array, heads: int) -> jax.Array:
    """[heads, rows, keys] of dot products."""
    return contract("hrd,hkd->hrk", rows, keys).reshape(heads, -1, keys.shape[1])


def sum_over_keys(weights: jax.Array, keys: jax.Array) -> jax.Array:
    """[heads, rows, width] from weights [heads, rows, keys]."""
    grouped = weights.astype(keys.dtype).reshape(keys.shape[0], -1, keys.shape[1])
    return contract("hrk,hkd->hrd", grouped, keys).reshape(*weights.shape[:2], -1)
