"""Tile sizes for the grouped matmul's `pallas_ampere` kernels."""

from dataclasses import dataclass, replace

from jaxaclnn.core import arguments
from jaxaclnn.core.numerics import round_up
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.errors import require
from jaxaclnn.moe.gpu.geometry import HALFWORDS, STRIP, DecodedGeometry, Geometry, packed_geometry
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Problem

COLUMNS = 128  # of a tile with float weights, and the rows of a tile of their gradient
ROWS_AT_ONCE = 32  # that a block copies
_SUM_REGISTERS = 160  # what a thread can spare for sums, beside a chunk of unpacked weights
_KIB = 1024


@dataclass(frozen=True)
class AmpereGroupedMatmulTiles:
    """Tile sizes for the grouped matmul's `pallas_ampere` kernels; pass one as `implementation=`.

    A block takes some rows of one expert, and 256 columns of 4-bit weights or 128 of any other.
    The gradient of the rows takes 128; that of float weights 128 by 128, and 32 rows in a step.

    Attributes:
        rows: a multiple of 8, up to 128. With float weights it is raised to 16, 32, 64 or 128.
        depth: the most bytes of a row of x that a stage holds: 64, 128 or 256. With quantized
            weights it counts entries, and at most 128 of them if those are decoded.
        stages: how many of them shared memory holds, from 2 to 8.
        interpret: run in Pallas' interpreter, on any device.
    """

    rows: int = 32
    depth: int = 128
    stages: int = 3
    interpret: bool = False

    def __post_init__(self) -> None:
        rows = arguments.static_int("rows", self.rows, 1, 128)
        require(rows % STRIP == 0, "rows", rows, f"a multiple of {STRIP}")
        depth = arguments.static_int("depth", self.depth, 1)
        require(depth in (64, 128, 256), "depth", depth, "64, 128 or 256")
        arguments.static_int("stages", self.stages, 2, 8)
        arguments.static_bool("interpret", self.interpret)


@dataclass(frozen=True)
class FloatGeometry:
    """How a call with float weights is cut up by some tiles."""

    tiles: AmpereGroupedMatmulTiles
    transposed: bool = False
    tile_columns: int = COLUMNS

    @property
    def tile_rows(self) -> int:
        return max(1 << (int(self.tiles.rows) - 1).bit_length(), 16)

    @property
    def row_warps(self) -> int:
        """The nearer to square a warp's share, the less it reads."""
        return 1 if self.tile_rows <= 32 else 2


def default_tiles(chip: Chip, problem: Problem) -> AmpereGroupedMatmulTiles:
    """By an expert's mean number of rows, then the stages that leave room for two blocks."""
    mean = len(problem.x) / max(problem.experts, 1)
    rows = next((size for size in (8, 16, 32, 64) if 1.5 * mean <= size), 128)
    tiles = AmpereGroupedMatmulTiles(rows, 128, 4)
    if isinstance(problem.weights, Packed):
        while _may_spill(packed_geometry(problem, tiles)):
            tiles = replace(tiles, rows=tiles.rows - STRIP)
    # Transposed, the depth is a piece of a row of weights, which should be long if memory counts.
    is_short = isinstance(problem.weights, Packed) and not problem.transposed
    if not problem.multiplies_integers and (is_short or rows > 32):
        tiles = replace(tiles, depth=64)
    while tiles.stages > 2 and _shared_bytes(tiles, problem) > chip.gpu.shared_bytes_of_each(2):
        tiles = replace(tiles, stages=tiles.stages - 1)
    return tiles


def tile_refusal(tiles: AmpereGroupedMatmulTiles, chip: Chip, problem: Problem) -> str | None:
    """Why a multiprocessor cannot hold these tiles, if it cannot."""
    if isinstance(problem.weights, Packed):
        needs = packed_geometry(problem, tiles).sum_registers
        if needs > _SUM_REGISTERS:
            return f"their sums need {needs} registers, and {_SUM_REGISTERS} are free"
    if (needs := _shared_bytes(tiles, problem)) > (most := chip.gpu.shared_bytes):
        return f"they need {needs // _KIB} KiB of shared memory, and there are {most // _KIB}"
    return None


def gradient_stages(tiles: AmpereGroupedMatmulTiles) -> int:
    """Of 16 KiB each: no more than fit any GPU."""
    return min(tiles.stages, 6)


def _may_spill(geometry: Geometry | DecodedGeometry) -> bool:
    if isinstance(geometry, DecodedGeometry) and geometry.transposed:  # it holds more of x
        return geometry.sum_registers + max(geometry.scale_registers, 16) > 112
    return geometry.sum_registers > 128


def _shared_bytes(tiles: AmpereGroupedMatmulTiles, problem: Problem) -> int:
    if not isinstance(problem.weights, Packed):
        rows = max(FloatGeometry(tiles).tile_rows, ROWS_AT_ONCE)
        return tiles.stages * tiles.depth * (rows + COLUMNS)
    geometry = packed_geometry(problem, tiles)
    if isinstance(geometry, DecodedGeometry):
        x = 2 * geometry.depth * round_up(tiles.rows, ROWS_AT_ONCE)
        return tiles.stages * (geometry.block_bytes + x) + (1 + geometry.has_offset) * _KIB
    stage = geometry.depth * (2 * HALFWORDS + round_up(geometry.operand_rows, ROWS_AT_ONCE))
    scales = round_up(tiles.stages * geometry.groups_per_stage * geometry.columns * 4, _KIB)
    return tiles.stages * stage + (1 + geometry.has_offset) * scales
