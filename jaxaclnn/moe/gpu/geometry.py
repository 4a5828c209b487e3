"""How a GPU's tiles cut up a call."""

import math
from dataclasses import dataclass
from typing import Any

from jaxaclnn.core.numerics import ceil_div, round_up
from jaxaclnn.moe.packed import Element, Packed
from jaxaclnn.moe.problem import Problem

HALFWORDS = 64  # a tile's width in weights' storage: each becomes one row of a product
CHUNK = 64  # the least k of an integer wgmma whose left operand is in registers
STRIP = 8  # the rows of x come in these, for TMA, wgmma and mma
BLOCK = 128  # the most of k in a stage that is decoded, and of n if it is transposed
COMBINE_UNIT = 128  # of the width of the rows that are summed: a column for each thread


@dataclass(frozen=True)
class Shares:
    """How a block's warpgroups divide a tile. Hopper's tiles `split` it between two."""

    tiles: Any

    @property
    def row_shares(self) -> int:
        return 1 + (getattr(self.tiles, "split", None) == "rows")

    @property
    def column_shares(self) -> int:
        return 1 + (getattr(self.tiles, "split", None) == "columns")


@dataclass(frozen=True)
class PackedGeometry(Shares):
    """How a call with quantized weights is cut up by some tiles."""

    planes: int  # the columns in a halfword

    @property
    def columns(self) -> int:
        """Of a warpgroup's results."""
        return self.planes * HALFWORDS

    @property
    def adjacent_columns(self) -> int:
        """Of the results that one thread holds."""
        return self.planes

    @property
    def tile_rows(self) -> int:
        return self.row_shares * self.tiles.rows

    @property
    def tile_columns(self) -> int:
        return self.column_shares * self.columns


@dataclass(frozen=True)
class Geometry(PackedGeometry):
    """With int8 rows and integer weights."""

    k: int
    groups: int
    has_bias: bool
    has_offset: bool

    @classmethod
    def of(cls, problem: Problem, tiles: Any) -> "Geometry":
        weights = problem.weights
        assert isinstance(weights, Packed)
        extras = problem.bias is not None, weights.offset is not None
        return cls(tiles, planes_of(weights), weights.shape[1], weights.groups, *extras)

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
        """x - 8 does not fit int8, so with a bias a strip of eights joins each product."""
        return self.tiles.rows + STRIP * self.has_bias

    @property
    def sum_registers(self) -> int:
        """With several scale groups, float totals live beside the integer sums."""
        rows = self.operand_rows + (self.tiles.rows if self.groups > 1 else 0)
        return rows * self.planes // 2


@dataclass(frozen=True)
class DecodedGeometry(PackedGeometry):
    """With weights that are decoded to bfloat16. A stage holds a block of them, and its scales."""

    element: Element
    scale_type: Any
    has_offset: bool
    group_size: int | None  # None for a single group
    transposed: bool
    x_columns: int

    @classmethod
    def of(cls, problem: Problem, tiles: Any) -> "DecodedGeometry":
        weights = problem.weights
        assert isinstance(weights, Packed)
        size = weights.group_size if weights.groups > 1 else None
        kind = weights.element, weights.scale.dtype, weights.offset is not None, size
        return cls(tiles, planes_of(weights), *kind, problem.transposed, problem.x.shape[1])

    @property
    def columns(self) -> int:
        return BLOCK if self.transposed else super().columns

    @property
    def adjacent_columns(self) -> int:
        return 1 if self.transposed else self.planes

    @property
    def depth(self) -> int:
        """A stage's share of the columns of x."""
        return min(self.tiles.depth, BLOCK, round_up(self.x_columns or 1, CHUNK))

    @property
    def steps(self) -> int:
        return ceil_div(self.x_columns, self.depth)

    @property
    def block(self) -> tuple[int, int]:
        """Its k and n."""
        return (self.columns, self.depth) if self.transposed else (self.depth, self.columns)

    @property
    def halfwords_shape(self) -> tuple[int, int]:
        return self.block[0], self.block[1] // self.planes

    @property
    def rows_to_a_scale(self) -> int:
        """Within a block, which holds whole groups or lies in one."""
        return min(self.group_size or BLOCK, self.block[0])

    @property
    def scales_shape(self) -> tuple[int, int]:
        return self.block[0] // self.rows_to_a_scale, self.block[1]

    @property
    def block_bytes(self) -> int:
        """With its scales and offsets."""
        scales = math.prod(self.scales_shape) * self.scale_type.itemsize * (1 + self.has_offset)
        return 2 * math.prod(self.halfwords_shape) + scales

    @property
    def products(self) -> int:
        """That a warpgroup sums, each for 64 columns of the results."""
        return self.columns // HALFWORDS

    @property
    def sum_registers(self) -> int:
        return self.tiles.rows * self.products // 2

    @property
    def scale_registers(self) -> int:
        """Room for float32 scales and offsets: transposed, a thread has many columns."""
        return 16 * (1 + self.has_offset) if self.transposed and self.scale_type.itemsize > 2 else 0


def packed_geometry(problem: Problem, tiles: Any) -> Geometry | DecodedGeometry:
    return (Geometry if problem.multiplies_integers else DecodedGeometry).of(problem, tiles)


def planes_of(weights: Packed) -> int:
    return 4 if weights.has_nibbles else 2


def quantizes_rows_of(k: int) -> bool:
    """Whether the quantizer takes such rows: it holds one in a warpgroup's registers."""
    return k % 16 == 0 and 512 <= k <= 16384
