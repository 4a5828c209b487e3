"""Streams one side of the attention matrix past a tile of the other, two copies deep.

The number of steps follows the traced ranges, so what nobody sees is never copied. A run starts
at any multiple of 128, not of the tile's size, which saves a step for most sequences.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxaclnn.attention.kernels.vectors import tile_bounds
from jaxaclnn.attention.problem import Ranges
from jaxaclnn.core.numerics import round_up
from jaxaclnn.dispatch.chips import LANES


class Runs(NamedTuple):
    """For each resident tile, the steps that it takes. Prefetched to scalar memory."""

    first: Any  # where step 0 starts
    steps: Any  # with one more entry, 0, after the last tile
    common_start: Any  # a step within these bounds needs no mask
    common_stop: Any

    def start(self, tile: Any, step: Any, size: int) -> jax.Array:
        return pl.multiple_of(self.first[tile] + step * size, LANES)

    def covers(self, tile: Any, start: Any, size: int) -> jax.Array:
        return (start >= self.common_start[tile]) & (start + size <= self.common_stop[tile])


def runs(ranges: Ranges, resident: int, streamed: int) -> Runs:
    bounds = tile_bounds(ranges, resident)
    first = bounds.start // LANES * LANES
    steps = (bounds.stop - first + streamed - 1) // streamed
    return Runs(first, jnp.pad(steps, (0, 1)), bounds.common_start, bounds.common_stop)


def streamed_length(total: int, size: int) -> int:
    """Padded so that a step from the last multiple of 128 stays inside."""
    return round_up(total, LANES) + size - LANES


def in_hbm(tree: Any) -> Any:
    """The block specs of arrays that the kernel copies by itself."""
    return jax.tree.map(lambda _: pl.BlockSpec(memory_space=pl.ANY), tree)


def scratch() -> list[Any]:
    """The last two arguments of `for_each_step`."""
    return [pltpu.SemaphoreType.DMA((2,)), pltpu.SMEM((1,), jnp.int32)]


def for_each_step(
    steps: Callable[[Any], Any],
    sources: Callable[[Any, Any], Any],
    buffers: Any,
    body: Callable[[Any, Any], None],
    arrived: Any,
    parity_ref: Any,
) -> None:
    """Calls `body(step, loaded)` with the tree `sources(tile, step)` in a half of `buffers`.

    The tile is the grid's axis 1. Its last step starts the first copies of the next tile.
    """
    tile = pl.program_id(1)
    count = steps(tile)

    def copies(tile: Any, step: Any, slot: Any) -> list[Any]:
        return [
            pltpu.make_async_copy(source, buffer.at[slot], arrived.at[slot])
            for source, buffer in zip(sources(tile, step), buffers, strict=True)
            if buffer is not None
        ]

    def start(tile: Any, step: Any, slot: Any) -> None:
        for copy in copies(tile, step, slot):
            copy.start()

    @pl.when(tile == 0)
    def _() -> None:
        parity_ref[0] = 0

    parity = parity_ref[0]
    nobody_started = (tile == 0) | (steps(jnp.maximum(tile - 1, 0)) == 0)
    pl.when(nobody_started & (count > 0))(lambda: start(tile, 0, parity))

    def one_step(step: Any, _: None) -> None:
        slot, is_last = (parity + step) & 1, step + 1 == count
        upcoming = jnp.where(is_last, tile + 1, tile), jnp.where(is_last, 0, step + 1)
        pl.when(steps(upcoming[0]) > 0)(lambda: start(*upcoming, 1 - slot))
        for copy in copies(tile, step, slot):
            copy.wait()
        body(step, jax.tree.map(lambda buffer: buffer.at[slot], buffers))

    lax.fori_loop(0, count, one_step, None)
    parity_ref[0] = (parity + count) & 1
