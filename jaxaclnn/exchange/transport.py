"""A differentiable remote scatter: each row is written to a slot on another rank, bit for bit."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.exchange.schedule import Schedule
from jaxaclnn.transforms import full, vary, varying_axes


class Route(NamedTuple):
    """The static side of a scatter."""

    schedule: Schedule
    rows: int  # that each sender addresses
    slots: int  # that each receiver has
    copies: int = 1  # row i carries entry i // copies of the arrays


class Senders(NamedTuple):
    """Which row filled each slot; -1 in both for an empty slot."""

    rank: jax.Array
    row: jax.Array


def scatter(route: Route, tree: Any, ranks: jax.Array, slots: jax.Array) -> tuple[Any, Senders]:
    """Writes row i of each array in `tree` to `slots[i]` on `ranks[i]`; other slots get zeros.

    Rows that are not `deliverable` stay behind. Of several rows for one slot, that of the highest
    (rank, i) wins. Gradients travel the same way back.
    """
    arrays, structure = jax.tree.flatten(tree)
    axes = varying_axes((arrays, ranks, slots, lax.axis_index(route.schedule.axis_name)))
    windows, senders = _scatter(route, *vary((arrays, ranks, slots), axes))
    return jax.tree.unflatten(structure, windows), senders


def deliverable(route: Route, ranks: jax.Array, slots: jax.Array) -> jax.Array:
    """Which rows name a slot that exists, and are on a rank that sends."""
    schedule = route.schedule
    sends = _within(lax.axis_index(schedule.axis_name), schedule.senders)
    return sends & _within(ranks, schedule.receivers) & _within(slots, range(route.slots))


def _within(values: jax.Array, allowed: range) -> jax.Array:
    return (values >= allowed.start) & (values < allowed.stop)


def _move(
    route: Route, arrays: list[jax.Array], ranks: jax.Array, slots: jax.Array
) -> tuple[list[jax.Array], Senders]:
    schedule = route.schedule
    rounds, capacity = schedule.rounds, min(schedule.capacity, route.rows)
    sender = lax.axis_index(schedule.axis_name) - schedule.senders.start
    # Floats travel as integers: XLA's CPU back end would widen bfloat16 and alter NaN payloads.
    payloads = [lax.bitcast_convert_type(x, _carrier(x.dtype)) for x in arrays]
    windows = [full((route.slots, *x.shape[1:]), 0, x.dtype, like=ranks) for x in payloads]
    owners = full((route.slots,), -1, jnp.int32, like=ranks)

    turn = (ranks - schedule.receivers.start - sender) % rounds
    turn = jnp.where(deliverable(route, ranks, slots), turn, rounds)
    order = jnp.argsort(turn, stable=True).astype(jnp.int32)
    counts = jnp.zeros(rounds, jnp.int32).at[turn].add(1, mode="drop")
    first = jnp.cumsum(counts, dtype=jnp.int32) - counts

    def one_pass(number: jax.Array, state: Any) -> Any:
        windows, owners = state
        place = number * capacity + jnp.arange(capacity, dtype=jnp.int32)[None]
        rows = order.at[first[:, None] + place].get(mode="clip")
        # A rank that nobody sends to receives zeros, so 0 has to mean "no row".
        slot_plus_one = jnp.where(place < counts[:, None], slots[rows] + 1, 0)
        header = _permute(schedule, jnp.stack([slot_plus_one, sender * route.rows + rows], -1))
        slot, claim = jnp.where(header[:, 0] > 0, header[:, 0] - 1, route.slots), header[:, 1]
        owners = owners.at[slot].max(claim, mode="drop")
        slot = jnp.where(owners.at[slot].get(mode="clip") == claim, slot, route.slots)
        windows = [
            window.at[slot].set(_permute(schedule, x[rows // route.copies]), mode="drop")
            for window, x in zip(windows, payloads, strict=True)
        ]
        return windows, owners

    if route.rows and route.slots:
        passes = _agreed((counts.max() + capacity - 1) // capacity)
        windows, owners = lax.fori_loop(jnp.int32(0), passes, one_pass, (windows, owners))
    rank, row = jnp.divmod(owners, max(route.rows, 1))
    senders = Senders(*(jnp.where(owners < 0, -1, x) for x in (rank + schedule.senders.start, row)))
    restored = [lax.bitcast_convert_type(w, x.dtype) for w, x in zip(windows, arrays, strict=True)]
    return restored, senders


def _carrier(dtype: Any) -> Any:
    floating = jnp.issubdtype(dtype, jnp.floating)
    return jnp.dtype(f"uint{jnp.finfo(dtype).bits}") if floating else dtype


def _agreed(passes: jax.Array) -> jax.Array:
    """The most that any device needs: along other mesh axes too, which join the same permutes."""
    axes = tuple(jax.sharding.get_abstract_mesh().manual_axes)
    return lax.pmax(vary(passes, frozenset(axes)), axes)


def _permute(schedule: Schedule, buckets: jax.Array) -> jax.Array:
    """Sends bucket r of [rounds, capacity, ...] in round r, and joins what arrives."""
    arrived = []
    for number, bucket in enumerate(buckets):
        pairs = schedule.pairs(number)
        stays = all(source == destination for source, destination in pairs)
        arrived.append(bucket if stays else lax.ppermute(bucket, schedule.axis_name, pairs))
    return jnp.concatenate(arrived)


def _scatter_forward(route: Route, *operands: Any) -> tuple[Any, Senders]:
    windows, senders = _move(route, *operands)
    return (windows, senders), senders


def _scatter_backward(route: Route, senders: Senders, cotangents: Any) -> tuple[Any, None, None]:
    d_windows, _ = cotangents
    floats = {i: x for i, x in enumerate(d_windows) if x.dtype != jax.dtypes.float0}
    d_rows, _ = scatter(Route(route.schedule.reversed(), route.slots, route.rows), floats, *senders)
    add_copies = functools.partial(_add_copies, route.copies)
    return [jax.tree.map(add_copies, d_rows.get(i)) for i in range(len(d_windows))], None, None


def _add_copies(copies: int, rows: jax.Array) -> jax.Array:
    return rows.reshape(len(rows) // copies, copies, *rows.shape[1:]).sum(1)


_scatter = jax.custom_vjp(_move, nondiff_argnums=(0,))
_scatter.defvjp(_scatter_forward, _scatter_backward)
