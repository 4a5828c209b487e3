"""Both passes of attention over tokens split across devices, with keys passed round a ring.

Each device holds two pieces of the packed batch. A piece of rows against a piece of keys is an
ordinary call on any back end, whose description says where in their sequences the pieces start.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn import dispatch
from jaxaclnn.attention import ranged, scores
from jaxaclnn.attention.problem import Operands, Origins, Problem, Result
from jaxaclnn.numerics import ceil_div
from jaxaclnn.transforms import full


class Piece(NamedTuple):
    """Rows `start` to `start + length` of the whole packed array."""

    start: jax.Array
    length: jax.Array


@dataclass(frozen=True)
class Ring:
    """The devices, and which pieces each holds. Piece 2d + h starts as half h of device d's rows.

    If `folded`, device d holds pieces d and 2 * size - 1 - d instead, the even one first. An early
    and a late piece make the same causal work on every device, at every step.
    """

    axis_name: Hashable
    size: int
    rows: int  # on each device, before they are padded to two equal halves
    keys: int
    folded: bool
    plan: dispatch.Plan | None = None  # for each pair of pieces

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
        prefix=None if problem.prefix is None else problem.prefix - first_key,
        alibi_shift=whole_shift + first_row - first_key,
    )


def forward(problem: Problem, operands: Operands, tiles: Ring) -> Result:
    ring, (tokens, heads, _) = tiles, operands.query.shape
    row_max = full((2, tokens // 2, heads), -jnp.inf, jnp.float32, like=operands)
    if operands.sinks is not None:
        half, row = jnp.indices((2, tokens // 2), jnp.int32)
        piece = ring.piece(lax.axis_index(ring.axis_name), half, ring.rows)
        live = (row < piece.length) & (piece.start + row < problem.query_offsets[-1])
        row_max = jnp.where(live[..., None], operands.sinks[None, None], row_max)
    summed = full((*row_max.shape, operands.value.shape[2]), 0, jnp.float32, like=operands)
    empty = Result(summed, row_max, jnp.exp(row_max - scores.shift_for(row_max)))

    def add(part: Problem, arrays: Operands, half: Any, _: Any, state: Any) -> Any:
        new = _run(ring, "forward", part, arrays)
        merged = _merged(Result(*(x[half] for x in state[0])), new)
        return jax.tree.map(lambda x, y: x.at[half].set(y), state[0], merged), None

    total, _ = _for_each_pair(ring, problem, operands, add, (empty, None))
    out = (total.out * scores.reciprocal(total.row_sum)[..., None]).astype(operands.query.dtype)
    return jax.tree.map(_joined, total._replace(out=out))


def backward(
    problem: Problem,
    operands: Operands,
    result: Result,
    d_out: jax.Array,
    d_lse: jax.Array,
    wanted: Collection[str],
    tiles: Ring,
) -> Operands:
    """Each pair gets its rows' final statistics, so the pairs' gradients simply add up."""
    by_row = jax.tree.map(_halved, (result, d_out, d_lse))

    def add(part: Problem, arrays: Operands, half: Any, key_half: Any, state: Any) -> Any:
        (d_query, d_slopes), (d_key, d_value) = state
        own = jax.tree.map(lambda x: x[half], by_row)
        new = _run(tiles, "backward", part, arrays, *own, wanted=frozenset(wanted) - {"sinks"})
        new = jax.tree.map(lambda x: x.astype(jnp.float32), new)
        staying = (
            d_query.at[half].add(new.query),
            None if d_slopes is None else d_slopes + new.slopes,
        )
        return staying, (d_key.at[key_half].add(new.key), d_value.at[key_half].add(new.value))

    def zeros(x: jax.Array) -> jax.Array:
        return full(x.shape, 0, jnp.float32, like=operands)

    d_query, *d_keys = (_halved(zeros(x)) for x in operands[:3])
    d_slopes = jax.tree.map(zeros, operands.slopes if "slopes" in wanted else None)
    state = _for_each_pair(tiles, problem, operands, add, ((d_query, d_slopes), tuple(d_keys)))
    (d_query, d_slopes), (d_key, d_value) = state
    return Operands(_joined(d_query), _joined(d_key), _joined(d_value), slopes=d_slopes)


def _for_each_pair(
    ring: Ring, problem: Problem, operands: Operands, body: Callable[..., Any], state: Any
) -> Any:
    """Folds `body(part, its operands, row half, key half, state)` over the pairs that see any key.

    `state` is what stays on its device, and what travels with the keys and so ends up back home.
    """
    me, query = lax.axis_index(ring.axis_name), _halved(operands.query)

    def step(number: jax.Array, carry: Any) -> Any:
        (key, value), state = carry
        upcoming = ring.rotate((key, value))  # it depends on nothing below, so the two overlap

        def pair(index: jax.Array, state: Any) -> Any:
            half, key_half = index // 2, index % 2
            keys = ring.piece((me - number) % ring.size, key_half, ring.keys)
            part = between(problem, ring.piece(me, half, ring.rows), keys)
            arrays = Operands(query[half], key[key_half], value[key_half], slopes=operands.slopes)
            if ring.plan is not None and getattr(ring.plan.tiles, "interpret", False):
                # An interpreter has each kernel wait for the same one on all other devices.
                return body(part, arrays, half, key_half, state)
            start, stop = ranged.key_ranges(part, query.shape[1])
            visit = functools.partial(body, part, arrays, half, key_half)
            return lax.cond((stop > start).any(), visit, lambda state: state, state)

        staying, travelling = lax.fori_loop(jnp.int32(0), jnp.int32(4), pair, state)
        return upcoming, (staying, ring.rotate(travelling))

    carry = (_halved(operands.key), _halved(operands.value)), state
    return lax.fori_loop(jnp.int32(0), jnp.int32(ring.size), step, carry)[1]


def _run(ring: Ring, function: str, *arrays: Any, **options: Any) -> Any:
    assert ring.plan is not None
    return dispatch.run(ring.plan, function, *arrays, **options)


def _merged(total: Result, part: Result) -> Result:
    """Adds a finished `part` to a `total` whose output is not yet divided by its row sum."""
    row_max = jnp.maximum(total.row_max, part.row_max)
    shift = scores.shift_for(row_max)
    decay, share = jnp.exp(total.row_max - shift), part.row_sum * jnp.exp(part.row_max - shift)
    out = total.out * decay[..., None] + part.out.astype(jnp.float32) * share[..., None]
    return Result(out, row_max, total.row_sum * decay + share)


def _halved(x: jax.Array) -> jax.Array:
    return x.reshape(2, len(x) // 2, *x.shape[1:])


def _joined(x: jax.Array) -> jax.Array:
    return x.reshape(-1, *x.shape[2:])
