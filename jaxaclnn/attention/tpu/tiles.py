"""Tile sizes for attention's TPU kernels."""

from dataclasses import dataclass

import jax.numpy as jnp

from jaxaclnn.attention.problem import Operands, Problem
from jaxaclnn.core import arguments
from jaxaclnn.core.numerics import even_size, round_up
from jaxaclnn.dispatch.chips import LANES, SMALLEST_VMEM_BYTES, Chip
from jaxaclnn.errors import require

VMEM_LIMIT = SMALLEST_VMEM_BYTES * 7 // 8
_LARGEST = 2048


@dataclass(frozen=True)
class TpuAttentionTiles:
    """Tile sizes for attention's TPU kernels; pass one as `implementation=`.

    Attributes:
        forward: (query rows, keys) of a tile, both multiples of 128 up to 2,048.
        backward: the same for the backward pass.
        forward_heads: the most query heads that share one copy of their keys and values.
        backward_heads: the most such heads whose matmuls are scheduled as one block. Each fills
            the pauses of the others, and compiling takes longer.
        interpret: run the kernels in Pallas' interpreter, on any platform.
        cores: how many share the keys in `paged_attention`; best the number that a device has.
    """

    forward: tuple[int, int] = (512, 512)
    backward: tuple[int, int] = (512, 512)
    forward_heads: int = 4
    backward_heads: int = 2
    interpret: bool = False
    cores: int = 1

    def __post_init__(self) -> None:
        for name in ("forward", "backward"):
            sizes = arguments.indices(name, getattr(self, name))
            arguments.shape(name, sizes, rows_and_keys=2)
            fit = all(0 < size <= _LARGEST and size % LANES == 0 for size in sizes.tolist())
            require(fit, name, getattr(self, name), f"multiples of {LANES} up to {_LARGEST}")
            object.__setattr__(self, name, tuple(sizes.tolist()))
            arguments.static_int(f"{name}_heads", getattr(self, f"{name}_heads"), 1, 8)
        arguments.static_bool("interpret", self.interpret)
        object.__setattr__(self, "cores", arguments.static_int("cores", self.cores, 1, 8))


def largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, min(most, number) + 1) if number % n == 0)


def default_tiles(chip: Chip, problem: Problem, operands: Operands) -> TpuAttentionTiles:
    """A tile is large enough that its matmuls outlast the copies for the next one."""
    rows, keys = (max(len(x), 1) for x in operands[:2])
    # These chips do twice the arithmetic of a v5e for each byte that they read. Larger tiles waste
    # more at the ends of sequences, so only the side that stays in VMEM grows, and only if long.
    long = chip.tpu.matrix_width > LANES and keys >= 2048 * (problem.key_offsets.size - 1)
    alone = operands.query.shape[1] == operands.key.shape[1]

    def fitted(total: int, most: int) -> int:
        return round_up(even_size(total, most), LANES)

    return TpuAttentionTiles(
        forward=(fitted(rows, 1024 if long and alone else 512), fitted(keys, 512)),
        backward=(fitted(rows, 512), fitted(keys, 1024 if long else 512)),
        # Float32 and large tiles leave few pauses to fill.
        backward_heads=1 if long or operands.query.dtype == jnp.float32 else 2,
    )
