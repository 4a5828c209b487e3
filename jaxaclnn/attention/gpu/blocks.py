"""Blocks of values in a warpgroup's registers, laid out as wgmma leaves them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.attention.gpu.tiles import SHARE

PERIOD = 8  # of every so many columns, a thread holds the same two neighbours


def zeros(columns: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((SHARE, columns), jnp.float32), plgpu.Layout.WGMMA)


def row_constant(value: float) -> jax.Array:
    return plgpu.layout_cast(jnp.full(SHARE, value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))


def along_rows(values: jax.Array, columns: int) -> jax.Array:
    """A block in which each row repeats one of `values`."""
    return lax.broadcast_in_dim(values, (SHARE, columns), [0])


def along_columns(vector: Any) -> jax.Array:
    """A block in which each column repeats an entry of `vector`, which is in shared memory."""
    values = plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(0))
    return lax.broadcast_in_dim(values, (SHARE, len(values)), [1])


def column_numbers(columns: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (SHARE, columns), 1, layout=plgpu.Layout.WGMMA)


def row_numbers(columns: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (SHARE, columns), 0, layout=plgpu.Layout.WGMMA)


def sum_by_thread(values: jax.Array) -> jax.Array:
    """[64, PERIOD] of partial sums of the rows, for which no thread needs another's values."""
    parts = (values[:, first : first + PERIOD] for first in range(0, values.shape[1], PERIOD))
    return functools.reduce(jnp.add, parts)


def inside(edges: Sequence[jax.Array], first: jax.Array, columns: int) -> jax.Array:
    """Which columns, the first of them numbered `first`, are in their row's (start, stop).

    A thread holds at most 32 entries of a row. Their answers are made at once as the bits of a
    word, which leaves one test for each in place of two comparisons.
    """
    own_pair = column_numbers(PERIOD) & 6

    def bits_below(edge: jax.Array) -> jax.Array:
        reach = jnp.clip(along_rows(edge - first, PERIOD) - own_pair, 0, columns)
        pairs = reach >> 3
        # In two shifts, since one by 32 is undefined.
        return ((1 << pairs) << (pairs + jnp.minimum(reach & 7, 2))) - 1

    word = bits_below(edges[1]) & ~bits_below(edges[0])
    word >>= column_numbers(PERIOD) & 1
    return jnp.concatenate([word & (1 << 2 * pair) for pair in range(columns // PERIOD)], 1) != 0


def zero_outside(seen: jax.Array, values: jax.Array) -> jax.Array:
    # Or the compiler would select after narrowing, and unpack each pair of halves to do so.
    return lax.optimization_barrier(jnp.where(seen, values, 0))


def during_dots(lhs: Any, rhs: Any, body: Callable[[Any], Any]) -> Any:
    """Starts `lhs @ rhs.T`, and returns `body` of its accumulator.

    `ptxas` saves the zeroing of the accumulator only if no other wgmma is running.
    """

    def start(accumulator: Any) -> Any:
        plgpu.wgmma(accumulator, lhs, rhs.transpose((1, 0)))
        return body(accumulator)

    return pl.run_scoped(start, plgpu.ACC((SHARE, rhs.shape[0]), jnp.float32))


def finished(accumulator: Any, *, later: int = 0) -> jax.Array:
    """The accumulator's value, while the `later` wgmmas started after its own may run on."""
    # The compiler sees no link between the wait and the registers, and could read them earlier.
    return lax.optimization_barrier(plgpu.wgmma_accumulator_load(accumulator, wait_n=later))


def add_products(*terms: tuple[jax.Array, Any, Any]) -> list[jax.Array]:
    """`total + lhs @ rhs` for each (total, lhs, rhs). On return no wgmma is running."""
    narrowed = [x if x.dtype == rhs.dtype else x.astype(rhs.dtype) for _, x, rhs in terms]

    def body(accumulators: list[Any]) -> None:
        for accumulator, lhs, (_, _, rhs) in zip(accumulators, narrowed, terms, strict=True):
            plgpu.wgmma(accumulator, lhs, rhs)

    return pl.run_state(body)([plgpu.ACC.init(total) for total, _, _ in terms])
