"""Eight signed 4-bit integers to an int32 word, along the last axis, lowest bits first."""

import jax
import jax.numpy as jnp
from jax import lax


def pack(integers: jax.Array) -> jax.Array:
    """[..., n] integers in -8..7 as int32 [..., ceil(n / 8)], padded with zeros."""
    *leading, n = integers.shape
    nibbles = jnp.pad(integers.astype(jnp.int32) & 15, [(0, 0)] * len(leading) + [(0, -n % 8)])
    words = nibbles.reshape(*leading, (n + 7) // 8, 8)
    # No two share a bit, and a CPU sums three times as fast as it joins strided slices.
    shifts = 4 * lax.broadcasted_iota(jnp.int32, words.shape, words.ndim - 1)
    return (words << shifts).sum(-1, dtype=jnp.int32)


def unpack(words: jax.Array) -> jax.Array:
    """int32 [..., c] as int8 [..., 8c]."""
    return interleave(*planes_times_16(words)) >> 4


def planes_times_16(words: jax.Array) -> tuple[jax.Array, jax.Array]:
    """16 times the even and the odd columns of int32 [..., c], each int8 [..., 4c].

    The factor is cheaper to take out of a product: x86 has no signed shift for bytes.
    """
    octets = lax.bitcast_convert_type(words, jnp.int8)
    octets = octets.reshape(*words.shape[:-1], 4 * words.shape[-1])
    return octets << 4, octets & -16


def deinterleave(x: jax.Array) -> list[jax.Array]:
    """The even and the odd columns of a matrix, padded to line up with `planes_times_16`."""
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % 8)))
    return [x[:, 0::2], x[:, 1::2]]


def interleave(even: jax.Array, odd: jax.Array) -> jax.Array:
    """Puts the columns of two planes back in order."""
    return jnp.stack([even, odd], -1).reshape(*even.shape[:-1], 2 * even.shape[-1])
