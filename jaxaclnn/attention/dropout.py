"""Dropout bits as a function of the key, the sequence, the head and the two positions.

Nothing else enters, so every back end, tile size and sharding draws the same bits, and the
backward pass redraws them instead of storing them.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn.attention import tables
from jaxaclnn.attention.problem import Pairs, Problem

# The multipliers of MurmurHash3's finaliser.
_FIRST, _SECOND = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


def kept(problem: Problem, pairs: Pairs) -> jax.Array | None:
    """Which pairs survive dropout, or None if there is no dropout."""
    if problem.keep_bits is not None:
        return tables.read_bits(problem, problem.keep_bits, pairs)
    if problem.dropout_seed is None or problem.head_offset is None:
        return None
    first, second = problem.dropout_seed[0], problem.dropout_seed[1]
    owner = () if problem.shared_dropout else (pairs.sequence, pairs.head + problem.head_offset)
    row = (*owner, pairs.i)
    # Rows and keys are hashed apart, leaving two multiplications a pair. A row has two words,
    # because among millions of rows some would share one and so drop the same keys.
    draw = (_hash(first, *row) ^ _hash(~second, pairs.j)) * _FIRST
    draw = ((draw ^ (draw >> 15)) + _hash(second, *row)) * _SECOND
    return draw <= np.uint32(max(round(problem.keep_probability * 2**32) - 1, 0))


def _hash(state: jax.Array, *numbers: jax.Array) -> jax.Array:
    for number in numbers:
        state = _mix(state ^ _mix(number.astype(jnp.uint32) + _SECOND))
    return state


def _mix(word: jax.Array) -> jax.Array:
    word = (word ^ (word >> 16)) * _FIRST
    word = (word ^ (word >> 13)) * _SECOND
    return word ^ (word >> 16)
