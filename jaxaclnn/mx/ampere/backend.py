"""XLA's dot with no wait for the host, which takes every call, on Hopper too."""

from dataclasses import dataclass, replace

from jaxaclnn.dispatch import Backend, TileSize
from jaxaclnn.mx.problem import FIELDS, Forward
from jaxaclnn.pallas import hardware


@dataclass(frozen=True)
class Settings:
    """In place of tiles, since XLA chooses those."""

    interpret: bool = False


def _forward() -> Forward:
    from jaxaclnn.mx.ampere.passes import forward

    return forward


_AMPERE = Backend(
    load=_forward,
    honours=FIELDS,
    default_tiles=lambda *_: Settings(),
    tile_size=lambda _: TileSize(columns=512, depth=64),
    **hardware.AS_AMPERE,
)
FORWARD = replace(_AMPERE, hardware=replace(hardware.AMPERE, serves=lambda chip: chip.is_gpu))
