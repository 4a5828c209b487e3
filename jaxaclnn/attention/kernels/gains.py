"""A loss scale for each sequence and key head, for kernels with logits' gradients in float16.

The gradients are linear in the cotangent, so a power of two on the way in can be undone exactly.
"""

import jax
import jax.numpy as jnp

from jaxaclnn.attention.problem import Problem
from jaxaclnn.core.numerics import exponent_of, finite_or, power_of_two, segment_of_rows

_TOP = 15  # float16 holds whatever is below 2^15, also after rounding


def for_float16(
    problem: Problem, value: jax.Array, d_out: jax.Array, delta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The gains of the rows, [Tq, N], and of the keys, [Tkv, Nkv]: the largest that are safe."""
    (rows, heads, _), (keys, key_heads, _) = d_out.shape, value.shape
    of_row = segment_of_rows(problem.query_offsets, rows)
    of_key = segment_of_rows(problem.key_offsets, keys)

    def exponent(sizes: jax.Array, sequence: jax.Array) -> jax.Array:
        by_key_head = exponent_of(sizes.reshape(len(sizes), key_heads, -1).max(-1))
        lowest = jnp.full((len(problem.query_offsets), key_heads), -126, jnp.int32)
        return lowest.at[sequence].max(by_key_head, indices_are_sorted=True)

    def sizes(x: jax.Array) -> jax.Array:
        return jnp.abs(finite_or(x, 0)).astype(jnp.float32)

    cotangent = exponent(sizes(d_out).sum(-1), of_row)
    d_weights = cotangent + exponent(sizes(value).max(-1), of_key)
    d_logits = jnp.maximum(d_weights, exponent(jnp.abs(delta), of_row)) + 1
    gains = power_of_two(jnp.clip(_TOP - jnp.maximum(cotangent, d_logits), -64, 64))
    return jnp.repeat(gains[of_row], heads // key_heads, 1), gains[of_key]
