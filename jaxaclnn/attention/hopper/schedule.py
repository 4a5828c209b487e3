"""Deals the tiles to the thread blocks.

A block stays on its multiprocessor and works through a list, so that one tile's loads overlap
the end of the last. The lists are made here from the traced lengths, and no result depends on them.
"""

import jax
import jax.numpy as jnp

from jaxaclnn.attention.gpu.jobs import Job, Side
from jaxaclnn.attention.hopper.tiles import TILE
from jaxaclnn.core.numerics import round_up, sorted_places

_GOLDEN = 0.618
_JOINS = 2  # of batches; each takes two more launches


def plan(side: Side, step: int, *, heads: int, group: int, blocks: int) -> jax.Array:
    """int32 [blocks, jobs, fields]: each block's list, which ends with a job of no steps.

    Each `group` of heads streams the same arrays.
    """
    start, steps, masked, lead = side.runs(TILE, step)
    tiles = len(start)

    # Numbered so that neighbours stream the same keys, and find them in the L2 cache.
    count = tiles * heads
    blocks = min(blocks, count)
    numbers = jnp.arange(round_up(count, 2 * blocks), dtype=jnp.int32)
    numbers = _deal(jnp.where(numbers < count, steps[numbers // group % tiles], 0), blocks)
    tile, head = numbers // group % tiles, numbers // (group * tiles) * group + numbers % group
    jobs = jnp.stack(Job(head, tile * TILE, start[tile], steps[tile], masked[tile], lead[tile]), -1)
    return jnp.pad(jnp.where(numbers[..., None] < count, jobs, 0), ((0, 0), (0, 1), (0, 0)))


def _deal(costs: jax.Array, blocks: int) -> jax.Array:
    """[blocks, rounds] of job numbers, with those that cost 0 at the ends of the lists.

    Sorting all jobs would scatter those that share keys, so each batch of two rounds is sorted
    alone. The longest go first, and are paired with the shortest. Neighbouring batches' pairs are
    joined likewise, the heaviest with the lightest. What differences remain are spread by starting
    to deal at another block each time.
    """
    batches = len(costs) // (2 * blocks)
    block = jnp.arange(blocks, dtype=jnp.int32)

    # By gathers, which XLA fuses, where it would launch each slice and reversal.
    loads, jobs = _sorted(-costs.reshape(batches, -1))
    loads = loads[:, block] + loads[:, 2 * blocks - 1 - block]
    orders: list[jax.Array] = []
    while len(loads) > 1 and len(orders) < _JOINS:
        loads, order = _sorted(loads)
        orders.append(order)
        even = jnp.arange(0, len(loads), 2, dtype=jnp.int32)[:, None]
        odd = loads.at[even + 1, blocks - 1 - block[None]].get(mode="fill", fill_value=0)
        loads = loads[even, block[None]] + odd

    turn = jnp.arange(2 * batches, dtype=jnp.int32)[None]
    batch = turn // 2
    rank = (block[:, None] + (batch >> len(orders)) % blocks * round(_GOLDEN * blocks)) % blocks
    for level, order in reversed(list(enumerate(orders))):
        own = batch >> level
        rank = order[own, jnp.where(own % 2 == 0, rank, blocks - 1 - rank)]
    return batch * 2 * blocks + jobs[batch, jnp.where(turn % 2 == 0, rank, 2 * blocks - 1 - rank)]


def _sorted(keys: jax.Array) -> list[jax.Array]:
    """Each row of `keys` in order, and where its entries come from."""
    place = jnp.arange(keys.shape[1], dtype=jnp.int32)[None]
    goes_there = sorted_places(keys)[:, None] == place[..., None]
    return [jnp.where(goes_there, x[:, None], 0).sum(2, dtype=jnp.int32) for x in (keys, place)]
