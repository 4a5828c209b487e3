"""Tile sizes for the grouped matmul's Hopper kernel."""

from dataclasses import dataclass, replace
from typing import Literal

from jaxaclnn.core import arguments
from jaxaclnn.core.numerics import round_up
from jaxaclnn.dispatch.chips import SHARED_BYTES, Chip
from jaxaclnn.errors import require
from jaxaclnn.moe.gpu.geometry import (
    CHUNK,
    HALFWORDS,
    STRIP,
    DecodedGeometry,
    Geometry,
    Shares,
    packed_geometry,
)
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Problem

WARPGROUPS = 2  # that multiply
SQUARE = 64  # with floats: a warpgroup's rows, a stage's depth, and the unit of k and n
_SUM_REGISTERS = 160  # what a thread can spare for sums, beside two chunks of unpacked weights


@dataclass(frozen=True)
class GpuGroupedMatmulTiles:
    """Tile sizes for the grouped matmul's Hopper kernel; pass one as `implementation=`.

    Two warpgroups multiply while a third loads. Each takes 128 bytes of a row of weights: 256
    columns of 4 bits, or 128 of 8; for the gradient of the rows, 128 of k. With float weights, each
    takes 64 rows, and 256 columns if they share weights or 64 if not; a stage holds 64 of k, so
    `rows` and `depth` do not count.

    Attributes:
        rows: the rows that a warpgroup multiplies at once, a multiple of 8. For integer products,
            with the 8 more that CANN's bias takes, any number above 32 must be a multiple of 16.
        split: "rows" if the two share weights, as suits prefill; "columns" if they share rows.
        depth: the most of k that a stage holds: 64, 128 or 256. Decoded weights take 128 at most.
        stages: how many of them shared memory holds.
        blocks: the thread blocks, which take the tiles in turn.
        interpret: run in Pallas' interpreter, on any device.
    """

    rows: int = 32
    split: Literal["rows", "columns"] = "rows"
    depth: int = 256
    stages: int = 3
    blocks: int = 132
    interpret: bool = False

    def __post_init__(self) -> None:
        rows = arguments.static_int("rows", self.rows, 1, 128)
        require(rows % STRIP == 0, "rows", rows, f"a multiple of {STRIP}")
        arguments.one_of("split", self.split, ("rows", "columns"))
        depth = arguments.static_int("depth", self.depth, 1)
        require(depth in (64, 128, 256), "depth", depth, "64, 128 or 256")
        arguments.static_int("stages", self.stages, 2, 16)
        arguments.static_int("blocks", self.blocks, 1, 2**16)
        arguments.static_bool("interpret", self.interpret)


@dataclass(frozen=True)
class FloatGeometry(Shares):
    """How a call with float weights is cut up by some tiles."""

    n: int
    transposed: bool = False

    @property
    def columns(self) -> int:
        """A warpgroup's, in 128s as the combine takes them."""
        return min(round_up(self.n, 2 * SQUARE), 4 * SQUARE) if self.row_shares > 1 else SQUARE

    @property
    def tile_rows(self) -> int:
        return self.row_shares * SQUARE

    @property
    def tile_columns(self) -> int:
        return self.column_shares * self.columns

    @property
    def shared_bytes(self) -> int:
        stage = 2 * SQUARE * (self.tile_rows + self.tile_columns)
        return self.tiles.stages * stage + WARPGROUPS * 4 * SQUARE**2 + 2048  # and the barriers


def default_tiles(chip: Chip, problem: Problem) -> GpuGroupedMatmulTiles:
    """By an expert's mean number of rows, then the stages that fit."""
    mean = len(problem.x) / max(problem.experts, 1)
    blocks = chip.gpu.multiprocessors
    if not isinstance(problem.weights, Packed):
        if mean <= 32:
            return GpuGroupedMatmulTiles(split="columns", stages=8, blocks=blocks)
        return GpuGroupedMatmulTiles(split="rows", stages=4, blocks=blocks)
    if mean <= 6:  # a tile starts up to 7 rows before its expert's; more stages read 3% slower
        tiles = GpuGroupedMatmulTiles(16, "columns", 128, 3, blocks)
    elif mean <= 16:
        tiles = GpuGroupedMatmulTiles(32, "columns", 128, 6, blocks)
    elif problem.multiplies_integers:
        tiles = GpuGroupedMatmulTiles(32 if mean <= 48 else 128, "rows", 256, 4, blocks)
    else:  # the more rows a warpgroup takes, the fewer times a weight is decoded
        tiles = GpuGroupedMatmulTiles(64 if mean <= 48 else 128, "columns", 128, 4, blocks)
    while not _suits_registers(packed_geometry(problem, tiles)):
        tiles = replace(tiles, rows=tiles.rows - STRIP)
    while _shared_bytes(packed_geometry(problem, tiles)) > SHARED_BYTES:
        tiles = replace(tiles, stages=tiles.stages - 1)
    return tiles


def tile_refusal(tiles: GpuGroupedMatmulTiles, chip: Chip, problem: Problem) -> str | None:
    """Why a multiprocessor cannot hold these tiles, if it cannot."""
    if not isinstance(problem.weights, Packed):
        return _too_large(FloatGeometry(tiles, problem.columns).shared_bytes)
    geometry = packed_geometry(problem, tiles)
    if isinstance(geometry, Geometry) and not _is_legal(geometry):
        rows = geometry.operand_rows
        return f"above 32, the rows (with 8 more for a bias) must come in 16s, and these are {rows}"
    if reason := _too_large(_shared_bytes(geometry)):
        return reason
    if geometry.sum_registers > _SUM_REGISTERS:
        return f"their sums need {geometry.sum_registers} registers, and {_SUM_REGISTERS} are free"
    return None


def gradient_geometry(tiles: GpuGroupedMatmulTiles, n: int) -> FloatGeometry:
    """The weight gradient's warpgroups always share the cotangent; it takes the stages that fit."""
    geometry = FloatGeometry(replace(tiles, split="rows"), n)
    while geometry.shared_bytes > SHARED_BYTES:
        geometry = FloatGeometry(replace(geometry.tiles, stages=geometry.tiles.stages - 1), n)
    return geometry


def _suits_registers(geometry: Geometry | DecodedGeometry) -> bool:
    """Whether there is an instruction for its sums, and room for them without spilling."""
    if isinstance(geometry, DecodedGeometry):
        return geometry.sum_registers + geometry.scale_registers <= 128
    # With two scale groups to a chunk, the compiler keeps parts of both groups' sums.
    return _is_legal(geometry) and geometry.sum_registers <= (96 if geometry.size < CHUNK else 128)


def _is_legal(geometry: Geometry) -> bool:
    """Whether there is an integer wgmma that wide."""
    return geometry.operand_rows <= 32 or geometry.operand_rows % 16 == 0


def _shared_bytes(geometry: Geometry | DecodedGeometry) -> int:
    if isinstance(geometry, DecodedGeometry):
        weights, x = geometry.block_bytes, 2 * geometry.depth * geometry.tiles.rows
    else:
        scales = geometry.groups_per_stage * (1 + geometry.has_offset) * geometry.columns * 4
        weights, x = geometry.depth * 2 * HALFWORDS + scales, geometry.depth * geometry.operand_rows
    stage = geometry.column_shares * weights + geometry.row_shares * x
    return geometry.tiles.stages * stage + 3072  # barriers and alignment


def _too_large(shared_bytes: int) -> str | None:
    if shared_bytes <= SHARED_BYTES:
        return None
    needs, most = shared_bytes >> 10, SHARED_BYTES >> 10
    return f"they need {needs} KiB of shared memory, and there are {most}"
