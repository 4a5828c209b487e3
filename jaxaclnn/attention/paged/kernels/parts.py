"""Cuts the query into the kernels' tiles, and merges their partial results.

A kernel leaves a softmax that is not yet divided by its sum for each visit to a tile: first one for
each tile, from the worker that began it, and then one for each worker, for the tile that it took
over. Parts that nobody wrote may hold anything.
"""

import jax
import jax.numpy as jnp

from jaxaclnn.attention.formula import softmax
from jaxaclnn.attention.formula.scores import Scoring
from jaxaclnn.attention.paged.kernels.schedule import Schedule, row_count
from jaxaclnn.attention.paged.problem import Paging
from jaxaclnn.attention.problem import Operands, Problem, Result
from jaxaclnn.core.numerics import contract


def query_rows(operands: Operands, tile_rows: int) -> jax.Array:
    """[Nkv, all tiles' rows, D]."""
    (tokens, _, depth), key_heads = operands.query.shape, operands.key.shape[1]
    by_key_head = operands.query.reshape(tokens, key_heads, -1, depth).swapaxes(0, 1)
    rows = by_key_head.reshape(key_heads, -1, depth)
    return jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % tile_rows), (0, 0)))


def shapes(operands: Operands, schedule: Schedule, tile_rows: int) -> Result:
    """A kernel's results. In place of `row_max` they have the top score."""
    _, key_heads, width = operands.value.shape
    rows = schedule.tiles + schedule.workers, key_heads, tile_rows
    return Result._make(jax.ShapeDtypeStruct(x, jnp.float32) for x in ((*rows, width), rows, rows))


def cleaned(keys: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """In a kernel: finite values, and NaN in the key of any that was not.

    A hidden value still meets a weight of 0, whereas a hidden key's score is selected away.
    """
    zeros = values * 0
    return keys + zeros, jnp.where(zeros == 0, values, 0)


def nan_if_infinite(dots: jax.Array) -> jax.Array:
    """An infinite key or query could give a score of -inf, which would pass for a hidden one."""
    return dots + dots * 0


def merged(
    problem: Problem, operands: Operands, paging: Paging, schedule: Schedule, parts: Result
) -> Result:
    (tokens, heads, _), key_heads = operands.query.shape, operands.key.shape[1]
    rows = row_count(operands)
    parts = jax.tree.map(lambda x: x[:, :, :rows], parts)  # decoding may not fill one tile
    parts = parts._replace(row_max=parts.row_max * Scoring.of(problem, operands).factor)
    whole = jax.tree.map(lambda x: x[: schedule.tiles], parts)
    if schedule.workers > 1:
        whole = _with_taken_over(
            schedule, whole, jax.tree.map(lambda x: x[schedule.tiles :], parts)
        )
    if paging.value_scale is not None:
        whole = whole._replace(out=whole.out * paging.value_scale[None, :, None, None])

    def by_token(x: jax.Array, on_padding: float) -> jax.Array:
        rest = x.shape[3:]
        x = x.swapaxes(0, 1).reshape(key_heads, -1, *rest)[:, :rows]
        x = x.reshape(key_heads, tokens, -1, *rest).swapaxes(0, 1).reshape(tokens, heads, *rest)
        live = jnp.arange(tokens, dtype=jnp.int32) < problem.query_offsets[-1]
        return jnp.where(jnp.expand_dims(live, range(1, x.ndim)), x, on_padding)

    out, row_max, row_sum = map(by_token, whole, (0, -jnp.inf, 0))
    share = softmax.reciprocal(row_sum)
    if (sinks := softmax.sinks_of_rows(problem, operands, tokens)) is not None:
        row_max, row_sum, decay = softmax.with_sink(row_max, row_sum, sinks.T)
        share = decay * softmax.reciprocal(row_sum)
    return Result((out * share[..., None]).astype(operands.query.dtype), row_max, row_sum)


def _with_taken_over(schedule: Schedule, begun: Result, taken: Result) -> Result:
    """Adds each worker's part to its tile's, by a matmul: a scatter would add in any order."""
    tile, first = schedule.worker_tile, schedule.worker_step[:-1]
    took_over = (schedule.worker_visits > 0) & (first > schedule.tile_step[tile])
    tiles = jnp.arange(schedule.tiles, dtype=jnp.int32)
    belongs = (tiles[:, None] == tile[None]) & took_over[None]  # [tiles, workers]

    def by_tile(x: jax.Array, otherwise: float) -> jax.Array:
        return jnp.where(belongs[:, :, None, None], x[None], otherwise)

    row_max = jnp.maximum(begun.row_max, by_tile(taken.row_max, -jnp.inf).max(1))
    shift = softmax.shift_for(row_max)
    decay, weight = jnp.exp(begun.row_max - shift), jnp.exp(taken.row_max - shift[tile])
    sums = taken.row_sum * weight
    row_sum = begun.row_sum * decay + by_tile(sums, 0).sum(1)
    # A row's NaN is in its sum too, and must not reach the other tiles through the zeros.
    counts = took_over[:, None, None] & jnp.isfinite(sums)
    outs = jnp.where(counts[..., None], taken.out * weight[..., None], 0)
    added = contract("tw,whrd->thrd", belongs.astype(jnp.float32), outs)
    return Result(begun.out * decay[..., None] + added, row_max, row_sum)
