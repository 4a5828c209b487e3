"""`cp.async`, by which a block of one warpgroup fills its shared memory on any GPU since sm_80.

Pallas has it only before Hopper, and only for whole tiles. Here each row comes from anywhere, and
what is not wanted is zero and is never read. The interpreter lacks the instruction, so it gets a
plain copy that lands at its wait, with NaN in the target until then.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.core.transforms import STATIC
from jaxaclnn.pallas import gpu, inline
from jaxaclnn.pallas.inline import CHUNK_BYTES, Window

UNSWIZZLED = 0  # as a buffer's widest swizzle
_LANDED = 2**30  # as a group's number


class Gather(NamedTuple):
    """Rows from anywhere in a window."""

    window: Window
    rows: Callable[[jax.Array], jax.Array]  # from the target's to the window's, or -1 for zeros


# Takes a buffer's name, its slot, and the source: a `Window` or a `Gather`, in whole and aligned
# 16 bytes, or a vector of words.
Copy = Callable[[str, Any, Any], None]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Copies:
    """Buffers in shared memory, each [slots, rows, columns] or [slots, words]."""

    buffers: Mapping[str, Any]
    # For the interpreter: the data on its way, and how many groups started after each slot's.
    in_flight: Mapping[str, Any] | None
    later_groups: Mapping[str, Any] | None
    widest: tuple[tuple[str, int], ...] = field(metadata=STATIC)  # swizzles, unless 128 bytes

    @classmethod
    def scratch(
        cls,
        shapes: Mapping[str, jax.ShapeDtypeStruct],
        interpret: bool,
        widest: Mapping[str, int] | None = None,
    ) -> "Copies":
        """What to ask the launcher for. A matrix's rows must fill whole 2 KiB of a swizzle."""

        def plain(x: jax.ShapeDtypeStruct) -> Any:
            return plgpu.SMEM(x.shape, x.dtype)

        widest = widest or {}
        buffers = {
            name: gpu.swizzled(x.shape, x.dtype, widest=widest.get(name, 128))
            if x.ndim == 3 and widest.get(name) != UNSWIZZLED
            else plain(x)
            for name, x in shapes.items()
        }
        if not interpret:
            return cls(buffers, None, None, tuple(widest.items()))
        ages = {name: plgpu.SMEM(x.shape[:1], jnp.int32) for name, x in shapes.items()}
        return cls(
            buffers, {name: plain(x) for name, x in shapes.items()}, ages, tuple(widest.items())
        )

    def swizzle_of(self, name: str) -> int:
        buffer = self.buffers[name]
        return gpu.swizzle_of(buffer.shape[2], buffer.dtype, dict(self.widest).get(name, 128))

    def begin(self, *groups: Callable[[Copy], None]) -> None:
        """Starts a block's first groups of copies."""
        for ages in (self.later_groups or {}).values():
            ages[...] = jnp.full(ages.shape, _LANDED, jnp.int32)
        for group in groups:
            self._start(group)

    def advance(self, group: Callable[[Copy], None], *, pending: int = 0) -> None:
        """Waits for all but the last `pending` groups and for all threads, then starts `group`.

        Later copies start nowhere else, so none can overwrite what a slower warp still reads.
        """
        self.wait(pending)
        self._start(group)

    def wait(self, pending: int = 0) -> None:
        if self.in_flight is None or self.later_groups is None:
            inline.wait_for_copies(pending)
            return
        for name, ages in self.later_groups.items():
            age, buffer = ages[...], self.buffers[name]
            lands = (age >= pending) & (age < _LANDED)
            spread = jnp.expand_dims(lands, range(1, len(buffer.shape)))
            buffer[...] = jnp.where(spread, self.in_flight[name][...], buffer[...])
            ages[...] = jnp.where(lands, _LANDED, age)

    def _start(self, group: Callable[[Copy], None]) -> None:
        for ages in (self.later_groups or {}).values():
            ages[...] = jnp.minimum(ages[...] + 1, _LANDED)
        group(self._copy)
        if self.in_flight is None:
            inline.commit_copies()

    def _copy(self, name: str, slot: Any, source: Any) -> None:
        target = self.buffers[name].at[slot]
        if self.in_flight is not None and self.later_groups is not None:
            self.in_flight[name][slot] = _read(source, target)
            self.later_groups[name][slot] = jnp.int32(0)
            poison = jnp.nan if jnp.issubdtype(target.dtype, jnp.floating) else -1  # all bits set
            target[...] = jnp.full(target.shape, poison, target.dtype)
        elif (name, UNSWIZZLED) in self.widest:
            inline.copy_unswizzled(source, target)
        elif isinstance(source, Window | Gather):
            swizzle, size = self.swizzle_of(name), target.dtype.itemsize
            layout = gpu.layout_in_runs(swizzle // size, CHUNK_BYTES // size)
            if isinstance(source, Window):
                inline.copy_chunks(source, target, swizzle, layout, None)
            else:
                row = plgpu.broadcasted_iota(jnp.int32, target.shape, 0, layout=layout)
                inline.copy_chunks(source.window, target, swizzle, layout, source.rows(row))
        else:
            inline.copy_words(source, target)


def _read(source: Any, target: Any) -> jax.Array:
    """A wanted entry from outside the matrix has all its bits set, which is NaN."""
    if not isinstance(source, Window | Gather):
        return lax.bitcast_convert_type(source[...], target.dtype)
    window, gather = source if isinstance(source, Gather) else (source, lambda row: row)
    row, column = (lax.broadcasted_iota(jnp.int32, target.shape, axis) for axis in (0, 1))
    wanted = (row < window.rows) & (gather(row) >= 0)
    if window.columns is not None:
        wanted &= column < window.columns
    bits = window.matrix[...].view(jnp.dtype(f"int{8 * target.dtype.itemsize}"))
    entries = bits.at[window.top + gather(row), window.left + column]
    found = entries.get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    return jnp.where(wanted, found, 0).view(target.dtype)
