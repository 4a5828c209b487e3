"""The TPU kernel, which takes every call."""

from jaxaclnn.dispatch import Backend, TileSize
from jaxaclnn.mx.problem import FIELDS, Forward
from jaxaclnn.mx.tpu.tiles import TpuMXTiles, default_tiles, tile_refusal
from jaxaclnn.pallas import hardware


def _forward() -> Forward:
    from jaxaclnn.mx.tpu.passes import forward

    return forward


FORWARD = Backend(
    "pallas_tpu",
    _forward,
    FIELDS,
    hardware.TPU,
    TpuMXTiles,
    default_tiles,
    tile_refusal=tile_refusal,
    tile_size=lambda tiles: TileSize(tiles.m, tiles.n, tiles.k),
)
