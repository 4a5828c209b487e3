"""Attention in plain XLA: an online softmax over the tiles that some row can see.

Tiles are sliced straight from the packed arrays and may overlap a neighbour's rows.
"""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn.attention.formula import dropout, scores, softmax, tables
from jaxaclnn.attention.problem import Operands, Pairs, Problem, Result, extent, result_type
from jaxaclnn.attention.xla import blocks
from jaxaclnn.attention.xla.blocks import (
    Carry,
    by_head,
    for_each_row_tile,
    not_finite,
    pairwise,
    sum_over_keys,
)
from jaxaclnn.attention.xla.tiles import AttentionTiles
from jaxaclnn.core.numerics import contract, finite_or, operand_type
from jaxaclnn.core.ragged import Tile, buffer_type, for_each_span
from jaxaclnn.core.transforms import full


def forward(problem: Problem, operands: Operands, tiles: AttentionTiles) -> Result:
    key, value = operands[1:3]
    # Found once for all tiles, unless most of the values may be padding that no tile reads.
    bad_values = not_finite(value) if problem.lengths is None else None

    def over_keys(sequence: jax.Array, rows: Tile, body: Any, state: Result) -> Result:
        def key_tile(keys: Tile, pairs: Pairs, seen: jax.Array, state: Result) -> Result:
            bad = not_finite(keys.read(value)) if bad_values is None else keys.read(bad_values)
            return body(blocks.Block(keys.read(key), keys.read(value), bad, pairs, seen), state)

        return _for_each_key_tile(problem, operands, tiles, sequence, rows, key_tile, state)

    return blocks.online_softmax(problem, operands, tiles, over_keys)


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
    scoring = scores.Scoring.of(problem, operands, factored=False)
    deltas = softmax.delta(result.out, d_out, d_lse)

    def row_tile(sequence: jax.Array, rows: Tile, grads: Operands) -> Operands:
        q, dy = (finite_or(by_head(rows.read(x), key_heads), 0) for x in (query, d_out))
        delta = rows.read(deltas).T[..., None]
        shift = softmax.shift_for(rows.read(result.row_max)).T[..., None]
        normaliser = softmax.reciprocal(rows.read(result.row_sum)).T[..., None]
        normaliser = jnp.where(jnp.isfinite(delta), normaliser, jnp.nan)

        def key_tile(keys: Tile, pairs: Pairs, seen: jax.Array, grads: Operands) -> Operands:
            k, v = (by_head(finite_or(keys.read(x), 0), key_heads) for x in (key, value))
            dots = pairwise(q, k, heads)
            logits = scores.logits(problem, operands, pairs, dots)
            weights = jnp.where(seen, jnp.exp(logits - shift) * normaliser, 0)
            used, d_weights = weights, pairwise(dy, v, heads)
            keep = dropout.kept(problem, pairs)
            if keep is not None:
                used = jnp.where(keep, weights / problem.keep_probability, 0)
                d_weights = jnp.where(keep, d_weights / problem.keep_probability, 0)
            d_logits = jnp.where(seen, weights * (d_weights - delta), 0)
            d_dots = d_logits * (problem.scale * scoring.cap_slope(jnp.where(seen, dots, 0)))
            q_rows, k_rows = (x.astype(operand_type(x.dtype)) for x in (q, k))
            return _add_logit_gradients(problem, operands, grads, pairs, d_logits)._replace(
                query=grads.query + sum_over_keys(d_dots, k_rows),
                key=keys.add(grads.key, _sum_over_rows(d_dots, q_rows)),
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
    dtype = result_type(problem, operands)
    zeros = Operands(full(query.shape, 0, buffer_type(dtype), like=query), **summed)
    grads = for_each_row_tile(problem, total, tiles, row_tile, zeros)
    d_query, d_key, d_value = (x.astype(dtype) for x in grads[:3])
    return grads._replace(query=d_query, key=d_key, value=d_value)


def _add_logit_gradients(
    problem: Problem, operands: Operands, grads: Operands, pairs: Pairs, d_logits: jax.Array
) -> Operands:
    bias, slopes = grads.bias, grads.slopes
    if bias is not None:
        d_bias = d_logits * problem.bias_scale
        bias = tables.accumulate(problem, problem.bias_layout, bias, pairs, d_bias)
    if slopes is not None:
        rows = scores.rows_of(problem, operands, pairs)
        distance = scores.Scoring.of(problem, operands).distance(rows, pairs.j)
        d_slopes = -(d_logits * distance).sum((1, 2))
        slopes = slopes.at[scores.slope_row(slopes, pairs.sequence)].add(d_slopes)
    return grads._replace(bias=bias, slopes=slopes)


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
    i, start, stop = blocks.reach(problem, sequence, rows)

    def step(keys: Tile, carry: Carry) -> Carry:
        pairs = Pairs(sequence, head, i, (keys.rows - sizes.first_key)[None, None, :])
        own = rows.owned(2) & keys.owned()[None, :]
        return body(keys, pairs, own[None] & scores.visible(problem, pairs), carry)

    size, total = tiles.keys_for(rows.size), operands.key.shape[0]
    return for_each_span(sizes.first_key + start, sizes.first_key + stop, size, total, step, carry)


def _sum_over_rows(weights: jax.Array, rows: jax.Array) -> jax.Array:
    """[keys, key heads, width] from weights [heads, rows, keys]."""
    grouped = weights.astype(rows.dtype).reshape(*rows.shape[:2], -1)
    return contract("hrk,hrd->hkd", grouped, rows).swapaxes(0, 1)
