"""FP8 elements and their scales to bfloat16, in as few vector operations as each TPU allows."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from jaxaclnn.mx.format import BLOCK, factor_of
from jaxaclnn.pallas.tpu_fp8 import widen


def values(elements: jax.Array, codes: jax.Array, *, native_e4m3: bool) -> jax.Array:
    """The values of whole blocks: `elements` [32 * blocks, columns], `codes` [blocks, columns]."""
    widened, shift = widen(elements, native_e4m3=native_e4m3)
    return widened * _for_each_row(factor_of(codes, shift))


def _for_each_row(factors: jax.Array) -> jax.Array:
    """Repeats float32 `factors` down their blocks as bfloat16, packed two to a word beforehand."""
    blocks, columns = factors.shape
    upper = lax.bitcast_convert_type(factors, jnp.int32)
    pairs = jnp.broadcast_to((upper | upper >> 16)[:, None], (blocks, BLOCK // 2, columns))
    return pltpu.bitcast(pairs.reshape(-1, columns), jnp.bfloat16)
