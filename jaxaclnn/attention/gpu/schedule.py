"""Deals the tiles to the thread blocks, and says which steps of each need the mask.

A block stays on its multiprocessor and works through a list, so that one tile's loads overlap
the end of the last. The lists are made here from the traced lengths, and no result depends on them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxaclnn.attention import ranged
from jaxaclnn.attention.gpu.tiles import TILE
from jaxaclnn.numerics import ceil_div, round_up

ALIGNMENT = 8  # a copy into wgmma's layout starts at a multiple of this many rows
_GOLDEN = 0.618


class Job(NamedTuple):
    """One tile of one head. Its steps cover a run of the other side's entries."""

    head: Any
    first: Any  # the tile's first entry
    start: Any  # of the run
    steps: Any  # at least 1, so that no barrier has an empty case
    masked: Any  # so many steps, taken first, hold a pair that is not seen
    lead: Any  # the place in the run of the step taken first; the order wraps round

    def start_of(self, step: Any, size: int) -> jax.Array:
        place = step + self.lead
        return self.start + size * jnp.where(place < self.steps, place, place - self.steps)


def plan(
    ranges: ranged.Ranges, total: int, step: int, *, heads: int, group: int, blocks: int
) -> jax.Array:
    """int32 [blocks, jobs, fields]: each block's list, which ends with a job of no steps.

    There are `total` entries with these `ranges`. Each `group` of heads streams the same arrays.
    """
    tiles = ceil_div(total, TILE)
    bounds = ranged.tile_bounds(ranged.Ranges(*(x[: tiles * TILE] for x in ranges)), TILE)
    start, steps, masked, lead = _runs(bounds, step)

    # Numbered so that neighbours stream the same keys, and find them in the L2 cache.
    count = tiles * heads
    blocks = min(blocks, count)
    numbers = jnp.arange(round_up(count, 2 * blocks), dtype=jnp.int32)
    numbers = _deal(jnp.where(numbers < count, steps[numbers // group % tiles], 0), blocks)
    tile, head = numbers // group % tiles, numbers // (group * tiles) * group + numbers % group
    jobs = jnp.stack(Job(head, tile * TILE, start[tile], steps[tile], masked[tile], lead[tile]), -1)
    return jnp.pad(jnp.where(numbers[..., None] < count, jobs, 0), ((0, 0), (0, 1), (0, 0)))


def _runs(bounds: ranged.Bounds, size: int) -> tuple[jax.Array, ...]:
    start = bounds.start // ALIGNMENT * ALIGNMENT
    steps = jnp.maximum((bounds.stop - start + size - 1) // size, 1)
    clear_start = (bounds.common_start - start + size - 1) // size
    clear_stop = (bounds.common_stop - start) // size
    clear = jnp.maximum(clear_stop - clear_start, 0)
    return start, steps, steps - clear, jnp.where(clear > 0, clear_stop, 0)


def _deal(costs: jax.Array, blocks: int) -> jax.Array:
    """[blocks, rounds] of job numbers, with those that cost 0 at the ends of the lists.

    Sorting all jobs would scatter those that share keys, so each batch of two rounds is sorted
    alone. The longest go first, and are paired with the shortest. The pairs still differ, so each
    batch starts dealing at another block.
    """
    batches = len(costs) // (2 * blocks)
    batch = jnp.arange(batches, dtype=jnp.int32)[None, :]
    numbers = jnp.arange(len(costs), dtype=jnp.int32).reshape(batches, -1)
    _, ranked = jax.lax.sort((-costs.reshape(batches, -1), numbers), num_keys=1)
    block = jnp.arange(blocks, dtype=jnp.int32)[:, None]
    rank = (block + batch % blocks * round(_GOLDEN * blocks)) % blocks
    pairs = jnp.stack([ranked[batch, rank], ranked[batch, 2 * blocks - 1 - rank]], -1)
    return pairs.reshape(blocks, -1)
