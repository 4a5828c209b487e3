"""The `pallas_ampere` kernels, which take the calls that Hopper's do."""

from jaxaclnn.dispatch import TileSize
from jaxaclnn.moe.ampere.tiles import AmpereGroupedMatmulTiles, default_tiles, tile_refusal
from jaxaclnn.moe.gpu.geometry import HALFWORDS
from jaxaclnn.moe.hopper import backend as hopper
from jaxaclnn.moe.problem import Forward, WeightGradient
from jaxaclnn.pallas import hardware


def _forward() -> Forward:
    from jaxaclnn.moe.ampere.family import FAMILY

    return FAMILY.forward


def _weight_gradient() -> WeightGradient:
    from jaxaclnn.moe.ampere.floats import weight_gradient

    return weight_gradient


FORWARD = hopper.FORWARD.for_pass(
    _forward,
    **hardware.AS_AMPERE,
    tiles=AmpereGroupedMatmulTiles,
    default_tiles=default_tiles,
    tile_refusal=tile_refusal,
    tile_size=lambda tiles: TileSize(tiles.rows, 4 * HALFWORDS, tiles.stages * tiles.depth),
)
WEIGHT_GRADIENT = FORWARD.for_pass(_weight_gradient, tile_size=lambda _: TileSize())
ROW_SUMS = hopper.ROW_SUMS.for_pass(hopper.ROW_SUMS.load, **hardware.AS_AMPERE)
