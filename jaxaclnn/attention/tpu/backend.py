"""Which calls the TPU kernels take."""

import jax.numpy as jnp

from jaxaclnn.attention.kernels import vectors
from jaxaclnn.attention.problem import ALL_BUT_TABLES, Backward, Forward, Operands, Problem
from jaxaclnn.attention.tpu.tiles import TpuAttentionTiles, default_tiles
from jaxaclnn.dispatch import Backend, TileSize
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.pallas import hardware

_MAX_TOKENS = 2**24  # four bounds for each tile have to fit the 1 MiB of scalar memory


def _refusal(chip: Chip, problem: Problem, operands: Operands) -> str | None:
    if (tokens := max(len(operands.query), len(operands.key))) > _MAX_TOKENS:
        return f"the kernel takes up to {_MAX_TOKENS} tokens, not {tokens}"
    return vectors.refusal(operands, (jnp.bfloat16, jnp.float32))


def _forward() -> Forward:
    from jaxaclnn.attention.tpu.forward import forward

    return forward


def _backward() -> Backward:
    from jaxaclnn.attention.tpu.backward import backward

    return backward


FORWARD = Backend(
    "pallas_tpu",
    _forward,
    ALL_BUT_TABLES,
    hardware.TPU,
    TpuAttentionTiles,
    default_tiles,
    _refusal,
    tile_size=lambda tiles: TileSize(*tiles.forward),
)
BACKWARD = FORWARD.for_pass(_backward, tile_size=lambda tiles: TileSize(*tiles.backward))
