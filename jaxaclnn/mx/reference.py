"""The MX matmul as its formula: one product for each block of 32 rows, exact for every scale."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.core.numerics import ceil_div, contract
from jaxaclnn.core.ragged import Tile, for_each_span
from jaxaclnn.core.transforms import full
from jaxaclnn.mx.format import (
    BIAS,
    BLOCK,
    NAN_CODE,
    MXArray,
    bits_of,
    decode,
    times_power_of_two,
)
from jaxaclnn.mx.problem import Problem

_LARGEST_TERM = 2**22  # entries at a time, or it would take as much memory as the accumulator


def forward(problem: Problem, tiles: None) -> jax.Array:
    acc, lhs, rhs = problem
    if acc is None:
        acc = full((lhs.shape[1], rhs.shape[1]), 0, jnp.float32, like=lhs)
    blocks = len(lhs.scales)
    return lax.fori_loop(0, blocks, lambda j, total: add_block(lhs, rhs, j, total), acc)


def add_block(lhs: MXArray, rhs: MXArray, block: jax.Array, total: jax.Array) -> jax.Array:
    """Adds one block's term. The exponents are added first, as either scale alone may not fit."""
    # Sliced, since XLA would move a padding of all the blocks out of a loop, even an empty one.
    k, first = lhs.shape[0], BLOCK * jnp.asarray(block, jnp.int32)
    rows = Tile(first, first + BLOCK, min(BLOCK, k), k)
    a, b = (
        decode(jnp.where(rows.owned(2), bits_of(rows.read(x.elements)), 0), x.elements.dtype)
        for x in (lhs, rhs)
    )
    row, column = (x.scales[block].astype(jnp.int32)[None] for x in (lhs, rhs))

    def term(a: jax.Array, row: jax.Array) -> jax.Array:
        # bfloat16 holds both exactly, and a TPU takes seconds longer to compile a float32 dot.
        dot = contract("km,kn->mn", a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))
        scaled = times_power_of_two(dot, row.T + column - 2 * BIAS)
        return jnp.where((row.T == NAN_CODE) | (column == NAN_CODE), jnp.nan, scaled)

    def add_strip(strip: Tile, total: jax.Array) -> jax.Array:
        return strip.add(total, term(*(strip.read(x.T).T for x in (a, row))))

    if total.size <= _LARGEST_TERM:
        return total + term(a, row)
    size = ceil_div(_LARGEST_TERM, total.shape[1])
    return for_each_span(0, len(total), size, len(total), add_strip, total)
