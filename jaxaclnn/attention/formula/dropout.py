"""Dropout bits as a function of the key, the sequence, the head and the two positions.

Nothing else enters, so every back end, tile size and sharding draws the same bits, and the
backward pass redraws them instead of storing them.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn.attention.formula import tables
from jaxaclnn.attention.problem import Pairs, Problem

# The multipliers of MurmurHash3's finaliser.
_FIRST, _SECOND = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


def kept(problem: Problem, pairs: Pairs) -> jax.Array | None:
    """Which pairs survive dropout, or None if there is no dropout."""
    if problem.keep_bits is not None:
        return tables.read_bits(problem, problem.keep_bits, pairs)
    if problem.dropout_seed is None:
        return None
    row = row_words(problem, pairs.sequence, pairs.head, pairs.i)
    return survives(problem.keep_probability, *row, key_word(problem, pairs.sequence, pairs.j))


def row_words(
    problem: Problem, sequence: jax.Array, head: jax.Array, i: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A row has two, because among millions some would share one and so drop the same keys."""
    assert problem.dropout_seed is not None and problem.head_offset is not None
    i = i if problem.origins is None else i + problem.origins.row[sequence]
    sequence = sequence if problem.sequence_offset is None else sequence + problem.sequence_offset
    owner = () if problem.shared_dropout else (sequence, head + problem.head_offset)
    return _hash(problem.dropout_seed[0], *owner, i), _hash(problem.dropout_seed[1], *owner, i)


def key_word(problem: Problem, sequence: jax.Array, j: jax.Array) -> jax.Array:
    assert problem.dropout_seed is not None
    j = j if problem.origins is None else j + problem.origins.key[sequence]
    return _hash(~problem.dropout_seed[1], j)


def survives(
    keep_probability: float, first: jax.Array, second: jax.Array, key: jax.Array
) -> jax.Array:
    """Rows and keys are hashed apart, which leaves two multiplications for each pair."""
    draw = (first ^ key) * _FIRST
    draw = ((draw ^ (draw >> 15)) + second) * _SECOND
    return draw <= np.uint32(threshold(keep_probability))


def threshold(keep_probability: float) -> int:
    """The largest draw that survives."""
    return max(round(keep_probability * 2**32) - 1, 0)


def _hash(state: jax.Array, *numbers: jax.Array) -> jax.Array:
    for number in numbers:
        state = _mix(state ^ _mix(number.astype(jnp.uint32) + _SECOND))
    return state


def _mix(word: jax.Array) -> jax.Array:
    word = (word ^ (word >> 16)) * _FIRST
    word = (word ^ (word >> 13)) * _SECOND
    return word ^ (word >> 16)
