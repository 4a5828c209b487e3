"""Blocks of values in a warpgroup's registers, laid out as wgmma and mma leave them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.pallas import gpu

PERIOD = 8  # of every so many columns, a thread holds the same two neighbours


def zeros(rows: int, columns: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((rows, columns), jnp.float32), plgpu.Layout.WGMMA)


def row_constant(rows: int, value: float) -> jax.Array:
    return plgpu.layout_cast(jnp.full(rows, value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))


def along_rows(values: jax.Array, columns: int) -> jax.Array:
    """A block in which each row repeats one of `values`."""
    return lax.broadcast_in_dim(values, (len(values), columns), [0])


def column_vector(vector: Any) -> jax.Array:
    """A value for each column, from shared memory."""
    return plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(0))


def along_columns(values: jax.Array, rows: int) -> jax.Array:
    return lax.broadcast_in_dim(values, (rows, len(values)), [1])


def column_numbers(shape: tuple[int, ...]) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=plgpu.Layout.WGMMA)


def columns_from(first: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """`first + column_numbers(shape)`, for which a loop would keep a register for each column."""
    period = lax.optimization_barrier(first + column_numbers((shape[0], PERIOD)))
    return jnp.concatenate([period + left for left in range(0, shape[1], PERIOD)], 1)


def row_numbers(shape: tuple[int, ...]) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=plgpu.Layout.WGMMA)


def sum_by_thread(values: jax.Array) -> jax.Array:
    """[rows, PERIOD] of partial sums of the rows, for which no thread needs another's values."""
    parts = (values[:, first : first + PERIOD] for first in range(0, values.shape[1], PERIOD))
    return functools.reduce(jnp.add, parts)


def inside(edges: Sequence[jax.Array], first: jax.Array, columns: int) -> jax.Array:
    """Which columns, the first of them numbered `first`, are in their row's (start, stop).

    A thread holds at most 32 entries of a row. Their answers are made at once as the bits of a
    word, which leaves one test for each in place of two comparisons.
    """
    column = column_numbers((len(edges[0]), PERIOD))
    own_pair = column & 6

    def bits_below(edge: jax.Array) -> jax.Array:
        reach = jnp.clip(along_rows(edge - first, PERIOD) - own_pair, 0, columns)
        pairs = reach >> 3
        # In two shifts, since one by 32 is undefined.
        return ((1 << pairs) << (pairs + jnp.minimum(reach & 7, 2))) - 1

    word = bits_below(edges[1]) & ~bits_below(edges[0])
    word >>= column & 1
    return jnp.concatenate([word & (1 << 2 * pair) for pair in range(columns // PERIOD)], 1) != 0


def zero_outside(seen: jax.Array, values: jax.Array) -> jax.Array:
    # Or the compiler would select after narrowing, and unpack each pair of halves to do so.
    return lax.optimization_barrier(jnp.where(seen, values, 0))


def clean(buffer: Any, width: int) -> None:
    """Puts zeros in place of what is not finite, in shared memory with a swizzle of that `width`.

    It takes four numbers a thread at once, since there are few registers to spare.
    """
    layout, rows = gpu.layout_in_runs(width, 4), gpu.THREADS * 4 // width

    @pl.loop(0, buffer.shape[0] // rows)
    def _(number: jax.Array) -> None:
        for left in range(0, buffer.shape[1], width):
            piece = buffer.at[pl.ds(number * rows, rows), pl.ds(left, width)]
            values = plgpu.load(piece, layout=layout)
            piece[...] = jnp.where(values * 0 == 0, values, 0)
