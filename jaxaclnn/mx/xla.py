"""The MX matmul in plain XLA: decode both operands and take plain dots, wherever that is exact.

It is exact while every element and every product stays a normal number. A block of 32 rows whose
scales could break that is left out of the dots and added by the reference's formula afterwards, so
the extra cost follows the number of such blocks, which ordinary data does not have.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.mx.format import BIAS, NAN_CODE, MXArray, bits_of, decode, in_blocks, power_of_two
from jaxaclnn.mx.reference import block_product
from jaxaclnn.numerics import contract, even_size
from jaxaclnn.tiling import Tile, for_each_span
from jaxaclnn.transforms import full

_LOWEST, _HIGHEST = -126, 127  # the exponents of normal numbers, in float32 and bfloat16 alike
_SUM_BITS = 5  # a block's 32 products may add up before they cancel
_SLAB_BLOCKS = 16  # decoded to float32, this many stay in cache for their dot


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
    blocks = len(ordinary)
    dtype, slab = (jnp.bfloat16, blocks) if _has_bfloat16_units() else (jnp.float32, _SLAB_BLOCKS)
    slab = even_size(blocks, slab)  # so that the last one does not repeat most of another

    def add_slab(tile: Tile, total: jax.Array) -> jax.Array:
        left, right = (_values(x, tile, ordinary).astype(dtype) for x in (lhs, rhs))
        return total + contract("km,kn->mn", left, right)

    zeros = full((lhs.shape[1], rhs.shape[1]), 0, jnp.float32, like=lhs)
    total = for_each_span(0, blocks, slab, blocks, add_slab, zeros)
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


def _values(x: MXArray, blocks: Tile, wanted: jax.Array) -> jax.Array:
    """The values of some `blocks` as a float32 matrix, with zeros for those not `wanted`."""
    codes = blocks.read(x.scales)
    scale = power_of_two(jnp.maximum(codes.astype(jnp.int32) - BIAS, _LOWEST))
    scale = jnp.where(codes == NAN_CODE, jnp.nan, scale)
    values = decode(blocks.read(in_blocks(bits_of(x.elements))), x.elements.dtype) * scale[:, None]
    kept = blocks.read(wanted) & blocks.owned()
    return jnp.where(kept[:, None, None], values, 0).reshape(-1, x.shape[1])


@functools.cache
def _has_bfloat16_units() -> bool:
    """Whether a bfloat16 dot beats a float32 one here. The decoded values fit both exactly."""
    if jax.default_backend() != "cpu":
        return True
    try:
        return "bf16" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False
