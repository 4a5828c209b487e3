"""A kernel's work: it keeps a tile of one side's entries, and takes the other side in steps."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.attention.kernels.vectors import tile_bounds
from jaxaclnn.attention.problem import Ranges
from jaxaclnn.core.numerics import ceil_div

ALIGNMENT = 8  # a copy into wgmma's layout starts at a multiple of this many rows
LARGEST_TILE = 128
# Matrices are [T, heads, width]. Vectors are [heads or 1, T].
Arrays = Mapping[str, Any]
# Before a matrix's name, this names a flag for each largest tile that may not be finite.
SUSPECT = "suspect_"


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


class Side(NamedTuple):
    """The rows or the keys, as the entries that a kernel keeps."""

    total: int
    ranges: Ranges
    always_masked: jax.Array | None = None  # such an entry's tile takes all its steps as masked

    def runs(self, tile: int, step: int) -> tuple[jax.Array, ...]:
        """The last four fields of each tile's `Job`."""
        tiles = ceil_div(self.total, tile)
        bounds = tile_bounds(Ranges(*(x[: tiles * tile] for x in self.ranges)), tile)
        start = bounds.start // ALIGNMENT * ALIGNMENT
        steps = jnp.maximum((bounds.stop - start + step - 1) // step, 1)
        clear_start = (bounds.common_start - start + step - 1) // step
        clear_stop = (bounds.common_stop - start) // step
        clear = jnp.maximum(clear_stop - clear_start, 0)
        masked = steps - clear
        if self.always_masked is not None:
            flags = jnp.pad(self.always_masked, (0, tile))[: tiles * tile]
            masked = jnp.where(flags.reshape(tiles, tile).any(1), steps, masked)
        return start, steps, masked, jnp.where(clear > 0, clear_stop, 0)


def is_suspect(flags: Any, start: jax.Array, size: int) -> jax.Array:
    """In a kernel: whether so many entries from `start` on may hold what is not finite."""
    first, last = (lax.div(entry, LARGEST_TILE) for entry in (start, start + size - 1))
    return flags[first] | flags[last] != 0


def part_of_vector(vector: Any, head: jax.Array, entries: Any) -> Any:
    return vector.at[head if vector.shape[0] > 1 else 0, entries]
