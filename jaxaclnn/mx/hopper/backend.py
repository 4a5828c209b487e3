"""The Hopper kernel, which takes every call."""

from jaxaclnn.dispatch import Backend, TileSize
from jaxaclnn.mx.hopper.tiles import STEP, GpuMXTiles, default_tiles
from jaxaclnn.mx.problem import FIELDS, Forward
from jaxaclnn.pallas import hardware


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
    tile_size=lambda tiles: TileSize(tiles.m, tiles.n, tiles.stages * STEP),
)
