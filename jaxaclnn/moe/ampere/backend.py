"""The `pallas_ampere` kernels, which take the calls that Hopper's do."""

from jaxaclnn.moe.ampere.tiles import AmpereGroupedMatmulTiles, default_tiles, tile_refusal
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
)
WEIGHT_GRADIENT = FORWARD.for_pass(_weight_gradient)
ROW_SUMS = hopper.ROW_SUMS.for_pass(hopper.ROW_SUMS.load, **hardware.AS_AMPERE)
