"""Which pieces of the packed batch each device holds, and the call between two pieces."""

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.attention.problem import Origins, Problem
from jaxaclnn.core.numerics import ceil_div


class Piece(NamedTuple):
    """Rows `start` to `start + length` of the whole packed array."""

    start: jax.Array
    length: jax.Array


@dataclass(frozen=True)
class Devices:
    """The devices, and which pieces each holds. Piece 2d + h starts as half h of device d's rows.

    If `folded`, device d holds pieces d and 2 * size - 1 - d instead, the even one first. An early
    and a late piece make the same causal work on every device, at every step.
    """

    axis_name: Hashable
    size: int
    rows: int  # on each device, before they are padded to two equal halves
    keys: int
    folded: bool

    def piece(self, device: Any, half: Any, tokens: int) -> Piece:
        number = 2 * device + half
        if self.folded:
            number = jnp.where(device % 2 == half, device, 2 * self.size - 1 - device)
        first = ceil_div(tokens, 2)
        return Piece(number // 2 * tokens + half * first, first - half * (tokens % 2))

    def deal(self, x: jax.Array) -> jax.Array:
        """From a device's own rows to its two pieces."""
        return self._swap(jnp.pad(x, [(0, len(x) % 2)] + [(0, 0)] * (x.ndim - 1)), back=False)

    def collect(self, x: jax.Array) -> jax.Array:
        """Undoes `deal` for an array with an entry for each query row."""
        return self._swap(x, back=True)[: self.rows]

    def rotate(self, tree: Any) -> Any:
        return lax.ppermute(
            tree, self.axis_name, [(d, (d + 1) % self.size) for d in range(self.size)]
        )

    def _swap(self, x: jax.Array, back: bool) -> jax.Array:
        if not self.folded:
            return x
        halves = []
        for half, rows in enumerate(jnp.split(x, 2)):
            numbers = range(half, 2 * self.size, 2)
            moves = [(n // 2, min(n, 2 * self.size - 1 - n)) for n in numbers]
            halves.append(
                lax.ppermute(rows, self.axis_name, [m[::-1] if back else m for m in moves])
            )
        return jnp.concatenate(halves)


def between(problem: Problem, rows: Piece, keys: Piece) -> Problem:
    """The part of `problem` that lies between two pieces."""

    def cut(offsets: jax.Array, piece: Piece) -> tuple[jax.Array, jax.Array]:
        earlier = jnp.clip(piece.start - offsets[:-1], 0, jnp.diff(offsets))
        return jnp.clip(offsets - piece.start, 0, piece.length), earlier

    query_offsets, first_row = cut(problem.query_offsets, rows)
    key_offsets, first_key = cut(problem.key_offsets, keys)
    whole_shift = 0 if problem.alibi_shift is None else problem.alibi_shift
    return dataclasses.replace(
        problem,
        query_offsets=query_offsets,
        key_offsets=key_offsets,
        origins=Origins(
            first_row, first_key, jnp.diff(problem.key_offsets - problem.query_offsets)
        ),
        prefix=None if problem.prefix is None else jnp.maximum(problem.prefix, 0) - first_key,
        alibi_shift=whole_shift + first_row - first_key,
        shares_statistics=True,
        is_partial=True,
    )
