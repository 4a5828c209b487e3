"""The MX matmul in plain XLA: decode to bfloat16 and take one dot, wherever that is exact.

It is exact while every element and every product stays a normal number. A block of 32 rows whose
scales could break that is left out of the dot and added by the reference's formula afterwards, so
the extra cost follows the number of such blocks, which ordinary data does not have.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.mx.format import BIAS, NAN_CODE, MXArray, bits_of, decode, in_blocks, power_of_two
from jaxaclnn.mx.reference import block_product
from jaxaclnn.numerics import contract

_LOWEST, _HIGHEST = -126, 127  # the exponents of normal numbers, in float32 and bfloat16 alike
_SUM_BITS = 5  # a block's 32 products may add up before they cancel


class _Exponents(NamedTuple):
    """For each block of rows, bounds on the exponent of any nonzero value in it."""

    low: jax.Array
    high: jax.Array

    def normal(self) -> jax.Array:
        return (self.low >= _LOWEST) & (self.high <= _HIGHEST)


def product(lhs: MXArray, rhs: MXArray) -> jax.Array:
    a, b = _exponents(lhs), _exponents(rhs)
    products = _Exponents(a.low + b.low, a.high + b.high + _SUM_BITS)
    ordinary = a.normal() & b.normal() & products.normal()
    total = contract("km,kn->mn", _values(lhs, ordinary), _values(rhs, ordinary))
    extreme = jnp.argsort(ordinary, stable=True)

    def add_block(number: jax.Array, total: jax.Array) -> jax.Array:
        return total + block_product(lhs, rhs, extreme[number])

    return lax.fori_loop(jnp.int32(0), jnp.sum(~ordinary, dtype=jnp.int32), add_block, total)


def _exponents(x: MXArray) -> _Exponents:
    info = jnp.finfo(x.elements.dtype)
    # Blocks of zeros carry code 0 and are common; NaN is NaN at any magnitude.
    counts = ((in_blocks(bits_of(x.elements)) & 0x7F).max(1) != 0) & (x.scales != NAN_CODE)
    exponent = jnp.where(counts, x.scales.astype(jnp.int32) - BIAS, 0)
    return _Exponents(exponent.min(1) + info.minexp - info.nmant, exponent.max(1) + info.maxexp)


def _values(x: MXArray, wanted: jax.Array) -> jax.Array:
    """The `wanted` blocks' values as bfloat16 [k rounded up, columns], and zeros for the rest."""
    scale = power_of_two(jnp.maximum(x.scales.astype(jnp.int32) - BIAS, _LOWEST))
    scale = jnp.where(x.scales == NAN_CODE, jnp.nan, scale)
    values = decode(in_blocks(bits_of(x.elements)), x.elements.dtype) * scale[:, None]
    return jnp.where(wanted[:, None, None], values, 0).astype(jnp.bfloat16).reshape(-1, x.shape[1])
