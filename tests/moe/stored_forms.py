"""Weights of each type, with every optional part and every type of scale, and their real values."""

import dataclasses

import jax.numpy as jnp

from tests.moe import oracle
from tests.support import f64


def _with_divisor(rng, shape):
    weights, real = oracle.draw_fp4(rng, "nvfp4", shape)
    divided = dataclasses.replace(weights, factor=None, divisor=weights.factor)
    return divided, real / f64(weights.factor) ** 2


STORED_FORMS = {
    "int4": lambda rng, shape: oracle.draw_weights(rng, "int4", shape, 2),
    "int4_offsets": lambda rng, shape: oracle.draw_weights(rng, "int4", shape, 2, offset=True),
    "int8_offsets": lambda rng, shape: oracle.draw_weights(rng, "int8", shape, 1, offset=True),
    "mxfp4": lambda rng, shape: oracle.draw_fp4(rng, "mxfp4", shape),
    "nvfp4": lambda rng, shape: oracle.draw_fp4(rng, "nvfp4", shape),
    "nvfp4_divisor": _with_divisor,
    "fp8": lambda rng, shape: oracle.draw_fp8(rng, shape),
    "fp8_float16": lambda rng, shape: oracle.draw_fp8(rng, shape, 8, jnp.float16),
    "fp8_bfloat16": lambda rng, shape: oracle.draw_fp8(rng, shape, 16, jnp.bfloat16),
    "fp8_e8m0": lambda rng, shape: oracle.draw_fp8(rng, shape, 16, jnp.float8_e8m0fnu),
}
