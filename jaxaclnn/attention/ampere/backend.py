"""The `pallas_ampere` kernels, which take the calls that Hopper's do."""

from jaxaclnn.attention.ampere import tiles
from jaxaclnn.attention.hopper import backend as hopper
from jaxaclnn.attention.problem import Backward, Forward
from jaxaclnn.pallas import hardware


def _forward() -> Forward:
    from jaxaclnn.attention.ampere.kernels import forward

    return forward


def _backward() -> Backward:
    from jaxaclnn.attention.ampere.kernels import backward

    return backward


FORWARD = hopper.FORWARD.for_pass(
    _forward,
    **hardware.AS_AMPERE,
    tiles=tiles.AmpereAttentionTiles,
    default_tiles=tiles.default_tiles,
    tile_refusal=tiles.forward_refusal,
)
BACKWARD = FORWARD.for_pass(_backward, tile_refusal=tiles.backward_refusal)
