"""Which calls the Hopper kernels take."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxaclnn.dispatch import Backend, TileSize
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.moe.gpu.geometry import BLOCK, CHUNK, COMBINE_UNIT, HALFWORDS
from jaxaclnn.moe.hopper.tiles import (
    SQUARE,
    WARPGROUPS,
    GpuGroupedMatmulTiles,
    default_tiles,
    tile_refusal,
)
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import GRADIENT_FIELDS, Forward, Problem, RowSum, RowSums, WeightGradient
from jaxaclnn.pallas import hardware

_HALVES = jnp.bfloat16, jnp.float16


def _refusal(chip: Chip, problem: Problem) -> str | None:
    weights = problem.weights
    if isinstance(weights, Packed):
        rows = problem.x.dtype
        reason = _decoding_refusal(rows, weights) if problem.decodes else _group_refusal(weights)
    elif weights.dtype not in _HALVES or (
        problem.x.dtype != weights.dtype and not problem.rounds_x
    ):
        types = f"{problem.x.dtype} and {weights.dtype}"
        reason = f"float rows and weights must both be bfloat16 or both float16, not {types}"
    else:
        reason = None
    return reason or _size_refusal(max(len(problem.x), problem.rows), problem.columns)


def _group_refusal(weights: Packed) -> str | None:
    k, groups = weights.shape[1], weights.groups
    if groups > 1 and k // groups != 32 and k // groups % CHUNK:
        return (
            f"scale groups of {k // groups} rows; the kernel takes one group, or groups of 32 or "
            f"a multiple of {CHUNK}"
        )
    return None


def _decoding_refusal(rows: DTypeLike, weights: Packed) -> str | None:
    size = weights.group_size
    if rows not in (jnp.bfloat16, jnp.int8):
        return f"the kernel decodes weights to bfloat16, so float rows must be that, not {rows}"
    if weights.groups > 1 and size not in (16, 32, 64) and size % BLOCK:
        return (
            f"scale groups of {size} rows; with float rows the kernel takes one group, or groups "
            f"of 16, 32, 64 or a multiple of {BLOCK}"
        )
    return None


def _sum_refusal(chip: Chip, call: RowSum) -> str | None:
    if call.rows.dtype not in (*_HALVES, jnp.float32):
        return f"the kernel sums float16, bfloat16 and float32, not {call.rows.dtype}"
    return _size_refusal(max(len(call.rows), call.combine.num_rows), call.rows.shape[1])


def _narrow_rows(chip: Chip, call: RowSum) -> str | None:
    width = call.rows.shape[1]
    return (
        f"the kernel would pad rows of {width} to {COMBINE_UNIT}"
        if 2 * width < COMBINE_UNIT
        else None
    )


def _size_refusal(rows: int, n: int) -> str | None:
    if n > COMBINE_UNIT * (2**16 - 4):
        return f"rows of {n} results are more than a grid of thread blocks reaches"
    if rows * (n + 4 * HALFWORDS) >= 2**31:
        return f"{rows} rows of {n} results are more than 32-bit offsets reach"
    return None


def _tile_size(tiles: GpuGroupedMatmulTiles) -> TileSize:
    """The largest for any type of weights."""
    rows, columns = max(tiles.rows, SQUARE), 4 * HALFWORDS
    if tiles.split == "rows":
        return TileSize(WARPGROUPS * rows, columns, tiles.stages * tiles.depth)
    return TileSize(rows, WARPGROUPS * columns, tiles.stages * tiles.depth)


def _forward() -> Forward:
    from jaxaclnn.moe.hopper.family import FAMILY

    return FAMILY.forward


def _weight_gradient() -> WeightGradient:
    from jaxaclnn.moe.hopper.gradient import weight_gradient

    return weight_gradient


def _row_sums() -> RowSums:
    from jaxaclnn.moe.gpu.passes import row_sums

    return row_sums


FORWARD = Backend(
    "pallas_gpu",
    _forward,
    GRADIENT_FIELDS,
    hardware.HOPPER,
    GpuGroupedMatmulTiles,
    default_tiles,
    _refusal,
    tile_refusal=tile_refusal,
    exported_only_if_named=lambda _, problem: not problem.multiplies_integers,
    tile_size=_tile_size,
)
WEIGHT_GRADIENT = FORWARD.for_pass(_weight_gradient)
ROW_SUMS = Backend(
    "pallas_gpu",
    _row_sums,
    frozenset(RowSum._fields),
    hardware.HOPPER,
    default_tiles=lambda *_: GpuGroupedMatmulTiles(),
    refusal=_sum_refusal,
    default_refusal=_narrow_rows,
    exported_only_if_named=lambda *_: True,
)
