"""What makes "scale the elements, then take plain dots" exact for every scale code.

That is exact while every element and every product stays a normal number. A block of 32 rows whose
scales could break this is extreme. It is muted in the dots and added by the reference's formula
afterwards, so the extra cost follows the number of such blocks, which ordinary data does not have.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.core.ragged import Tile
from jaxaclnn.mx.format import BIAS, BLOCK, NAN_CODE, MXArray, bits_of, in_blocks
from jaxaclnn.mx.reference import add_block

Dots = Callable[[jax.Array | None, MXArray, MXArray], jax.Array]

_LOWEST, _HIGHEST = -126, 127  # the exponents of normal numbers, in float32 and bfloat16 alike
_SUM_BITS = 5  # a block's 32 products may add up before they cancel
_SLAB_BLOCKS = 16
# Under this code every element is still a normal number, but every finite product underflows to
# zero. A factor of 0 would not do: it would turn an infinite element into NaN.
_MUTED = BIAS - 110


class _Exponents(NamedTuple):
    """For each block of rows, bounds on the exponent of any nonzero value in it."""

    low: jax.Array
    high: jax.Array

    def normal(self) -> jax.Array:
        return (self.low >= _LOWEST) & (self.high <= _HIGHEST)


def exactly(
    dots: Dots, acc: jax.Array | None, lhs: MXArray, rhs: MXArray, *, cheap_loops: bool
) -> jax.Array:
    """`acc + lhs.T @ rhs`, given `dots`, which need only be right for ordinary blocks.

    Args:
        dots: must multiply each element by `format.factor_of` its scale, or by the equivalent.
        cheap_loops: whether to skip reading elements by means of a loop. A GPU's loops wait for the
            host at every step, which takes longer than reading both operands.
    """
    ordinary = _by_codes_then_elements(lhs, rhs) if cheap_loops else by_elements(lhs, rhs)

    def add(block: jax.Array, total: jax.Array) -> tuple[Any, jax.Array]:
        return block + 1, add_block(lhs, rhs, block, total)

    return _visit(~ordinary, add, dots(acc, muted(lhs, ordinary), muted(rhs, ordinary)))


def muted(x: MXArray, ordinary: jax.Array) -> MXArray:
    """`x`, of which only the `ordinary` blocks add anything finite to a product."""
    return MXArray(x.elements, jnp.where(ordinary[:, None], x.scales, _MUTED))


def _by_codes_then_elements(lhs: MXArray, rhs: MXArray) -> jax.Array:
    """Which blocks are ordinary. Elements are read only around blocks whose codes look extreme."""
    ordinary = _ordinary(*(_exponents(x, True) for x in (lhs, rhs)))
    whole = lhs.shape[0] // BLOCK
    size = min(_SLAB_BLOCKS, whole)

    def judge(first: Any, blocks: int, rows: int, ordinary: jax.Array) -> jax.Array:
        parts = (
            MXArray(
                lax.dynamic_slice_in_dim(x.elements, first * BLOCK, rows),
                lax.dynamic_slice_in_dim(x.scales, first, blocks),
            )
            for x in (lhs, rhs)
        )
        return lax.dynamic_update_slice_in_dim(ordinary, by_elements(*parts), first, 0)

    def judge_slab(block: jax.Array, ordinary: jax.Array) -> tuple[Any, jax.Array]:
        first = Tile(block, whole, size, whole).origin
        return first + size, judge(first, size, size * BLOCK, ordinary)

    if short := lhs.shape[0] % BLOCK:
        ordinary = judge(whole, 1, short, ordinary)
    return _visit(~ordinary[:whole], judge_slab, ordinary) if whole else ordinary


def by_elements(lhs: MXArray, rhs: MXArray) -> jax.Array:
    """Which blocks are ordinary. Zeros are so under any code; they are common, and carry code 0."""

    def exponents(x: MXArray) -> _Exponents:
        return _exponents(x, (in_blocks(bits_of(x.elements)) & 0x7F).max(1) != 0)

    return _ordinary(exponents(lhs), exponents(rhs))


def _exponents(x: MXArray, nonzero: jax.Array | bool) -> _Exponents:
    info = jnp.finfo(x.elements.dtype)
    counts = nonzero & (x.scales != NAN_CODE)  # NaN is NaN at any magnitude
    exponent = x.scales.astype(jnp.int32) - BIAS
    low = exponent.min(1, where=counts, initial=_HIGHEST)
    high = exponent.max(1, where=counts, initial=_LOWEST)
    return _Exponents(low + info.minexp - info.nmant, high + info.maxexp)


def _ordinary(a: _Exponents, b: _Exponents) -> jax.Array:
    products = _Exponents(a.low + b.low, a.high + b.high + _SUM_BITS)
    return a.normal() & b.normal() & products.normal()


def _visit(
    marked: jax.Array,
    body: Callable[[jax.Array, jax.Array], tuple[Any, jax.Array]],
    carry: jax.Array,
) -> jax.Array:
    """Folds `body(block, carry)` over `marked` blocks. It also returns the block to resume at."""
    count = len(marked)
    blocks = jnp.where(marked, jnp.arange(count, dtype=jnp.int32), count)

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        resume, carry = body(*state)
        return blocks.min(where=blocks >= resume, initial=count), carry

    def loop(carry: jax.Array) -> jax.Array:
        return lax.while_loop(lambda state: state[0] < count, step, (blocks.min(), carry))[1]

    # XLA hoists padded copies of the operands out of a bare loop, even one that takes no step.
    return lax.cond(marked.any(), loop, lambda carry: carry, carry)
