"""FP8 elements and their scales to bfloat16, in as few vector operations as each TPU allows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from jaxaclnn.mx.format import BLOCK, factor_of

_B11_SHIFT = 4  # float8_e4m3b11fnuz has an exponent bias of 11, and float8_e4m3fn one of 7


def values(elements: jax.Array, codes: jax.Array, *, native_e4m3: bool) -> jax.Array:
    """The values of whole blocks: `elements` [32 * blocks, columns], `codes` [blocks, columns]."""
    shift = 0
    if elements.dtype == jnp.float8_e4m3fn and not native_e4m3:
        elements, shift = _as_b11(elements), _B11_SHIFT
    return elements.astype(jnp.bfloat16) * _for_each_row(factor_of(codes, shift))


def _as_b11(elements: jax.Array) -> jax.Array:
    """float8_e4m3fn as the like format that TPUs before 7x widen in one instruction.

    The compiler takes the same way, but mends NaN and -0 after widening, element by element.
    Mending four bytes to a word beforehand is what keeps a v6e's matrix units fed.
    """
    words = pltpu.bitcast(elements, jnp.int32)
    magnitude = words & _each_byte(0x7F)
    is_nan = (magnitude + _each_byte(1)) >> 7 & _each_byte(1)
    nonzero_sign = words & (magnitude + _each_byte(0x7F)) & _each_byte(0x80)
    # NaN moves from 0x7F to 0x80, which -0 gives up.
    return pltpu.bitcast((magnitude + is_nan) | nonzero_sign, jnp.float8_e4m3b11fnuz)


def _for_each_row(factors: jax.Array) -> jax.Array:
    """Repeats float32 `factors` down their blocks as bfloat16, packed two to a word beforehand."""
    blocks, columns = factors.shape
    upper = lax.bitcast_convert_type(factors, jnp.int32)
    pairs = jnp.broadcast_to((upper | upper >> 16)[:, None], (blocks, BLOCK // 2, columns))
    return pltpu.bitcast(pairs.reshape(-1, columns), jnp.bfloat16)


def _each_byte(byte: int) -> np.int32:
    return np.uint32(byte * 0x01010101).astype(np.int32)
