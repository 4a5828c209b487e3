"""How resident blocks take a product's tiles in turn.

Every warpgroup of a block walks the same tiles and steps, so the barriers' phases stay in step,
and the loader starts on the next tile while the others store the last.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxaclnn.moe.gpu.products import Product
from jaxaclnn.moe.gpu.schedule import Schedule
from jaxaclnn.moe.hopper.tiles import WARPGROUPS
from jaxaclnn.pallas import gpu
from jaxaclnn.pallas.ring import Ring, give_registers, take_registers

Visit = Callable[[Any, jax.Array], jax.Array]  # from a tile and the ring's slot to its next slot


class Walk(NamedTuple):
    """The tiles of one launch."""

    count: Any
    tile: Callable[[jax.Array], Any]  # by its number

    def run(self, ring: Ring, load: Visit, compute: Visit, finish: Callable[[], None]) -> None:
        """The body of a kernel: the last warpgroup loads the block's tiles for the others."""

        @pl.when(gpu.warpgroup() == WARPGROUPS)
        def _() -> None:
            give_registers()
            self._visit(load)
            ring.drain()

        @pl.when(gpu.warpgroup() < WARPGROUPS)
        def _() -> None:
            take_registers()
            ring.prime()
            self._visit(compute)
            finish()

    def _visit(self, visit: Visit) -> None:
        block, blocks = lax.axis_index("block"), lax.axis_size("block")

        def take(turn: jax.Array, slot: jax.Array) -> jax.Array:
            return visit(self.tile(turn * blocks + block), slot)

        lax.fori_loop(0, pl.cdiv(self.count - block, blocks), take, jnp.int32(0))


def blocks_for(call: Product, n: int) -> int:
    """How many to launch for `n` columns."""
    return min(call.geometry.tiles.blocks, call.most_tiles(n))


def spare_rows(schedule: Schedule, m: int) -> Any:
    """A decorator that runs its function on a computing warpgroup's share of the unrouted rows."""
    first = schedule.offsets[schedule.offsets.shape[0] - 1]
    own = first + lax.axis_index("block") * WARPGROUPS + gpu.warpgroup()
    return pl.loop(own, m, step=lax.axis_size("block") * WARPGROUPS)
