"""Walks ragged segments of rows (sequences, experts) in tiles of a few static sizes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxaclnn.core import compat
from jaxaclnn.core.numerics import sorting_order

Carry = TypeVar("Carry")


@dataclass(frozen=True)
class Tile:
    """`size` consecutive rows of an array, of which those from `start` to `stop` are its own.

    A tile near the end of the array slides back to fit, so that no array needs padding.
    """

    start: Any
    stop: Any
    size: int
    total: int

    @property
    def origin(self) -> jax.Array:
        return jnp.minimum(self.start, self.total - self.size)

    @property
    def rows(self) -> jax.Array:
        return self.origin + jnp.arange(self.size, dtype=jnp.int32)

    def owned(self, ndim: int = 1) -> jax.Array:
        """Which rows are the tile's own, shaped to broadcast against an array of rank `ndim`."""
        rows = self.rows.reshape(-1, *[1] * (ndim - 1))
        return (rows >= self.start) & (rows < self.stop)

    def read(self, array: jax.Array) -> jax.Array:
        corner = [self.origin, *[0] * (array.ndim - 1)]
        return read_block(array, corner, (self.size, *array.shape[1:]))

    def read_owned(self, array: jax.Array) -> jax.Array:
        """The tile's rows, with zeros for those of its neighbours."""
        return jnp.where(self.owned(array.ndim), self.read(array), 0)

    def write(self, array: jax.Array, values: jax.Array) -> jax.Array:
        merged = jnp.where(self.owned(array.ndim), values.astype(array.dtype), self.read(array))
        return lax.dynamic_update_slice_in_dim(
            array, merged, self.origin, 0, allow_negative_indices=False
        )

    def add(self, array: jax.Array, values: jax.Array) -> jax.Array:
        return self.write(array, self.read(array) + values)


def read_block(array: jax.Array, corner: Sequence[Any], sizes: Sequence[int]) -> jax.Array:
    """`lax.dynamic_slice` at a corner that is not negative."""
    starts = [jnp.asarray(start, jnp.int32) for start in corner]
    if _widened(array.dtype):
        return _slice_as_bits(tuple(sizes), array, starts)
    return lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _slice_as_bits(sizes: tuple[int, ...], array: jax.Array, starts: list[jax.Array]) -> jax.Array:
    # Or XLA would move the cast out of a loop, and copy the whole array for it.
    array, starts = lax.optimization_barrier((array, starts))
    bits = lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.itemsize}"))
    block = lax.dynamic_slice(bits, starts, sizes, allow_negative_indices=False)
    return lax.bitcast_convert_type(block, array.dtype)


@_slice_as_bits.defjvp
def _slice_tangent(sizes: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    """JAX gives a cast of bits a tangent of zero."""
    return _slice_as_bits(sizes, *primals), lax.dynamic_slice(tangents[0], primals[1], sizes)


def buffer_type(dtype: DTypeLike) -> DTypeLike:
    """The type in which a loop should collect results of `dtype` with `Tile.write`."""
    return jnp.float32 if _widened(dtype) else dtype


def _widened(dtype: DTypeLike) -> bool:
    """Whether XLA converts a whole array to read or write a slice of it, at every step."""
    is_fp8 = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize == 1
    is_narrow = is_fp8 or (dtype == jnp.bfloat16 and not compat.SLICES_BFLOAT16)
    return is_narrow and jax.default_backend() == "cpu"


def for_each_span(
    start: Any, stop: Any, size: int, total: int, body: Callable[[Tile, Carry], Carry], carry: Carry
) -> Carry:
    """Folds `body` over the tiles of one size that cover rows `start` to `stop` of `total`."""
    size = min(size, total)

    def step(number: jax.Array, carry: Carry) -> Carry:
        return body(Tile(start + number * size, stop, size, total), carry)

    steps = jnp.asarray((stop - start + size - 1) // size, jnp.int32)
    return lax.fori_loop(jnp.int32(0), steps, step, carry) if total else carry


def for_each_tile(
    offsets: jax.Array,
    total: int,
    sizes: Sequence[int],
    overhead: int,
    body: Callable[[jax.Array, Tile, Carry], Carry],
    carry: Carry,
    lengths: jax.Array | None = None,
) -> Carry:
    """Folds `body(segment, tile, carry)` over every segment, in order; empty ones cost nothing.

    No tile serves two segments. Each segment gets the cheapest mix of `sizes`, where a tile costs
    its rows plus `overhead`. `body` is traced once for each size. With `lengths`, only so many
    of each segment's rows are visited.
    """
    if total == 0 or offsets.size < 2:
        return carry
    ladder = tuple(sorted({min(size, total) for size in sizes}, reverse=True))
    lengths = jnp.diff(offsets) if lengths is None else lengths
    busy = sorting_order(lengths == 0)

    def visit(number: jax.Array, carry: Carry) -> Carry:
        segment = busy[number]
        start, stop = offsets[segment], offsets[segment] + lengths[segment]
        whole, rest = jnp.divmod(stop - start, ladder[0])
        counts = jnp.asarray(_cheapest_covers(ladder, overhead))[rest]

        def step(tile: Tile, carry: Carry) -> Carry:
            # XLA hoists what depends on the segment alone, and then runs it for every size, used
            # or not. The shift is always 0, but makes the segment depend on the step.
            return body(segment + (tile.start >> 31), tile, carry)

        for place, size in enumerate(ladder):
            count = counts[place] + whole if place == 0 else counts[place]
            end = jnp.minimum(start + count * size, stop)
            carry = for_each_span(start, end, size, total, step, carry)
            start = end
        return carry

    return lax.fori_loop(jnp.int32(0), jnp.sum(lengths > 0, dtype=jnp.int32), visit, carry)


@functools.cache
def _cheapest_covers(ladder: tuple[int, ...], overhead: int) -> np.ndarray:
    """Row r: how many tiles of each size cover r rows most cheaply, for r below the largest."""
    prices = np.array(ladder) + overhead
    one_more = np.eye(len(ladder), dtype=np.int32)
    covers = np.zeros((ladder[0], len(ladder)), np.int32)
    for rows in range(1, ladder[0]):
        options = covers[np.maximum(rows - np.array(ladder), 0)] + one_more
        covers[rows] = options[np.argmin(options @ prices)]
    return covers
