"""Tile sizes for the XLA back end."""

from dataclasses import dataclass

from jaxaclnn.core import arguments
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.errors import require


@dataclass(frozen=True)
class GroupedMatmulTiles:
    """Tile sizes for the grouped matmul's XLA back end; pass one as `implementation=`.

    Attributes:
        rows: the row counts a tile may have. Every expert's rows are cut into the cheapest mix of
            them. More sizes waste less work and take longer to compile.
        slab: about how many of an expert's weights are unpacked and multiplied at once.
        overhead: the cost of one pass over an expert's weights, counted in rows.
        combine_rows: the output rows that the combine sums at once.
    """

    rows: tuple[int, ...]
    slab: int = 2**22
    overhead: int = 12
    combine_rows: int = 32

    def __post_init__(self) -> None:
        sizes = arguments.indices("rows", self.rows)
        arguments.shape("rows", sizes, sizes=None)
        require(sizes.size and sizes.min() > 0, "rows", self.rows, "positive sizes")
        arguments.static_int("slab", self.slab, 1)
        arguments.static_int("overhead", self.overhead, 0)
        arguments.static_int("combine_rows", self.combine_rows, 1)
        object.__setattr__(self, "rows", tuple(sizes.tolist()))


# Each step of a loop costs an accelerator a launch, so tiles are large. Not measured.
ACCELERATOR_COMBINE_ROWS = 4096


def default_tiles(chip: Chip, *call: object) -> GroupedMatmulTiles:
    """Tiles affect speed and float rounding only."""
    if chip.is_cpu:
        return GroupedMatmulTiles((256, 128, 48, 16, 4))
    return GroupedMatmulTiles((1024, 128), 2**26, 256, ACCELERATOR_COMBINE_ROWS)
