"""Arithmetic that the operators share."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxaclnn.core import sharding
from jaxaclnn.core.transforms import full, vary, varying_axes

_TINY_MATRICES = 128  # entries; below 100, XLA on a GPU rounds each product to its operands' type
_EXACT_TERMS = 1024  # so many products of int8 sum to at most 2^24, which float32 holds exactly
_MOST_COMPARED_SEGMENTS = 128
_BRANCHES = 4


def contract(subscripts: str, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """An einsum summed in float32, which no accelerator may run below its operands' precision."""
    is_tiny = math.prod(lhs.shape[-2:]) + math.prod(rhs.shape[-2:]) < _TINY_MATRICES
    if lhs.dtype != rhs.dtype or is_tiny:
        lhs, rhs = lhs.astype(jnp.float32), rhs.astype(jnp.float32)
    precision = lax.Precision.HIGHEST if lhs.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, lhs, rhs, precision=precision, preferred_element_type=jnp.float32)


def integer_dot(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """The exact int32 product of two int8 matrices.

    On an NVIDIA GPU, XLA's int8 dot can give twice that: its untuned tile is half of an `mma` deep.
    """

    def in_bfloat16(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        def part(k: slice) -> jax.Array:
            halves = lhs[:, k].astype(jnp.bfloat16), rhs[k].astype(jnp.bfloat16)
            # Behind a barrier, so that no int8 is fused into the dot.
            return contract("mk,kn->mn", *lax.optimization_barrier(halves)).astype(jnp.int32)

        starts = range(0, len(rhs), _EXACT_TERMS)
        return functools.reduce(jnp.add, (part(slice(k, k + _EXACT_TERMS)) for k in starts))

    plain = functools.partial(jnp.dot, preferred_element_type=jnp.int32)
    return lax.platform_dependent(lhs, rhs, cuda=in_bfloat16, default=plain)


@jax.jit(static_argnums=0)
def reduce_in_order(operation: jnp.ufunc, x: jax.Array) -> jax.Array:
    """`operation.reduce(x, 1)`, with the same bits on a CPU for any number of rows.

    There XLA hands large reductions to a library, which sums in another order. Even a maximum takes
    the operations around it along, and that library has another `exp`.
    """

    def plain(x: jax.Array) -> jax.Array:
        return operation.reduce(x, axis=1)

    @jax.custom_jvp
    def as_a_tree(x: jax.Array) -> jax.Array:
        # This keeps products from being fused into the sums at some sizes. jax 0.10 drops barriers.
        x = jnp.where(jnp.isnan(x), jnp.nan, x)
        while (size := x.shape[1]) > 1:
            count = min(size, _BRANCHES)
            *parts, rest = lax.split(x, (*[size // count] * count, size % count), 1)
            x = jnp.concatenate([functools.reduce(operation, parts), rest], 1)
        return x.squeeze(1)

    # XLA would take minutes to compile the tree's own gradient.
    as_a_tree.defjvp(lambda xs, tangents: (as_a_tree(*xs), jax.jvp(plain, xs, tangents)[1]))
    if x.shape[1] == 0 or sharding.spec_of(x)[1]:
        return plain(x)
    return lax.platform_dependent(x, cpu=as_a_tree, default=plain)


def operand_type(dtype: DTypeLike) -> DTypeLike:
    """The type in which a float32 intermediate meets operands of `dtype`.

    bfloat16 has float32's range. float16 would overflow, or flush a small gradient to zero.
    """
    return jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32


def sorting_order(keys: jax.Array) -> jax.Array:
    """A stable int32 `argsort` of the last axis.

    In `shard_map`, jax 0.10 types it as the same on all devices, which spoils a gather's gradient.
    """
    return vary(jnp.argsort(keys, stable=True).astype(jnp.int32), varying_axes(keys))


def sorted_places(keys: jax.Array) -> jax.Array:
    """Where a stable sort of the last axis puts each key.

    It compares all pairs, which a GPU does in one launch, where a sort takes several.
    """
    place = lax.broadcasted_iota(jnp.int32, keys.shape, keys.ndim - 1)
    other, own = keys[..., None, :], keys[..., None]
    before = (other < own) | ((other == own) & (place[..., None, :] < place[..., None]))
    return before.sum(-1, dtype=jnp.int32)


def finite_or(x: jax.Array, fill: float) -> jax.Array:
    """`x` with `fill` in place of NaN and infinities."""
    return jnp.where(jnp.isfinite(x), x, fill)


def exponent_of(size: jax.Array) -> jax.Array:
    """The least e for which a float32 `size` is below 2^e; -126 for zero."""
    return (lax.bitcast_convert_type(size, jnp.int32) >> 23) - 126


def power_of_two(exponent: jax.Array) -> jax.Array:
    """In float32, for exponents from -126 to 127. `jnp.exp2` is not exact."""
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def padded_to(x: jax.Array, *units: int) -> jax.Array:
    """`x` with zeros added, until each of its last axes is a multiple of its unit."""
    every = (1,) * (x.ndim - len(units)) + units
    return jnp.pad(x, [(0, -size % unit) for size, unit in zip(x.shape, every, strict=True)])


def even_size(total: int, most: int) -> int:
    """The size, at most `most`, that cuts `total` into the fewest and most nearly equal pieces."""
    return ceil_div(total, ceil_div(total, most))


def offsets_of(counts: jax.Array, limit: int) -> jax.Array:
    """0 and the running totals of `counts`, which stop at `limit`; a negative count is 0."""
    counts = jnp.clip(counts, 0, limit).astype(jnp.int32)
    if counts.size * limit < 2**31:
        totals = jnp.minimum(jnp.cumsum(counts, dtype=jnp.int32), limit)
    else:  # a plain sum could wrap
        totals = lax.associative_scan(lambda a, b: a + jnp.minimum(b, limit - a), counts)
    return jnp.pad(totals, (1, 0))


def segment_of_rows(offsets: jax.Array, rows: int) -> jax.Array:
    """For each row, the segment that holds it; rows past the last get the number of segments."""

    def summed(ends: jax.Array) -> jax.Array:
        return jnp.cumsum(jnp.zeros(rows, jnp.int32).at[ends].add(1, mode="drop"), dtype=jnp.int32)

    def compared(ends: jax.Array) -> jax.Array:
        """One launch in place of five. A CPU would store every comparison."""
        return (ends[None] <= jnp.arange(rows, dtype=jnp.int32)[:, None]).sum(1, dtype=jnp.int32)

    if offsets.size > _MOST_COMPARED_SEGMENTS:
        return summed(offsets[1:])
    return lax.platform_dependent(offsets[1:], cuda=compared, default=summed)


def take_rows(x: jax.Array, row_index: jax.Array) -> jax.Array:
    """`x[row_index]`, with zeros where the index is outside `x`."""
    if len(x) == 0:
        return full((len(row_index), *x.shape[1:]), 0, x.dtype, like=(x, row_index))
    return x.at[row_index].get(mode="fill", fill_value=0, wrap_negative_indices=False)
