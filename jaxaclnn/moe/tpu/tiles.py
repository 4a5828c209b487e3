"""Tile sizes for the grouped matmul's TPU kernel."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxaclnn.core import arguments
from jaxaclnn.core.numerics import ceil_div, round_up
from jaxaclnn.dispatch.chips import LANES, Chip
from jaxaclnn.errors import require
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Combine, Problem

ROW_UNIT = 32  # the rows of one vector register of int8
COLUMNS = 8 * LANES  # the int4 columns of one register of words
MOST_UNROLLED_GROUPS = 16
_DECODED_DEPTH = 1024  # a step then decodes as many elements as one of the MX kernel does
_SMEM_WORDS = 240_000  # of the 2^18 that there are


@dataclass(frozen=True)
class TpuGroupedMatmulTiles:
    """Tile sizes for the grouped matmul's TPU kernel; pass one as `implementation=`.

    A tile is always 1024 columns wide, which is one vector register of packed words. Float weights
    go into one dot, so `depth` and `dot_depth` do not count for them. Weights that are decoded to
    bfloat16 take one dot for each `depth`, or for each 1024 in the gradient of the rows.

    Attributes:
        rows: the rows multiplied at once, a multiple of 32.
        block_rows: the rows fetched at once, a multiple of 32 and at least `rows`.
        depth: about how much of k one step of the inner loop takes, a multiple of 128.
        dot_depth: how much of that goes into one dot, a multiple of 128.
        fuse_combine: sum the rows into their tokens in VMEM, which has to hold 8 KiB a token.
        interpret: run in Pallas' interpreter, on any device.
    """

    rows: int = 128
    block_rows: int = 1024
    depth: int = 2048
    dot_depth: int = 1024
    fuse_combine: bool = True
    interpret: bool = False

    def __post_init__(self) -> None:
        units = {"rows": ROW_UNIT, "block_rows": ROW_UNIT, "depth": LANES, "dot_depth": LANES}
        for name, unit in units.items():
            size = arguments.static_int(name, getattr(self, name), 1)
            require(size % unit == 0, name, size, f"a multiple of {unit}")
        require(self.block_rows >= self.rows, "block_rows", self.block_rows, "at least `rows`")
        arguments.static_bool("fuse_combine", self.fuse_combine)
        arguments.static_bool("interpret", self.interpret)


_SMALLEST = TpuGroupedMatmulTiles(ROW_UNIT, ROW_UNIT, 512, fuse_combine=False)


def default_tiles(chip: Chip, problem: Problem) -> TpuGroupedMatmulTiles:
    """The first that fits VMEM, from the fastest down."""
    m, experts = len(problem.x), problem.experts
    # With this many rows, multiplying takes as long as unpacking the weights beside it.
    balanced = chip.tpu.matrix_width
    # Found on the schedules. TPU7x sums in float32, which holds 1024 products of int8 exactly.
    dot_depth = 128 if chip.tpu.matrix_width == LANES else 1024
    rows = min(balanced, round_up(2 * m // max(experts, 1) + 1, ROW_UNIT))
    block_rows = max(min(8 * rows, round_up(m, ROW_UNIT)), rows)
    fastest = TpuGroupedMatmulTiles(rows, block_rows, dot_depth=dot_depth)
    if problem.decodes:
        fastest = replace(fastest, depth=_DECODED_DEPTH)
    shorter = replace(fastest, block_rows=rows)
    unfused = [replace(tiles, fuse_combine=False) for tiles in (fastest, shorter)]
    options = (fastest, shorter, *unfused)
    return next((tiles for tiles in options if not tile_refusal(tiles, chip, problem)), _SMALLEST)


def tile_refusal(tiles: TpuGroupedMatmulTiles, chip: Chip, problem: Problem) -> str | None:
    """Why the chip's memories cannot hold these tiles, if they cannot."""
    needed = vmem_bytes(problem, tiles)
    if needed > chip.tpu.vmem_bytes * 7 // 8:
        return f"tiles over k = {problem.x.shape[1]} need {needed >> 20} MiB, more than fits VMEM"
    m, experts = len(problem.x), problem.experts
    visits = ceil_div(m, tiles.block_rows) + min(experts, m)
    if 4 * visits + (m + tiles.rows if _fused(problem, tiles) else 0) > _SMEM_WORDS:
        return f"the indices for {m} rows of {experts} experts do not fit the scalar memory"
    return None


def vmem_bytes(problem: Problem, tiles: TpuGroupedMatmulTiles) -> int:
    """An upper estimate: two buffers for each block, and room for what the registers spill."""
    weights, combine = problem.weights, _fused(problem, tiles)
    out_rows = tiles.block_rows if combine is None else combine.num_rows
    k, out = round_up(problem.x.shape[1], LANES), round_up(out_rows, 8) * COLUMNS * 4
    if not isinstance(weights, Packed):  # a third copy of the operands, for the one dot
        operands = 2 * k * (COLUMNS + tiles.block_rows) + 4 * LANES * tiles.block_rows
        return 3 * operands + 2 * out + 24 * tiles.rows * COLUMNS + 2**21
    if problem.decodes:
        return _decoding_bytes(weights, problem.transposed, tiles) + 2 * out
    groups = weights.groups
    matrix = k * COLUMNS // (2 if weights.has_nibbles else 1)
    scales = (2 * round_up(groups, 8) + 8) * COLUMNS * 4
    rows = tiles.block_rows * (k + 4 * LANES)
    # The compiler may keep the products of every unrolled dot at once.
    dots = max(min(groups, MOST_UNROLLED_GROUPS), min(k, tiles.depth) // tiles.dot_depth)
    products = 4 * (6 + dots) * (tiles.rows + ROW_UNIT)
    spills = (products + 4 * min(k, tiles.depth)) * COLUMNS + 2**21
    return 2 * (matrix + scales + rows + out) + spills


def _decoding_bytes(weights: Packed, transposed: bool, tiles: TpuGroupedMatmulTiles) -> int:
    """All but the result."""
    block = decoded_block(weights, transposed)
    matrix = block.rows * block.columns // (2 if weights.has_nibbles else 1)
    # Two buffers, the float32 copy, and that again for what widening spills.
    scales = 4 * 4 * round_up(block.groups, ROW_UNIT) * block.columns
    extras = scales if weights.offset is not None else 2 * 8 * COLUMNS * 4  # or the factors
    rows = tiles.block_rows * (2 * (block.columns if transposed else block.rows) + 4 * LANES)
    # The compiler may keep a step's elements, scales and offsets in float32, and every cast.
    step = 20 * (COLUMNS if transposed else min(block.rows, tiles.depth))
    return 2 * (matrix + rows) + scales + extras + (step + 24 * tiles.rows) * COLUMNS + 2**21


def gradient_vmem_bytes(tiles: TpuGroupedMatmulTiles) -> int:
    """Likewise for the weight gradient, whose blocks are at most 1024 by 1024."""
    return (16 * COLUMNS + 8 * tiles.block_rows + 24 * tiles.rows) * COLUMNS + 2**21


class DecodedBlock(NamedTuple):
    """What is fetched of one expert. It may reach past the matrix, so that steps are whole."""

    rows: int
    columns: int
    groups: int  # the rows of scales
    has_every_group: bool  # or only those of its own rows


def decoded_block(weights: Packed, transposed: bool) -> DecodedBlock:
    _, k, n = weights.shape
    # Narrow types are packed along sublanes, and bytes are widened in whole registers.
    every_group = round_up(weights.groups, ROW_UNIT if weights.scale.dtype.itemsize == 1 else 1)
    if not transposed:
        return DecodedBlock(round_up(k, LANES), COLUMNS, every_group, True)
    # Part of the scales can be fetched only in multiples of 8 rows.
    is_cut = k > COLUMNS and COLUMNS % (8 * weights.group_size) == 0
    groups = COLUMNS // weights.group_size if is_cut else every_group
    return DecodedBlock(COLUMNS, round_up(n, COLUMNS), groups, not is_cut)


def groups_per_span(size: int) -> int:
    """How many scale groups of `size` rows it takes to end on a register's last lane."""
    return LANES // math.gcd(size, LANES)


def _fused(problem: Problem, tiles: TpuGroupedMatmulTiles) -> Combine | None:
    return problem.combine if tiles.fuse_combine else None
