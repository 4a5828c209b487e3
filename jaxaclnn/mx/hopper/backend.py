"""The Hopper kernel, which takes every call."""

from jaxaclnn.dispatch import Backend, TileSize
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.mx.hopper.tiles import STEP, GpuMXTiles, default_tiles
from jaxaclnn.mx.problem import FIELDS, Forward, Problem
from jaxaclnn.pallas import hardware


def _default_refusal(chip: Chip, problem: Problem) -> str | None:
    """On an H100 the kernel wins only where decoding one operand outweighs the dot."""
    narrow, wide = sorted((problem.lhs.shape[1], problem.rhs.shape[1]))
    if narrow <= 256 and wide >= 4096:
        return None
    return "at these sizes it is faster to decode the operands for XLA's dot"


def _forward() -> Forward:
    from jaxaclnn.mx.hopper.passes import forward

    return forward


FORWARD = Backend(
    "pallas_gpu",
    _forward,
    FIELDS,
    hardware.HOPPER,
    GpuMXTiles,
    default_tiles,
    default_refusal=_default_refusal,
    tile_size=lambda tiles: TileSize(tiles.m, tiles.n, tiles.stages * STEP),
)
