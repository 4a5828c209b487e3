"""Attention in plain XLA: an online softmax over the tiles that some row can see.

Tiles are sliced straight from the packed arrays and may overlap a neighbour's rows. Since
0 x NaN is NaN, whatever meets a zero weight in a dot product is made finite on the way in. A
non-finite row reaches the logits of the pairs that see it instead, and so their row sums, which
carry it into the backward pass.
"""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxaclnn.attention import dropout, scores, tables
from jaxaclnn.attention.problem import Operands, Pairs, Problem, Result, extent
from jaxaclnn.attention.ranges import key_range
from jaxaclnn.attention.tiles import AttentionTiles
from jaxaclnn.numerics import contract, finite_or
from jaxaclnn.tiling import Tile, buffer_type, for_each_span, for_each_tile
from jaxaclnn.transforms import full

Carry = TypeVar("Carry")


def forward(problem: Problem, operands: Operands, tiles: AttentionTiles) -> Result:
    query, key, value = operands[:3]
    (total, heads, _), (_, key_heads, width) = query.shape, value.shape

    def constant(shape: tuple[int, ...], fill: float, dtype: Any = jnp.float32) -> jax.Array:
        return full(shape, fill, dtype, like=query)

    # x * 0 is NaN unless x is finite; on CPU this sum is cheaper than `isfinite` and `all`.
    bad_values = jnp.isnan((value.astype(jnp.float32) * 0).sum(-1, keepdims=True))

    def row_tile(sequence: jax.Array, rows: Tile, result: Result) -> Result:
        q = finite_or(_by_head(rows.read(query), key_heads), jnp.nan)

        def key_tile(keys: Tile, pairs: Pairs, seen: jax.Array, state: Result) -> Result:
            k = jnp.where(keys.read(bad_values), jnp.nan, finite_or(keys.read(key), jnp.nan))
            v = finite_or(keys.read(value), 0)
            dots = _pairwise(q, _by_head(k, key_heads), heads)
            logits = jnp.where(seen, scores.logits(problem, operands, pairs, dots), -jnp.inf)
            row_max = jnp.maximum(state.row_max, logits.max(-1))
            shift = scores.shift_for(row_max)
            weights = jnp.exp(logits - shift[..., None])
            decay = jnp.exp(state.row_max - shift)
            row_sum = state.row_sum * decay + weights.sum(-1)
            keep = dropout.kept(problem, pairs)
            if keep is not None:
                weights = jnp.where(keep, weights, 0)
            mixed = _sum_over_keys(weights, _by_head(v, key_heads))
            return Result(state.out * decay[..., None] + mixed, row_max, row_sum)

        shape = (heads, rows.size)
        state = Result(constant((*shape, width), 0), constant(shape, -jnp.inf), constant(shape, 0))
        if operands.sinks is not None:
            sinks = jnp.broadcast_to(operands.sinks[:, None], shape)
            state = Result(state.out, sinks, jnp.exp(sinks - scores.shift_for(sinks)))
        state = _for_each_key_tile(problem, operands, tiles, sequence, rows, key_tile, state)
        normaliser = scores.reciprocal(state.row_sum) / problem.keep_probability
        state = state._replace(out=state.out * normaliser[..., None])
        return jax.tree.map(lambda old, new: rows.write(old, new.swapaxes(0, 1)), result, state)

    empty = Result(
        constant((total, heads, width), 0, buffer_type(query.dtype)),
        constant((total, heads), -jnp.inf),
        constant((total, heads), 0),
    )
    result = _for_each_row_tile(problem, total, tiles, row_tile, empty)
    return result._replace(out=result.out.astype(query.dtype))


def backward(
    problem: Problem,
    operands: Operands,
    result: Result,
    d_out: jax.Array,
    d_lse: jax.Array,
    wanted: Collection[str],
    tiles: AttentionTiles,
) -> Operands:
    """Recomputes each tile's weights from the row statistics. Sinks are left to the caller."""
    query, key, value = operands[:3]
    (total, heads, depth), key_heads = query.shape, key.shape[1]
    deltas = scores.softmax_delta(result.out, d_out, d_lse)

    def row_tile(sequence: jax.Array, rows: Tile, grads: Operands) -> Operands:
        q, dy = (finite_or(_by_head(rows.read(x), key_heads), 0) for x in (query, d_out))
        delta = rows.read(deltas).T[..., None]
        shift = scores.shift_for(rows.read(result.row_max)).T[..., None]
        normaliser = scores.reciprocal(rows.read(result.row_sum)).T[..., None]
        normaliser = jnp.where(jnp.isfinite(delta), normaliser, jnp.nan)

        def key_tile(keys: Tile, pairs: Pairs, seen: jax.Array, grads: Operands) -> Operands:
            k, v = (_by_head(finite_or(keys.read(x), 0), key_heads) for x in (key, value))
            dots = _pairwise(q, k, heads)
            logits = scores.logits(problem, operands, pairs, dots)
            weights = jnp.where(seen, jnp.exp(logits - shift) * normaliser, 0)
            used, d_weights = weights, _pairwise(dy, v, heads)
            keep = dropout.kept(problem, pairs)
            if keep is not None:
                used = jnp.where(keep, weights / problem.keep_probability, 0)
                d_weights = jnp.where(keep, d_weights / problem.keep_probability, 0)
            d_logits = jnp.where(seen, weights * (d_weights - delta), 0)
            d_dots = d_logits * scores.logit_slope(problem, jnp.where(seen, dots, 0))
            return _add_logit_gradients(problem, grads, pairs, d_logits)._replace(
                query=grads.query + _sum_over_keys(d_dots, k),
                key=keys.add(grads.key, _sum_over_rows(d_dots, q)),
                value=keys.add(grads.value, _sum_over_rows(used, dy)),
            )

        local = grads._replace(query=full((heads, rows.size, depth), 0, jnp.float32, like=query))
        local = _for_each_key_tile(problem, operands, tiles, sequence, rows, key_tile, local)
        return local._replace(query=rows.write(grads.query, local.query.swapaxes(0, 1)))

    summed = {
        name: full(getattr(operands, name).shape, 0, jnp.float32, like=query)
        for name in ("key", "value", "bias", "slopes")
        if name in ("key", "value", *wanted)
    }
    zeros = Operands(full(query.shape, 0, buffer_type(query.dtype), like=query), **summed)
    grads = _for_each_row_tile(problem, total, tiles, row_tile, zeros)
    d_query, d_key, d_value = (x.astype(query.dtype) for x in grads[:3])
    return grads._replace(query=d_query, key=d_key, value=d_value)


def _add_logit_gradients(
    problem: Problem, grads: Operands, pairs: Pairs, d_logits: jax.Array
) -> Operands:
    bias, slopes = grads.bias, grads.slopes
    if bias is not None:
        d_bias = d_logits * problem.bias_scale
        bias = tables.accumulate(problem, problem.bias_layout, bias, pairs, d_bias)
    if slopes is not None:
        d_slopes = -(d_logits * scores.alibi_distance(problem, pairs)).sum((1, 2))
        slopes = slopes.at[scores.slope_row(slopes, pairs.sequence)].add(d_slopes)
    return grads._replace(bias=bias, slopes=slopes)


def _for_each_row_tile(
    problem: Problem,
    total: int,
    tiles: AttentionTiles,
    body: Callable[[jax.Array, Tile, Carry], Carry],
    carry: Carry,
) -> Carry:
    sizes = [rows for rows, _ in tiles.shapes]
    return for_each_tile(problem.query_offsets, total, sizes, tiles.overhead, body, carry)


def _for_each_key_tile(
    problem: Problem,
    operands: Operands,
    tiles: AttentionTiles,
    sequence: jax.Array,
    rows: Tile,
    body: Callable[[Tile, Pairs, jax.Array, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Folds `body(keys, pairs, which pairs count, carry)` over the keys that `rows` can see."""
    sizes = extent(problem, sequence)
    head = jnp.arange(operands.query.shape[1], dtype=jnp.int32)[:, None, None]
    i = (rows.rows - sizes.first_query)[None, :, None]
    # Ranges never move backwards, so the tile's first and last rows bound them all.
    last_row = jnp.minimum(rows.start + rows.size, rows.stop) - 1
    start, _ = key_range(problem, sequence, rows.start - sizes.first_query)
    _, stop = key_range(problem, sequence, last_row - sizes.first_query)

    def step(keys: Tile, carry: Carry) -> Carry:
        pairs = Pairs(sequence, head, i, (keys.rows - sizes.first_key)[None, None, :])
        own = rows.owned(2) & keys.owned()[None, :]
        return body(keys, pairs, own[None] & scores.visible(problem, pairs), carry)

    size, total = tiles.keys_for(rows.size), operands.key.shape[0]
    return for_each_span(sizes.first_key + start, sizes.first_key + stop, size, total, step, carry)


def _by_head(x: jax.Array, key_heads: int) -> jax.Array:
    """[rows, heads, width] as [key heads, the rows of all heads that share one, width]."""
    return x.swapaxes(0, 1).reshape(key_heads, -1, x.shape[-1])


def _pairwise(rows: jax.Array, keys: jax.Array, heads: int) -> jax.Array:
    """[heads, rows, keys] of dot products."""
    return contract("hrd,hkd->hrk", rows, keys).reshape(heads, -1, keys.shape[1])


def _sum_over_keys(weights: jax.Array, keys: jax.Array) -> jax.Array:
    """[heads, rows, width] from weights [heads, rows, keys]."""
    grouped = weights.astype(keys.dtype).reshape(keys.shape[0], -1, keys.shape[1])
    return contract("hrk,hkd->hrd", grouped, keys).reshape(*weights.shape[:2], -1)


def _sum_over_rows(weights: jax.Array, rows: jax.Array) -> jax.Array:
    """[keys, key heads, width] from weights [heads, rows, keys]."""
    grouped = weights.astype(rows.dtype).reshape(*rows.shape[:2], -1)
    return contract("hrk,hrd->hkd", grouped, rows).swapaxes(0, 1)
