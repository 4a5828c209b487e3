"""Paged attention in plain XLA: attention's online softmax, over keys gathered a tile at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.attention.formula import scores
from jaxaclnn.attention.paged.problem import Paging, Write, slots_of
from jaxaclnn.attention.problem import Operands, Pairs, Problem, Result
from jaxaclnn.attention.xla import blocks
from jaxaclnn.attention.xla.tiles import AttentionTiles
from jaxaclnn.core.numerics import take_rows
from jaxaclnn.core.ragged import Tile
from jaxaclnn.dispatch.chips import Chip


def default_tiles(chip: Chip, *call: object) -> AttentionTiles:
    """The smallest is for decoding. Those for an accelerator are not measured."""
    if chip.is_cpu:
        return AttentionTiles(((128, 256), (16, 256), (1, 256)))
    return AttentionTiles(((512, 1024), (1, 2048)), overhead=256)


def forward(problem: Problem, operands: Operands, paging: Paging, tiles: AttentionTiles) -> Result:
    query, key, value = operands[:3]
    head = jnp.arange(query.shape[1], dtype=jnp.int32)[:, None, None]

    def read(pool: jax.Array, scale: jax.Array | None, slots: jax.Array) -> jax.Array:
        rows = take_rows(pool, slots)
        if scale is not None:
            return rows.astype(jnp.float32) * scale[None, :, None]
        is_exact = pool.dtype == query.dtype or pool.itemsize == 1
        return rows.astype(query.dtype if is_exact else jnp.float32)

    def over_keys(sequence: jax.Array, rows: Tile, body: Any, state: Result) -> Result:
        i, start, stop = blocks.reach(problem, sequence, rows)
        size = min(tiles.keys_for(rows.size), paging.table.shape[1] * paging.page_size)

        def step(number: jax.Array, state: Result) -> Result:
            j = start + number * size + jnp.arange(size, dtype=jnp.int32)
            slots = slots_of(paging, len(key), sequence, j)
            k, v = read(key, paging.key_scale, slots), read(value, paging.value_scale, slots)
            pairs = Pairs(sequence, head, i, j[None, None, :])
            seen = rows.owned(2)[None] & scores.visible(problem, pairs)
            return body(blocks.Block(k, v, blocks.not_finite(v), pairs, seen), state)

        return lax.fori_loop(jnp.int32(0), (stop - start + size - 1) // size, step, state)

    return blocks.online_softmax(problem, operands, tiles, over_keys)


def write(write: Write, tiles: None) -> jax.Array:
    place: tuple[jax.Array, ...] = jnp.divmod(write.slots, write.pages.shape[-3])
    if write.pages.ndim == 5:
        place = *jnp.divmod(place[0], write.pages.shape[1]), place[1]
    return write.pages.at[place].set(write.rows, mode="drop", wrap_negative_indices=False)
