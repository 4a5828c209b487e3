"""FP8 to bfloat16 inside a TPU kernel, in as few vector operations as each chip allows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import tpu as pltpu

_B11_SHIFT = 4  # float8_e4m3b11fnuz has an exponent bias of 11, and float8_e4m3fn one of 7


def widen(elements: jax.Array, *, native_e4m3: bool) -> tuple[jax.Array, int]:
    """bfloat16 that is 2^shift times too small, and that shift. The rows come in 32s."""
    if elements.dtype == jnp.float8_e4m3fn and not native_e4m3:
        return _as_b11(elements).astype(jnp.bfloat16), _B11_SHIFT
    return elements.astype(jnp.bfloat16), 0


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


def _each_byte(byte: int) -> np.int32:
    return np.uint32(byte * 0x01010101).astype(np.int32)
