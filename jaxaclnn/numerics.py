"""Arithmetic that the operators share."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.transforms import full


def contract(subscripts: str, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """An einsum summed in float32, which no accelerator may run below its operands' precision."""
    if lhs.dtype != rhs.dtype:
        lhs, rhs = lhs.astype(jnp.float32), rhs.astype(jnp.float32)
    precision = lax.Precision.HIGHEST if lhs.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, lhs, rhs, precision=precision, preferred_element_type=jnp.float32)


def finite_or(x: jax.Array, fill: float) -> jax.Array:
    """`x` with `fill` in place of NaN and infinities."""
    return jnp.where(jnp.isfinite(x), x, fill)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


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
