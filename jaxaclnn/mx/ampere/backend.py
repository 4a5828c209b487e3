"""XLA's dot with no wait for the host, which takes every call, on Hopper too."""

from dataclasses import dataclass, replace
from typing import Any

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


_EVERY_GPU: dict[str, Any] = {"hardware": replace(hardware.AMPERE, serves=lambda x: x.is_gpu)}
FORWARD = Backend(
    load=_forward,
    honours=FIELDS,
    default_tiles=lambda *_: Settings(),
    tile_size=lambda _: TileSize(columns=512, depth=64),
    **hardware.AS_AMPERE | _EVERY_GPU,
)
