"""Both passes of attention over tokens split across devices, with keys passed round a ring.

Each device holds two pieces of the packed batch. A piece of rows against a piece of keys is an
ordinary call on any back end, whose description says where in their sequences the pieces start.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.attention.formula import softmax
from jaxaclnn.attention.formula.ranges import key_ranges
from jaxaclnn.attention.problem import Operands, Problem, Result
from jaxaclnn.attention.ring.pieces import Devices, between
from jaxaclnn.attention.vjp import Passes
from jaxaclnn.core import sharding
from jaxaclnn.core.transforms import full


@dataclass(frozen=True)
class RoundTheRing:
    devices: Devices
    pair: Passes  # for each pair of pieces
    is_interpreted: bool

    def forward(self, problem: Problem, operands: Operands) -> Result:
        (tokens, heads, _), sinks = operands.query.shape, None
        if operands.sinks is not None:
            half, row = jnp.indices((2, tokens // 2), jnp.int32)
            piece = self.devices.piece(
                lax.axis_index(self.devices.axis_name), half, self.devices.rows
            )
            live = (row < piece.length) & (piece.start + row < problem.query_offsets[-1])
            sinks = jnp.moveaxis(softmax.sinks_where(live, operands.sinks), 0, -1)
        shape = 2, tokens // 2, heads, operands.value.shape[2]
        empty = softmax.before_any_key(full(shape, 0, jnp.float32, like=operands), sinks)
        empty = jax.tree.map(functools.partial(sharding.like, _halved(operands.query)), empty)

        def add(part: Problem, arrays: Operands, half: Any, _: Any, state: Any) -> Any:
            new = self.pair.forward(part, arrays)
            merged = softmax.merged(_half_of(state[0], half), new)
            return _with_half(state[0], half, merged), None

        total, _ = self._for_each_pair(problem, operands, add, (empty, None))
        out = (total.out * softmax.reciprocal(total.row_sum)[..., None]).astype(
            operands.query.dtype
        )
        return jax.tree.map(_joined, total._replace(out=out))

    def backward(
        self,
        problem: Problem,
        operands: Operands,
        result: Result,
        d_out: jax.Array,
        d_lse: jax.Array,
        wanted: Collection[str],
    ) -> Operands:
        """Each pair gets its rows' final statistics, so the pairs' gradients simply add up."""
        by_row = jax.tree.map(_halved, (result, d_out, d_lse))

        def add(part: Problem, arrays: Operands, half: Any, key_half: Any, state: Any) -> Any:
            (d_query, d_slopes), (d_key, d_value) = state
            own: tuple[Result, Any, Any] = _half_of(by_row, half)
            new = self.pair.backward(part, arrays, *own, wanted=frozenset(wanted) - {"sinks"})
            if new.slopes is not None:
                d_slopes += sharding.like(d_slopes, new.slopes)
            staying = _added(d_query, half, new.query), d_slopes
            return staying, (_added(d_key, key_half, new.key), _added(d_value, key_half, new.value))

        def zeros(x: jax.Array) -> jax.Array:
            return sharding.like(x, full(x.shape, 0, jnp.float32, like=operands))

        d_query, *d_keys = (_halved(zeros(x)) for x in operands[:3])
        d_slopes = jax.tree.map(zeros, operands.slopes if "slopes" in wanted else None)
        state = self._for_each_pair(problem, operands, add, ((d_query, d_slopes), tuple(d_keys)))
        (d_query, d_slopes), (d_key, d_value) = state
        return Operands(_joined(d_query), _joined(d_key), _joined(d_value), slopes=d_slopes)

    def _for_each_pair(
        self, problem: Problem, operands: Operands, body: Callable[..., Any], state: Any
    ) -> Any:
        """Folds `body(part, its operands, row half, key half, state)` over pairs that see a key.

        `state` is what stays on its device, and what travels with the keys and so returns home.
        """
        me, query = lax.axis_index(self.devices.axis_name), _halved(operands.query)

        def step(number: jax.Array, carry: Any) -> Any:
            (key, value), state = carry
            upcoming = self.devices.rotate((key, value))  # independent, so it overlaps the work

            def pair(index: jax.Array, state: Any) -> Any:
                half, key_half = index // 2, index % 2
                keys = self.devices.piece(
                    (me - number) % self.devices.size, key_half, self.devices.keys
                )
                part = between(problem, self.devices.piece(me, half, self.devices.rows), keys)
                matrices = _half_of(query, half), *_half_of((key, value), key_half)
                arrays = Operands(*matrices)._replace(slopes=operands.slopes)
                if self.is_interpreted:
                    # An interpreter has each kernel wait for the same one on all other devices.
                    return body(part, arrays, half, key_half, state)
                start, stop = key_ranges(part, query.shape[1])
                visit = functools.partial(body, part, arrays, half, key_half)
                return lax.cond((stop > start).any(), visit, lambda state: state, state)

            staying, travelling = lax.fori_loop(jnp.int32(0), jnp.int32(4), pair, state)
            return upcoming, (staying, self.devices.rotate(travelling))

        carry = (_halved(operands.key), _halved(operands.value)), state
        return lax.fori_loop(jnp.int32(0), jnp.int32(self.devices.size), step, carry)[1]


def _halved(x: jax.Array) -> jax.Array:
    return x.reshape(2, len(x) // 2, *x.shape[1:])


def _half_of(tree: Any, half: jax.Array) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, half, keepdims=False), tree)


def _with_half(tree: Any, half: jax.Array, new: Any) -> Any:
    return jax.tree.map(lambda x, y: lax.dynamic_update_index_in_dim(x, y, half, 0), tree, new)


def _added(total: jax.Array, half: jax.Array, term: jax.Array) -> jax.Array:
    before = _half_of(total, half)
    return _with_half(total, half, before + sharding.like(before, term))


def _joined(x: jax.Array) -> jax.Array:
    return x.reshape(-1, *x.shape[2:])
