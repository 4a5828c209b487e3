"""Tile sizes for attention's Hopper kernels, and how those fit in shared memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxaclnn.attention.problem import Operands, Problem
from jaxaclnn.core import arguments
from jaxaclnn.core.numerics import round_up
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.errors import require, unfit_tiles
from jaxaclnn.pallas.hardware import HOPPER_BUFFER_BYTES

SHARE = 64  # the rows of one wgmma, and so a computing warpgroup's share of a tile
WARPGROUPS = 2  # that compute; one more loads
TILE = WARPGROUPS * SHARE
WIDTH_MULTIPLE = 64  # 128 bytes, the widest swizzle
_STEPS = (32, 64, 128)
_KIB = 1024


@dataclass(frozen=True)
class GpuAttentionTiles:
    """Tile sizes for attention's Hopper kernels; pass one as `implementation=`.

    A kernel keeps 128 rows or keys in shared memory and takes the other side in steps of 32, 64
    or 128. Large steps are faster until the registers run out. A step that does not fit in shared
    memory twice raises `AclnnError`.

    Attributes:
        forward_keys: the keys in a step of the forward kernel.
        backward_keys: the keys in a step of the kernel for the query's gradient.
        backward_rows: the query rows in a step of the kernel for the other two gradients.
        stages: the most steps held in shared memory at once, from 2 to 8.
        blocks: the thread blocks that share the tiles; best one for each multiprocessor.
        interpret: run the kernels in Pallas' interpreter, on any platform.
    """

    forward_keys: int = 128
    backward_keys: int = 128
    backward_rows: int = 64
    stages: int = 4
    blocks: int = 132
    interpret: bool = False

    def __post_init__(self) -> None:
        for name in ("forward_keys", "backward_keys", "backward_rows"):
            size = arguments.static_int(name, getattr(self, name))
            require(size in _STEPS, name, size, "32, 64 or 128")
            object.__setattr__(self, name, size)
        object.__setattr__(self, "stages", arguments.static_int("stages", self.stages, 2, 8))
        object.__setattr__(self, "blocks", arguments.static_int("blocks", self.blocks, 1, 2**15))
        arguments.static_bool("interpret", self.interpret)


class Buffers(NamedTuple):
    """How a kernel divides shared memory."""

    tiles: int  # with two, the next tile arrives while this one is worked on
    stages: int
    outgoing_width: int  # results leave in strips of this many columns


def default_tiles(chip: Chip, problem: Problem, operands: Operands) -> GpuAttentionTiles:
    """The largest steps that leave the compiler enough registers."""
    depth, width = (round_up(max(x.shape[2], 1), WIDTH_MULTIPLE) for x in operands[1:3])
    # Each of these keeps more values for a pair, or for a row or key, than plain attention.
    plain = all(x is None for x in (operands.slopes, problem.dropout_seed, problem.softcap))
    narrow = max(depth, width) <= 128
    return GpuAttentionTiles(
        forward_keys=128 if plain and width <= 128 and depth <= 192 else 64,
        backward_keys=128 if plain and narrow else 64 if depth + width <= 384 else 32,
        backward_rows=64 if depth + width <= (256 if plain else 128) else 32,
        blocks=chip.gpu.multiprocessors,
    )


def fit_buffers(
    step: int, most_stages: int, *, kept: int, streamed: int, vectors: int, results: Sequence[int]
) -> Buffers:
    """The best that fits. The widths of the `kept` and of the `streamed` matrices come summed."""

    def size(buffers: Buffers) -> int:
        matrices = TILE * (buffers.tiles * kept + buffers.outgoing_width)
        matrices += buffers.stages * step * streamed
        return 2 * matrices + vectors * round_up(4 * buffers.stages * step, _KIB)

    widths = [128, 64] if all(width % 128 == 0 for width in results) else [64]
    for tiles in (2, 1):
        for width in widths:
            for stages in range(most_stages, 1, -1):
                if size(buffers := Buffers(tiles, stages, width)) <= HOPPER_BUFFER_BYTES:
                    return buffers
    needs, most = size(buffers) // _KIB, HOPPER_BUFFER_BYTES // _KIB
    reason = f"at these head sizes it needs {needs} KiB of shared memory, and there are {most}"
    raise unfit_tiles(f"a step of {step}", reason)
