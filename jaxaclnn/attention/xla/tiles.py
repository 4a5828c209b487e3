"""Tile sizes for the XLA back end."""

from dataclasses import dataclass

from jaxaclnn.core import arguments
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.errors import require


@dataclass(frozen=True)
class AttentionTiles:
    """Tile sizes for attention's XLA back end; pass one as `implementation=`.

    Attributes:
        shapes: (query rows, keys) of each kind of tile. Every sequence is cut into the cheapest
            mix of them. More kinds waste less work and take longer to compile.
        overhead: the fixed cost of a tile, counted in rows. Raise it to get fewer, larger tiles.
    """

    shapes: tuple[tuple[int, int], ...]
    overhead: int = 16

    def __post_init__(self) -> None:
        sizes = arguments.indices("shapes", self.shapes)
        arguments.shape("shapes", sizes, kinds=None, rows_and_keys=2)
        require(sizes.size and sizes.min() > 0, "shapes", self.shapes, "positive sizes")
        arguments.static_int("overhead", self.overhead, 0)
        object.__setattr__(self, "shapes", tuple(sorted(map(tuple, sizes.tolist()))))

    def keys_for(self, rows: int) -> int:
        """The key count that goes with a tile of `rows`, which a short array may have cut."""
        return next(keys for most, keys in self.shapes if most >= rows)


def default_tiles(chip: Chip, *call: object) -> AttentionTiles:
    """Tiles affect speed and rounding only."""
    if chip.is_cpu:
        return AttentionTiles(((256, 256), (96, 96), (64, 64), (32, 32)))
    # Each step of a loop costs an accelerator a launch, so tiles are large. Not measured.
    return AttentionTiles(((1024, 1024), (256, 256)), overhead=256)
