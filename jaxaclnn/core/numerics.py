"""Arithmetic that the operators share."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxaclnn.core.transforms import full, vary, varying_axes


def contract(subscripts: str, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """An einsum summed in float32, which no accelerator may run below its operands' precision."""
    if lhs.dtype != rhs.dtype:
        lhs, rhs = lhs.astype(jnp.float32), rhs.astype(jnp.float32)
    precision = lax.Precision.HIGHEST if lhs.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, lhs, rhs, precision=precision, preferred_element_type=jnp.float32)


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


def finite_or(x: jax.Array, fill: float) -> jax.Array:
    """`x` with `fill` in place of NaN and infinities."""
    return jnp.where(jnp.isfinite(x), x, fill)


def exponent_of(size: jax.Array) -> jax.Array:
    """The least e for which a float32 `size` is below 2^e; -126 for zero."""
    return (lax.bitcast_convert_type(size, jnp.int32) >> 23) - 126


def power_of_two(exponent: jax.Array) -> jax.Array:
    """Exactly, in float32, for exponents from -126 to 127."""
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
    ends = jnp.zeros(rows, jnp.int32).at[offsets[1:]].add(1, mode="drop")
    return jnp.cumsum(ends, dtype=jnp.int32)


def take_rows(x: jax.Array, row_index: jax.Array) -> jax.Array:
    """`x[row_index]`, with zeros where the index is outside `x`."""
    if len(x) == 0:
        return full((len(row_index), *x.shape[1:]), 0, x.dtype, like=(x, row_index))
    return x.at[row_index].get(mode="fill", fill_value=0, wrap_negative_indices=False)
