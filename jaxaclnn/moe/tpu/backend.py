"""Which calls the TPU kernels take."""

import jax.numpy as jnp

from jaxaclnn.dispatch import Backend, TileSize
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import GRADIENT_FIELDS, Forward, Problem, WeightGradient
from jaxaclnn.moe.tpu.tiles import (
    COLUMNS,
    MOST_UNROLLED_GROUPS,
    TpuGroupedMatmulTiles,
    default_tiles,
    groups_per_span,
    tile_refusal,
)
from jaxaclnn.pallas import hardware


def _refusal(chip: Chip, problem: Problem) -> str | None:
    if not isinstance(problem.weights, Packed):
        if not problem.x.dtype == problem.weights.dtype == jnp.bfloat16:
            types = f"{problem.x.dtype} and {problem.weights.dtype}"
            return f"float rows and weights must both be bfloat16, not {types}"
        return tile_refusal(default_tiles(chip, problem), chip, problem)
    if not problem.multiplies_integers:
        reason = _decoding_refusal(problem.x.dtype, problem.weights)
        return reason or tile_refusal(default_tiles(chip, problem), chip, problem)
    k, groups = problem.weights.shape[1], problem.weights.groups
    if min(groups, groups_per_span(k // groups)) > MOST_UNROLLED_GROUPS:
        return (
            f"{groups} scale groups of {k // groups} rows; the kernel takes groups of a multiple "
            f"of 8 rows, or at most {MOST_UNROLLED_GROUPS} of any size"
        )
    return tile_refusal(default_tiles(chip, problem), chip, problem)


def _decoding_refusal(rows_type: jnp.dtype, weights: Packed) -> str | None:
    """Decoding keeps to operations that the TPU's compiler is known to take."""
    if rows_type not in (jnp.bfloat16, jnp.int8):
        return f"float rows that meet quantized weights must be bfloat16, not {rows_type}"
    if weights.scale.dtype == jnp.float16:
        return "the kernel cannot read float16 scales; cast them to float32, which is exact"
    if weights.groups > 1 and weights.group_size % 8:
        return (
            f"scale groups of {weights.group_size} rows; with float rows the kernel takes groups "
            "of a multiple of 8 rows, or one of any size"
        )
    return None


def _default_refusal(chip: Chip, problem: Problem) -> str | None:
    return None if problem.multiplies_integers else hardware.uncompiled_on_tpu(chip)


def _weight_gradient() -> WeightGradient:
    from jaxaclnn.moe.tpu.gradient import weight_gradient

    return weight_gradient


def _forward() -> Forward:
    from jaxaclnn.moe.tpu.passes import forward

    return forward


FORWARD = Backend(
    "pallas_tpu",
    _forward,
    GRADIENT_FIELDS,
    hardware.TPU,
    TpuGroupedMatmulTiles,
    default_tiles,
    _refusal,
    _default_refusal,
    tile_refusal,
    tile_size=lambda tiles: TileSize(tiles.block_rows, COLUMNS, 2 * tiles.depth),
)
WEIGHT_GRADIENT = FORWARD.for_pass(
    _weight_gradient, tile_size=lambda tiles: TileSize(tiles.block_rows, COLUMNS, COLUMNS)
)
