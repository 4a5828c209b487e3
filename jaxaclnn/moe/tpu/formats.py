"""Elements and scales of each format as float32, inside a TPU kernel.

Only operations that the TPU's compiler has taken in other kernels are used, which a test holds.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.moe.packed import Element, Packed
from jaxaclnn.moe.tpu.product import integer_columns
from jaxaclnn.pallas.tpu_fp8 import widen

# Of float32.
_FRACTION_BITS = 23
_HALF = 126 << _FRACTION_BITS
_SIGN = -(2**31)

_E8M0_NAN = 255


def element_values(element: Element, stored: jax.Array, *, native_e4m3: bool) -> jax.Array:
    """[rows, columns], for rows in multiples of 128."""
    if element == "e4m3":
        return _e4m3_values(stored, native_e4m3)
    # The columns of a word come apart only along sublanes.
    integers = (stored if element == "int8" else integer_columns(stored).T).astype(jnp.int32)
    return _e2m1_values(integers) if element == "e2m1" else integers.astype(jnp.float32)


def loadable(weights: Packed) -> Packed:
    """In the types that a kernel reads: E4M3 as floats, and E8M0 as its codes."""
    if weights.element == "e4m3":
        weights = replace(weights, elements=weights.elements.view(jnp.float8_e4m3fn))
    if weights.scale.dtype == jnp.float8_e8m0fnu:
        weights = replace(weights, scale=weights.scale.view(jnp.uint8))
    return weights


def scale_values(stored: jax.Array, *, native_e4m3: bool) -> jax.Array:
    """Of `loadable` scales. E8M0's one subnormal number counts as zero."""
    if stored.dtype == jnp.float8_e4m3fn:
        return _e4m3_values(stored, native_e4m3)
    if stored.dtype == jnp.uint8:
        codes = stored.astype(jnp.int32)
        powers = lax.bitcast_convert_type(codes << _FRACTION_BITS, jnp.float32)
        return jnp.where(codes == _E8M0_NAN, jnp.nan, powers)
    return stored.astype(jnp.float32)


def _e4m3_values(stored: jax.Array, native_e4m3: bool) -> jax.Array:
    widened, shift = widen(stored, native_e4m3=native_e4m3)
    values = widened.astype(jnp.float32)
    return values * 2.0**shift if shift else values  # in the scale, it would overflow the largest


def _e2m1_values(codes: jax.Array) -> jax.Array:
    """From sign-extended nibbles. Codes from 2 on are float32's exponent and first fraction bit."""
    place = codes & 7
    size = jnp.where(place < 2, -place & _HALF, (place << _FRACTION_BITS - 1) + _HALF)
    return lax.bitcast_convert_type(size | codes & _SIGN, jnp.float32)
