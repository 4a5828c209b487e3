"""The MX matmul in plain XLA: decode both operands and take plain dots."""

import functools

import jax
import jax.numpy as jnp

from jaxaclnn.core.numerics import contract, even_size
from jaxaclnn.core.ragged import Tile, for_each_span
from jaxaclnn.core.transforms import full
from jaxaclnn.dispatch import chips
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.mx import extremes
from jaxaclnn.mx.format import BLOCK, MXArray, bits_of, decode, factor_of, in_blocks
from jaxaclnn.mx.problem import TENSOR_CORE_ROWS, Problem

_SLAB_BLOCKS = 16  # decoded to float32, this many stay in cache for their dot


def forward(problem: Problem, tiles: None) -> jax.Array:
    acc, lhs, rhs = problem
    chip = chips.traced_for((lhs, rhs))
    is_gpu = not (chip.is_cpu or chip.is_tpu)
    plain = dots_on_tensor_cores if is_gpu else functools.partial(dots, _has_bfloat16_units(chip))
    return extremes.exactly(plain, acc, lhs, rhs, cheap_loops=not is_gpu)


def dots_on_tensor_cores(acc: jax.Array | None, lhs: MXArray, rhs: MXArray) -> jax.Array:
    """`dots` in parts that they can sum. They are written out, since a loop waits for the host."""
    blocks = len(lhs.scales)
    size = even_size(blocks, TENSOR_CORE_ROWS // BLOCK)

    def part(x: MXArray, first: int) -> MXArray:
        return MXArray(x.elements[first * BLOCK :][: size * BLOCK], x.scales[first:][:size])

    total = dots(True, acc, part(lhs, 0), part(rhs, 0))
    for first in range(size, blocks, size):
        total = dots(True, total, part(lhs, first), part(rhs, first))
    return total


def dots(in_bfloat16: bool, acc: jax.Array | None, lhs: MXArray, rhs: MXArray) -> jax.Array:
    """Right for ordinary blocks. In bfloat16 it is one dot."""
    blocks = len(lhs.scales)
    dtype, slab = (jnp.bfloat16, blocks) if in_bfloat16 else (jnp.float32, _SLAB_BLOCKS)
    slab = even_size(blocks, slab)  # so that the last one does not repeat most of another

    def add_slab(tile: Tile, total: jax.Array) -> jax.Array:
        left, right = (_values(x, tile).astype(dtype) for x in (lhs, rhs))
        return total + contract("km,kn->mn", left, right)

    if acc is None:
        acc = full((lhs.shape[1], rhs.shape[1]), 0, jnp.float32, like=lhs)
    return for_each_span(0, blocks, slab, blocks, add_slab, acc)


def _values(x: MXArray, blocks: Tile) -> jax.Array:
    """The values of some `blocks` as a float32 matrix."""
    elements = decode(blocks.read(in_blocks(bits_of(x.elements))), x.elements.dtype)
    values = elements * factor_of(blocks.read(x.scales))[:, None]
    return jnp.where(blocks.owned(3), values, 0).reshape(-1, x.shape[1])


def _has_bfloat16_units(chip: Chip) -> bool:
    """Whether a bfloat16 dot beats a float32 one there. The decoded values fit both exactly."""
    return not chip.is_cpu or not chips.cpu_features().isdisjoint(
        ("avx512_bf16", "amx_bf16", "bf16")
    )
