"""Tile sizes for the MX matmul's Hopper kernel."""

import dataclasses
from dataclasses import dataclass

from jaxaclnn.core import arguments
from jaxaclnn.core.numerics import ceil_div, round_up
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.errors import require
from jaxaclnn.mx.format import BLOCK
from jaxaclnn.mx.problem import Problem
from jaxaclnn.pallas.hardware import HOPPER_BUFFER_BYTES

STEP = 2 * BLOCK  # the rows of the operands that one stage holds
ROWS = 128  # of the result, for each computing warpgroup
STRIP = 64  # the bfloat16 columns in a swizzled row of 128 bytes


@dataclass(frozen=True)
class GpuMXTiles:
    """Tile sizes for the MX matmul's Hopper kernel; pass one as `implementation=`.

    Attributes:
        m: the rows of the result that one block computes: 128 or 256, for one or two warpgroups.
        n: its columns: 64 or 128.
        stages: how many steps of 64 rows of the operands are in shared memory at once; at least 3.
        interpret: run the kernel in Pallas' interpreter, on any device.
    """

    m: int
    n: int
    stages: int = 4
    interpret: bool = False

    def __post_init__(self) -> None:
        for name, least in (("m", ROWS), ("n", STRIP)):
            size = arguments.static_int(name, getattr(self, name))
            require(size in (least, 2 * least), name, size, f"{least} or {2 * least}")
            object.__setattr__(self, name, size)
        object.__setattr__(self, "stages", arguments.static_int("stages", self.stages, 3))
        most = HOPPER_BUFFER_BYTES // _stage_bytes(self.m, self.n)
        require(self.stages <= most, "stages", self.stages, f"the {most} that fit, or fewer")
        arguments.static_bool("interpret", self.interpret)


def default_tiles(chip: Chip, problem: Problem) -> GpuMXTiles:
    """The largest tiles that give over half of the multiprocessors work."""
    m, n = problem.lhs.shape[1], problem.rhs.shape[1]
    for tiles in (GpuMXTiles(256, 128, 5), GpuMXTiles(256, 64, 6)):
        if 2 * ceil_div(m, tiles.m) * ceil_div(n, tiles.n) > chip.gpu.multiprocessors:
            return tiles
    return GpuMXTiles(128, 64, 6)


def fitted(tiles: GpuMXTiles, m: int, n: int) -> GpuMXTiles:
    """`tiles`, no larger than the result calls for."""
    return dataclasses.replace(
        tiles, m=min(tiles.m, round_up(m, ROWS)), n=min(tiles.n, round_up(n, STRIP))
    )


def _stage_bytes(m: int, n: int) -> int:
    elements, decoded, factors = STEP * (m + n), 2 * STEP * n, 2 * (STEP // BLOCK) * (m + n)
    return elements + decoded + factors
