"""The MX matmul as its formula: one product for each block of 32 rows, exact for every scale."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.core.numerics import contract
from jaxaclnn.core.ragged import Tile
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


def forward(problem: Problem, tiles: None) -> jax.Array:
    acc, lhs, rhs = problem
    if acc is None:
        acc = full((lhs.shape[1], rhs.shape[1]), 0, jnp.float32, like=lhs)
    blocks = len(lhs.scales)
    return lax.fori_loop(0, blocks, lambda j, total: total + block_product(lhs, rhs, j), acc)


def block_product(lhs: MXArray, rhs: MXArray, block: jax.Array) -> jax.Array:
    """One block's term. The exponents are added first, as either scale alone may not fit."""
    # Sliced, since XLA would move a padding of all the blocks out of a loop, even an empty one.
    k, first = lhs.shape[0], BLOCK * jnp.asarray(block, jnp.int32)
    rows = Tile(first, first + BLOCK, min(BLOCK, k), k)
    a, b = (
        decode(jnp.where(rows.owned(2), bits_of(rows.read(x.elements)), 0), x.elements.dtype)
        for x in (lhs, rhs)
    )
    # bfloat16 holds both exactly, and a TPU takes seconds longer to compile a float32 dot.
    dot = contract("km,kn->mn", a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))
    row = lhs.scales[block].astype(jnp.int32)[:, None]
    column = rhs.scales[block].astype(jnp.int32)[None, :]
    term = times_power_of_two(dot, row + column - 2 * BIAS)
    return jnp.where((row == NAN_CODE) | (column == NAN_CODE), jnp.nan, term)
