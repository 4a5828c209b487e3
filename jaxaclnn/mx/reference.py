"""The MX matmul as its formula: one product for each block of 32 rows, exact for every scale."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.core.numerics import contract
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

_STRIP_ROWS = 512  # of the result at a time, so that a term never takes a second accumulator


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
    column = rhs.scales[block].astype(jnp.int32)[None, :]

    def add_strip(strip: Tile, total: jax.Array) -> jax.Array:
        # bfloat16 holds both exactly, and a TPU takes seconds longer to compile a float32 dot.
        dot = contract("km,kn->mn", *(x.astype(jnp.bfloat16) for x in (strip.read(a.T).T, b)))
        row = strip.read(lhs.scales[block]).astype(jnp.int32)[:, None]
        term = times_power_of_two(dot, row + column - 2 * BIAS)
        return strip.add(total, jnp.where((row == NAN_CODE) | (column == NAN_CODE), jnp.nan, term))

    return for_each_span(0, len(total), _STRIP_ROWS, len(total), add_strip, total)
