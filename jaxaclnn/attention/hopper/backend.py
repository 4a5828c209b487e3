"""Which calls the Hopper kernels take."""

import jax.numpy as jnp

from jaxaclnn.attention.hopper.tiles import GpuAttentionTiles, default_tiles
from jaxaclnn.attention.kernels import vectors
from jaxaclnn.attention.problem import ALL_BUT_TABLES, Backward, Forward, Operands, Problem
from jaxaclnn.dispatch import Backend
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.pallas import hardware


def _refusal(chip: Chip, problem: Problem, operands: Operands) -> str | None:
    return vectors.refusal(operands, (jnp.bfloat16, jnp.float16))


def _forward() -> Forward:
    from jaxaclnn.attention.hopper.kernels import forward

    return forward


def _backward() -> Backward:
    from jaxaclnn.attention.hopper.kernels import backward

    return backward


FORWARD = Backend(
    "pallas_gpu",
    _forward,
    ALL_BUT_TABLES,
    hardware.HOPPER,
    GpuAttentionTiles,
    default_tiles,
    _refusal,
)
BACKWARD = FORWARD.for_pass(_backward)
