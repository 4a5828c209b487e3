"""Tile sizes for the MX matmul's TPU kernel."""

import dataclasses
from dataclasses import dataclass

from jaxaclnn.core import arguments
from jaxaclnn.core.numerics import ceil_div, even_size, round_up
from jaxaclnn.dispatch.chips import LANES, Chip
from jaxaclnn.errors import require
from jaxaclnn.mx.format import BLOCK
from jaxaclnn.mx.problem import Problem

_K_STEP = 8 * BLOCK  # a tile's scales must fill whole groups of 8 sublanes
_SPARE_BYTES = 4 * 2**20  # for the compiler's own use


@dataclass(frozen=True)
class TpuMXTiles:
    """Tile sizes for the MX matmul's TPU kernel; pass one as `implementation=`.

    Attributes:
        m: the rows of the result that stay in VMEM while k is summed; a multiple of 128.
        n: its columns; a multiple of 128. The larger m and n, the less often an element is read
            and decoded.
        k: the rows of the operands that one step multiplies; a multiple of 256.
        interpret: run the kernel in Pallas' interpreter, on any device.
    """

    m: int
    n: int
    k: int
    interpret: bool = False

    def __post_init__(self) -> None:
        for name, step in (("m", LANES), ("n", LANES), ("k", _K_STEP)):
            size = arguments.static_int(name, getattr(self, name), step)
            require(size % step == 0, name, size, f"a multiple of {step}")
            object.__setattr__(self, name, size)
        arguments.static_bool("interpret", self.interpret)


def default_tiles(chip: Chip, problem: Problem) -> TpuMXTiles:
    """The smallest tiles that keep the matrix units busy, by the compiler's schedule.

    Larger ones would leave fewer steps behind which to hide the accumulator's transfers.
    """
    # A v6e has the most matrix throughput for each vector unit that decodes.
    largest = TpuMXTiles(1024, 2048 if chip.tpu.name == "v6e" else 1024, 512)
    m, n = problem.lhs.shape[1], problem.rhs.shape[1]
    width = chip.tpu.matrix_width
    return TpuMXTiles(_even(m, largest.m, LANES), _even(n, largest.n, width), largest.k)


def tile_refusal(tiles: TpuMXTiles, chip: Chip, problem: Problem) -> str | None:
    k, m, n = (max(size, 1) for size in (*problem.lhs.shape, problem.rhs.shape[1]))
    needs, most = vmem_bytes(fitted(tiles, k, m, n)), chip.tpu.vmem_bytes
    reason = f"they need {needs >> 20} MiB of VMEM, and a {chip.kind} has {most >> 20}"
    return reason if needs > most else None


def fitted(tiles: TpuMXTiles, k: int, m: int, n: int) -> TpuMXTiles:
    """`tiles`, no larger than the arrays call for."""
    return dataclasses.replace(
        tiles,
        m=min(tiles.m, round_up(m, LANES)),
        n=min(tiles.n, round_up(n, LANES)),
        k=min(tiles.k, round_up(k, _K_STEP)),
    )


def vmem_bytes(tiles: TpuMXTiles) -> int:
    """An upper bound on the VMEM that the kernel takes."""
    result = tiles.m * tiles.n * 4 * 5  # two buffers in, two out, and a step's product
    operands = tiles.k * (tiles.m + tiles.n) * 7  # two buffers with scales, two decoded copies
    return result + operands + _SPARE_BYTES


def _even(size: int, most: int, step: int) -> int:
    """The multiple of `step` that cuts `size` into the fewest, most equal tiles up to `most`."""
    return step * even_size(ceil_div(max(size, 1), step), most // step)
