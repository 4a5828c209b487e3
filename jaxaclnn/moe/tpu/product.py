"""A tile of rows times one expert's block of columns, both in VMEM, with nothing to decode."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxaclnn.core.numerics import round_up
from jaxaclnn.dispatch.chips import LANES
from jaxaclnn.moe.tpu.tiles import (
    MOST_UNROLLED_GROUPS,
    ROW_UNIT,
    TpuGroupedMatmulTiles,
    groups_per_span,
)


class Expert(NamedTuple):
    """One expert's operands, or the refs or block specs that stand for them."""

    matrix: Any  # int32 words [k, columns / 8], or int8 [k, columns]
    scale: Any  # [G, columns]
    offset: Any  # [G, columns] or None
    bias: Any  # [1, columns] or None


def float_dot(x: jax.Array, matrix: jax.Array, transposed: bool) -> jax.Array:
    axes = ((1,), (1 if transposed else 0,)), ((), ())
    return lax.dot_general(x, matrix, axes, lax.Precision.DEFAULT, jnp.float32)


def integer_product(
    x_ref: Any, rows: pl.Slice, expert: Expert, tiles: TpuGroupedMatmulTiles
) -> jax.Array:
    """float32 [rows, columns]."""
    k, groups = x_ref.shape[1], expert.scale.shape[0]
    size, depth = k // groups, tiles.depth

    def operands(start: Any, length: int) -> tuple[jax.Array, jax.Array]:
        span = aligned_span(start, length)
        x = x_ref[rows, span]
        if expert.bias is not None:  # x - 8 does not fit int8, so rows of eights join the dot
            x = jnp.concatenate([x, jnp.full((ROW_UNIT, length), 8, jnp.int8)])
        return x, expert.matrix[span, :]

    def sums(x: jax.Array, w: jax.Array) -> list[jax.Array]:
        exact = _dot(x, w, tiles.dot_depth)
        if expert.offset is None:
            return [exact]
        return [exact, x[: rows.size].astype(jnp.int32).sum(1, keepdims=True)]

    def scaled(group: Any, exact: jax.Array, x_sums: jax.Array | None = None) -> jax.Array:
        if expert.bias is not None:
            exact = exact[: rows.size] - jnp.tile(exact[-8:], (rows.size // 8, 1))
        result = exact.astype(jnp.float32) * expert.scale[pl.ds(group, 1), :]
        if x_sums is not None:
            result += x_sums.astype(jnp.float32) * expert.offset[pl.ds(group, 1), :]
        return result

    def long_group(group: Any, _: int) -> jax.Array:
        def slab(start: Any, length: int) -> list[jax.Array]:
            x, stored = operands(group * size + start, length)
            return sums(x, integer_columns(stored))

        return scaled(group, *sum_over_steps(slab, size, depth))

    def short_groups(first: Any, count: int) -> jax.Array:
        x, stored = operands(first * size, count * size)
        w = integer_columns(stored)
        parts = (sums(*_isolate(x, w, i * size, (i + 1) * size)) for i in range(count))
        return functools.reduce(operator.add, (scaled(first + i, *p) for i, p in enumerate(parts)))

    if groups == 1 or (size >= depth and size % LANES == 0):
        total = sum_over_steps(long_group, groups, 1)
    else:
        unit = groups_per_span(size)
        step = unit * max(min(depth // size, MOST_UNROLLED_GROUPS) // unit, 1)
        total = sum_over_steps(short_groups, groups, step)
    return total if expert.bias is None else total + expert.bias


def integer_columns(stored: jax.Array) -> jax.Array:
    """A slab of weights as int8 [columns, k].

    Narrow types are packed along sublanes, so the nibbles of transposed words are the columns in
    their order. The transposing unit works beside the matrix unit, which takes either layout.
    """
    if stored.dtype == jnp.int8:
        return stored.T
    return pltpu.bitcast(stored.T, jnp.int4).astype(jnp.int8)


def _dot(x: jax.Array, columns: jax.Array, depth: int) -> jax.Array:
    def part(start: int) -> jax.Array:
        pair = x[:, start : start + depth], columns[:, start : start + depth]
        return lax.dot_general(*pair, (((1,), (1,)), ((), ())), preferred_element_type=jnp.int32)

    return functools.reduce(operator.add, map(part, range(0, x.shape[1], depth)))


def _isolate(x: jax.Array, w: jax.Array, start: int, stop: int) -> tuple[jax.Array, jax.Array]:
    """The whole registers that hold k from `start` to `stop`, with x zeroed elsewhere."""
    low, high = start // LANES * LANES, min(round_up(stop, LANES), x.shape[1])
    x, w = x[:, low:high], w[:, low:high]
    if (low, high) == (start, stop):
        return x, w
    words = pltpu.bitcast(x, jnp.int32)  # four rows to a word: selects are 32 bits wide
    lane = low + lax.broadcasted_iota(jnp.int32, words.shape, 1)
    return pltpu.bitcast(jnp.where((lane >= start) & (lane < stop), words, 0), jnp.int8), w


def aligned_span(start: Any, length: int) -> Any:
    """For a `start` that is a multiple of 128."""
    return pl.ds(start if isinstance(start, int) else pl.multiple_of(start, LANES), length)


def sum_over_steps(term: Callable[[Any, int], Any], total: int, step: int) -> Any:
    """Sums `term(start, length)` over `total`, in whole steps and then the rest."""
    whole, rest = divmod(total, step)
    if total <= step:
        return term(0, total)

    def add(number: jax.Array, partial: Any) -> Any:
        return jax.tree.map(jnp.add, partial, term(number * step, step))

    if rest:
        return lax.fori_loop(0, whole, add, term(whole * step, rest))
    return lax.fori_loop(1, whole, add, term(0, step))
