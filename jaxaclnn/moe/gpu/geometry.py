"""How a GPU's tiles cut up a call."""

import math
from dataclasses import dataclass
from typing import Any

from jaxaclnn.core.numerics import ceil_div, round_up
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Problem

HALFWORDS = 64  # a tile's width in weights' storage: each becomes one row of a product
CHUNK = 64  # the least k of an integer wgmma whose left operand is in registers
STRIP = 8  # the rows of x come in these, for TMA, wgmma and mma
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
class Geometry(Shares):
    """How a call with quantized weights is cut up by some tiles."""

    planes: int  # the columns in a halfword
    k: int
    groups: int
    has_bias: bool
    has_offset: bool

    @classmethod
    def of(cls, problem: Problem, tiles: Any) -> "Geometry":
        weights = problem.weights
        assert isinstance(weights, Packed)
        planes = 4 if weights.has_nibbles else 2
        extras = problem.bias is not None, weights.offset is not None
        return cls(tiles, planes, weights.shape[1], weights.groups, *extras)

    @property
    def columns(self) -> int:
        return self.planes * HALFWORDS

    @property
    def tile_rows(self) -> int:
        return self.row_shares * self.tiles.rows

    @property
    def tile_columns(self) -> int:
        return self.column_shares * self.columns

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


def quantizes_rows_of(k: int) -> bool:
    """Whether the quantizer takes such rows: it holds one in a warpgroup's registers."""
    return k % 16 == 0 and 512 <= k <= 16384
