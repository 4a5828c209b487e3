"""The ring in shared memory through which a Hopper kernel's loader feeds its other warpgroups.

A barrier only counts phases, so every warpgroup must pass it once for each use of its slot.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.core.transforms import STATIC

# Each thread of three warpgroups starts with this many. If they ask for more in all, the two that
# compute wait for ever for their share.
_REGISTERS = 168
_ENOUGH_TO_COPY = 24


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ring:
    """Slots that the loader fills in turn, and that the others read and release."""

    buffers: Any  # a pytree; each is [slots, ...]
    filled: Any
    prepared: Any  # or None, if the loader does no work on a slot once it is filled
    released: Any
    slots: int = field(metadata=STATIC)
    commits: bool = field(metadata=STATIC)

    @classmethod
    def scratch(
        cls,
        buffers: Any,
        slots: int,
        *,
        copies: int,
        readers: int,
        commits: bool,
        prepares: bool = False,
    ) -> "Ring":
        """What to ask the launcher for.

        Args:
            copies: how many fill a slot.
            readers: how many warpgroups release it.
            commits: whether a release must first commit the reader's plain loads, which unlike
                a wgmma's are not otherwise ordered before the next copy.
            prepares: whether the loader works on a slot after its copies have arrived.
        """

        def barriers(arrivals: int) -> Any:
            return plgpu.Barrier(num_arrivals=arrivals, num_barriers=slots)

        prepared = barriers(1) if prepares else None
        return cls(buffers, barriers(copies), prepared, barriers(readers), slots, commits)

    def after(self, slot: jax.Array) -> jax.Array:
        return jnp.where(slot == self.slots - 1, 0, slot + 1)

    def go_round(
        self, steps: Any, body: Callable[[jax.Array, jax.Array], None], slot: jax.Array
    ) -> jax.Array:
        """Calls `body(step, slot)` from `slot` on, and returns the next slot.

        Carrying the slot along saves a 64-bit division in every step.
        """

        def advance(step: jax.Array, slot: jax.Array) -> jax.Array:
            body(step, slot)
            return self.after(slot)

        return lax.fori_loop(0, steps, advance, slot)

    def prime(self) -> None:
        """A reader releases every slot, so that a first fill is like any other."""
        for slot in range(self.slots):
            plgpu.barrier_arrive(self.released.at[slot])

    def claim(self, slot: jax.Array | int) -> None:
        """The loader waits until all readers have released the slot."""
        plgpu.barrier_wait(self.released.at[slot])

    def copy(self, slot: jax.Array, source: Any, target: Any) -> None:
        """Starts one of the copies that fill the slot. Past an edge it gives zeros."""
        plgpu.copy_gmem_to_smem(source, target, self.filled.at[slot])

    def wait(self, slot: jax.Array) -> None:
        plgpu.barrier_wait(self.filled.at[slot])

    def publish(self, slot: jax.Array) -> None:
        """The loader hands over what it has written to the slot itself."""
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.prepared.at[slot])

    def wait_published(self, slot: jax.Array) -> None:
        plgpu.barrier_wait(self.prepared.at[slot])

    def release(self, slot: jax.Array) -> None:
        """Every wgmma that reads the slot must have been waited for."""
        if self.commits:
            plgpu.commit_smem()
        plgpu.barrier_arrive(self.released.at[slot])

    def drain(self) -> None:
        """The loader takes the last releases: a primed slot has one more than it has fills."""
        for slot in range(self.slots):
            self.claim(slot)


def give_registers(loader_keeps: int = _ENOUGH_TO_COPY) -> None:
    """The loader frees registers for two computing warpgroups."""
    plgpu.set_max_registers(loader_keeps, action="decrease")


def take_registers(loader_keeps: int = _ENOUGH_TO_COPY) -> None:
    """Each of two computing warpgroups takes half of what the loader frees."""
    plgpu.set_max_registers(_REGISTERS + (_REGISTERS - loader_keeps) // 2, action="increase")
