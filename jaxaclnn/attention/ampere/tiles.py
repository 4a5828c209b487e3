"""Tile sizes for attention's `pallas_ampere` kernels, and how those fit a multiprocessor."""

from dataclasses import dataclass

from jaxaclnn.attention.problem import Operands, Problem
from jaxaclnn.core import arguments
from jaxaclnn.core.numerics import round_up
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.errors import require

WIDTH_MULTIPLE = 32  # on the chip: 64 bytes, the narrowest swizzle without bank conflicts
_KERNELS = ("forward", "query_gradient", "key_gradients")
_SIZES = (128, 64), (128, 32), (64, 64), (64, 32)  # from the least shared-memory traffic
_KIB = 1024


@dataclass(frozen=True)
class AmpereAttentionTiles:
    """Tile sizes for attention's `pallas_ampere` kernels; pass one as `implementation=`.

    Each pair is the rows or keys that a block keeps, 64 or 128, and those of the other side that
    it takes in a step: 32, 64 or 128. Larger is faster until the registers run out, or two blocks
    no longer fit a multiprocessor. What does not fit it once raises `AclnnError`.

    Attributes:
        forward: query rows and keys. `paged_attention` takes only the keys.
        query_gradient: likewise.
        key_gradients: keys and query rows. With 128 keys and heads above 64, the keys' and the
            values' gradients take a kernel each.
        stages: for `paged_attention`, the steps held in shared memory at once, from 2 to 8.
        blocks: for `paged_attention`, the thread blocks that share the steps.
        interpret: run the kernels in Pallas' interpreter, on any platform.
    """

    forward: tuple[int, int] = (128, 32)
    query_gradient: tuple[int, int] = (128, 32)
    key_gradients: tuple[int, int] = (64, 32)
    stages: int = 2
    blocks: int = 216
    interpret: bool = False

    def __post_init__(self) -> None:
        for name in _KERNELS:
            pair = getattr(self, name)
            expected = "a pair of 64 or 128, and 32, 64 or 128"
            require(isinstance(pair, tuple | list) and len(pair) == 2, name, pair, expected)
            kept, step = (arguments.static_int(name, size) for size in pair)
            require(kept in (64, 128) and step in (32, 64, 128), name, pair, expected)
            object.__setattr__(self, name, (kept, step))
        object.__setattr__(self, "stages", arguments.static_int("stages", self.stages, 2, 8))
        object.__setattr__(self, "blocks", arguments.static_int("blocks", self.blocks, 1, 2**15))
        arguments.static_bool("interpret", self.interpret)


def default_tiles(chip: Chip, problem: Problem, operands: Operands) -> AmpereAttentionTiles:
    """The largest that spill no registers and let two blocks share a multiprocessor."""
    depth, width = _widths(operands)
    # Each of these keeps more values for a pair, or for a row or key, than plain attention.
    plain = all(x is None for x in (operands.slopes, problem.dropout_seed, problem.softcap))
    # For other GPUs `ptxas` needs more registers of its own, and they need the larger tile less.
    is_tight = plain and chip.gpu.capability == (8, 0)
    sizes = _SIZES[1:] if chip.gpu.capability >= (12, 0) else _SIZES  # there the first spills
    half = chip.gpu.shared_bytes_of_each(2)

    def best(name: str, summed: int, blocks: int) -> tuple[int, int]:
        """For sums of that width, and so many blocks of pairs at once."""
        for kept, step in sizes:
            fits = _shared_bytes(name, kept, step, problem, operands) <= half
            spare = 192 if is_tight and step == 32 else 128  # of a thread's registers
            if fits and kept * (summed + blocks * step) // 128 <= spare:
                return kept, step
        return _SIZES[-1]

    # A kernel for each gradient repeats one product, but 128 keys read a third less for each.
    apart = is_tight and max(depth, width) <= 128 < depth + width
    return AmpereAttentionTiles(
        best("forward", width, 1),
        best("query_gradient", depth, 2),
        best("key_gradients", max(depth, width) if apart else depth + width, 2),
    )


def forward_refusal(
    tiles: AmpereAttentionTiles, chip: Chip, problem: Problem, operands: Operands
) -> str | None:
    return _too_large(chip, _shared_bytes("forward", *tiles.forward, problem, operands))


def backward_refusal(
    tiles: AmpereAttentionTiles, chip: Chip, problem: Problem, operands: Operands
) -> str | None:
    by_query = _shared_bytes("query_gradient", *tiles.query_gradient, problem, operands)
    by_key = _shared_bytes("key_gradients", *tiles.key_gradients, problem, operands)
    return _too_large(chip, max(by_query, by_key))


def _widths(operands: Operands) -> list[int]:
    return [round_up(max(x.shape[2], 1), WIDTH_MULTIPLE) for x in operands[1:3]]


def _shared_bytes(kernel: str, kept: int, step: int, problem: Problem, operands: Operands) -> int:
    depth, width = _widths(operands)
    vectors = int(problem.dropout_seed is not None)  # that stream
    if kernel == "key_gradients":
        vectors = 3 + 3 * (operands.slopes is not None) + 2 * (problem.dropout_seed is not None)
    kept_width = depth if kernel == "forward" else depth + width
    return 2 * (kept * kept_width + step * (depth + width)) + round_up(4 * step * vectors, _KIB)


def _too_large(chip: Chip, needs: int) -> str | None:
    if needs <= chip.gpu.shared_bytes:
        return None
    most = chip.gpu.shared_bytes // _KIB
    return (
        f"at these head sizes they need {needs // _KIB} KiB of shared memory, and there are {most}"
    )
