"""FP4's codes: 0 to 7 mean 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and adding 8 negates."""

import jax
import jax.numpy as jnp

LARGEST = 6


def values(codes: jax.Array) -> jax.Array:
    """float32, from the low four bits of integers."""
    place = (codes & 7).astype(jnp.float32)
    size = jnp.where(place < 4, place / 2, jnp.where(place < 7, place - 2, LARGEST))
    return jnp.where(codes & 8 != 0, -size, size)


def nearest(x: jax.Array) -> jax.Array:
    """int32 codes for float32 numbers: ties go to even, large ones to 6, and NaN to 0."""
    size = jnp.abs(x)
    halves, ones, twos = (jnp.round(size * steps) for steps in (2, 1, 0.5))
    place = jnp.where(size < 2, halves, jnp.where(size < 4, ones + 2, jnp.minimum(twos + 4, 7)))
    return jnp.where(jnp.isnan(x), 0, jnp.where(jnp.signbit(x), place + 8, place)).astype(jnp.int32)
