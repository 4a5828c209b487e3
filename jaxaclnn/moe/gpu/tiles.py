"""Which calls the Hopper kernel covers, and its tile sizes."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from jaxaclnn import arguments
from jaxaclnn.chips import Chip
from jaxaclnn.errors import require
from jaxaclnn.moe.problem import Problem
from jaxaclnn.moe.weights import Int4Weights, QuantizedWeights
from jaxaclnn.numerics import ceil_div, round_up

HALFWORDS = 64  # a tile's width in weights' storage: each becomes one row of a wgmma
CHUNK = 64  # the least k of an integer wgmma whose left operand is in registers
STRIP = 8  # the rows of x come in these, for TMA and for wgmma
WARPGROUPS = 2  # that multiply
_SHARED_BYTES = 227 * 1024
_SUM_REGISTERS = 160  # what a thread can spare for sums, beside two chunks of unpacked weights


@dataclass(frozen=True)
class GpuGroupedMatmulTiles:
    """Tile sizes for the grouped matmul's Hopper kernel; pass one as `implementation=`.

    Two warpgroups multiply while a third loads. Each takes 128 bytes of a row of weights: 256
    columns of int4, or 128 of int8.

    Attributes:
        rows: the rows that a warpgroup multiplies at once, a multiple of 8. With the 8 more that
            CANN's bias takes, any number above 32 must be a multiple of 16.
        split: "rows" if the two share weights, as suits prefill; "columns" if they share rows.
        depth: the most of k that a stage holds: 64, 128 or 256.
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
class Geometry:
    """How one call is cut up by some tiles."""

    tiles: GpuGroupedMatmulTiles
    planes: int  # the columns in a halfword
    k: int
    groups: int
    has_bias: bool
    has_offset: bool

    @classmethod
    def of(cls, problem: Problem, tiles: GpuGroupedMatmulTiles) -> "Geometry":
        weights = problem.weights
        assert isinstance(weights, QuantizedWeights)
        planes = 4 if isinstance(weights, Int4Weights) else 2
        extras = problem.bias is not None, weights.offset is not None
        return cls(tiles, planes, weights.shape[1], weights.scale.shape[1], *extras)

    @property
    def columns(self) -> int:
        return self.planes * HALFWORDS

    @property
    def row_shares(self) -> int:
        return WARPGROUPS if self.tiles.split == "rows" else 1

    @property
    def column_shares(self) -> int:
        return WARPGROUPS // self.row_shares

    @property
    def size(self) -> int:
        """A scale group's share of k."""
        return self.k // self.groups

    @property
    def depth(self) -> int:
        """A stage's share of k: whole scale groups, or an equal part of one."""
        if self.groups == 1 or self.tiles.depth % self.size == 0:
            return min(self.tiles.depth, round_up(self.k, CHUNK))
        return math.gcd(self.tiles.depth, self.size)

    @property
    def steps(self) -> int:
        return ceil_div(self.k, self.depth)

    @property
    def groups_per_stage(self) -> int:
        """0 if a scale group takes several stages, or is the only one."""
        return self.depth // self.size if self.groups > 1 else 0

    @property
    def operand_rows(self) -> int:
        """x - 8 does not fit int8, so with a bias a strip of eights joins each wgmma."""
        return self.tiles.rows + STRIP * self.has_bias

    @property
    def legal(self) -> bool:
        """Whether there is an integer wgmma that wide."""
        return self.operand_rows <= 32 or self.operand_rows % 16 == 0

    @property
    def shared_bytes(self) -> int:
        scales = self.groups_per_stage * (1 + self.has_offset) * self.columns * 4
        weights, x = self.depth * 2 * HALFWORDS + scales, self.depth * self.operand_rows
        stage = self.column_shares * weights + self.row_shares * x
        return self.tiles.stages * stage + 3072  # barriers and alignment

    @property
    def sum_registers(self) -> int:
        """With several scale groups, float totals live beside the integer sums."""
        rows = self.operand_rows + (self.tiles.rows if self.groups > 1 else 0)
        return rows * self.planes // 2


def default_tiles(chip: Chip, problem: Problem) -> GpuGroupedMatmulTiles:
    """By an expert's mean number of rows, then as many stages as fit. Not measured."""
    mean = len(problem.x) / max(problem.weights.shape[0], 1)
    blocks = chip.multiprocessors
    if mean <= 16:  # bound by bandwidth; a tile starts up to 7 rows before its expert's
        tiles = GpuGroupedMatmulTiles(16 if mean <= 6 else 32, "columns", 128, 6, blocks)
    else:
        tiles = GpuGroupedMatmulTiles(32 if mean <= 48 else 128, "rows", 256, 4, blocks)
    # With two scale groups to a chunk, the compiler keeps parts of both groups' sums.
    spill_free = 96 if Geometry.of(problem, tiles).size < CHUNK else 128
    while (
        geometry := Geometry.of(problem, tiles)
    ).sum_registers > spill_free or not geometry.legal:
        tiles = replace(tiles, rows=tiles.rows - STRIP)
    while Geometry.of(problem, tiles).shared_bytes > _SHARED_BYTES:
        tiles = replace(tiles, stages=tiles.stages - 1)
    return tiles


def refusal(chip: Chip, problem: Problem) -> str | None:
    if not isinstance(problem.weights, QuantizedWeights):
        return "the kernel takes Int4Weights and Int8Weights, not floats"
    _, k, n = problem.weights.shape
    groups = problem.weights.scale.shape[1]
    if groups > 1 and k // groups != 32 and k // groups % CHUNK:
        return (
            f"scale groups of {k // groups} rows; the kernel takes one group, or groups of 32 or "
            f"a multiple of {CHUNK}"
        )
    rows = max(len(problem.x), problem.combine.num_rows if problem.combine else 0)
    if rows * (n + 4 * HALFWORDS) >= 2**31:
        return f"{rows} rows of {n} results are more than 32-bit offsets reach"
    return None


def misfit(problem: Problem, tiles: GpuGroupedMatmulTiles) -> str | None:
    """Why a multiprocessor cannot hold these tiles, if it cannot."""
    geometry = Geometry.of(problem, tiles)
    if not geometry.legal:
        rows = geometry.operand_rows
        return f"above 32, the rows (with 8 more for a bias) must come in 16s, and these are {rows}"
    if geometry.shared_bytes > _SHARED_BYTES:
        return f"they need {geometry.shared_bytes >> 10} KiB of shared memory, and there are 227"
    if geometry.sum_registers > _SUM_REGISTERS:
        return f"their sums need {geometry.sum_registers} registers, and {_SUM_REGISTERS} are free"
    return None
