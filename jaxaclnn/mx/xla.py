"""The MX matmul in plain XLA: decode both operands and take plain dots."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxaclnn import chips
from jaxaclnn.chips import Chip
from jaxaclnn.mx import extremes
from jaxaclnn.mx.format import MXArray, bits_of, decode, factor_of, in_blocks
from jaxaclnn.numerics import contract, even_size
from jaxaclnn.tiling import Tile, for_each_span
from jaxaclnn.transforms import full

_SLAB_BLOCKS = 16  # decoded to float32, this many stay in cache for their dot


def matmul_add(acc: jax.Array | None, lhs: MXArray, rhs: MXArray) -> jax.Array:
    chip = chips.traced_for((lhs, rhs))
    dots = functools.partial(_dots, _has_bfloat16_units(chip))
    return extremes.exactly(dots, acc, lhs, rhs, cheap_loops=chip.is_cpu or bool(chip.tpu))


def _dots(in_bfloat16: bool, acc: jax.Array | None, lhs: MXArray, rhs: MXArray) -> jax.Array:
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


@functools.cache
def _has_bfloat16_units(chip: Chip) -> bool:
    """Whether a bfloat16 dot beats a float32 one there. The decoded values fit both exactly."""
    if not chip.is_cpu:
        return True
    try:
        return "bf16" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False
