"""A differentiable remote scatter: each row is written to a slot on another rank, bit for bit."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.core import compat
from jaxaclnn.core.numerics import sorting_order
from jaxaclnn.core.transforms import forbid_second_order, full, vary, varying_axes
from jaxaclnn.dispatch import chips
from jaxaclnn.exchange.schedule import Hop, Schedule


class Route(NamedTuple):
    """The static side of a scatter."""

    schedule: Schedule
    rows: int  # that each sender addresses
    slots: int  # that each receiver has
    copies: int = 1  # row i carries entry i // copies of the arrays
    columns: int | None = None  # that a row fills, if the slots are wider

    def filled_part(self, slots: Any = slice(None)) -> tuple[Any, ...]:
        """The index of what rows overwrite in these slots of a window."""
        return (slots,) if self.columns is None else (slots, slice(self.columns))


class Senders(NamedTuple):
    """Which row filled each slot; -1 in both for an empty slot."""

    rank: jax.Array
    row: jax.Array


def scatter(
    route: Route, tree: Any, ranks: jax.Array, slots: jax.Array, into: Any, tiles: None
) -> tuple[Any, Senders]:
    """Writes row i of each array in `tree` to `slots[i]` of its window in `into` on `ranks[i]`.

    Without `into` the windows are zeros. Rows that are not `deliverable` stay behind. Of several
    rows for one slot, that of the highest (rank, i) wins. Gradients travel the same way back.
    """
    arrays, structure = jax.tree.flatten(tree)
    windows = jax.tree.leaves(empty_windows(route, tree) if into is None else into)
    operands = arrays, windows, ranks, slots
    axes = varying_axes((operands, lax.axis_index(route.schedule.axis_name)))
    windows, senders = _scatter(route, *vary(operands, axes))
    return jax.tree.unflatten(structure, windows), senders


def empty_windows(route: Route, tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros((route.slots, *x.shape[1:]), x.dtype), tree)


def overwrite(route: Route, window: jax.Array, senders: Senders, rows: Any) -> jax.Array:
    """`window`, with `rows` in the slots that have a sender."""
    part = route.filled_part()
    filled = jnp.expand_dims(senders.rank >= 0, range(1, window.ndim))
    return window.at[part].set(jnp.where(filled, rows, window[part]))


def deliverable(route: Route, ranks: jax.Array, slots: jax.Array) -> jax.Array:
    """Which rows name a slot that exists, and are on a rank that sends."""
    schedule = route.schedule
    sends = _within(lax.axis_index(schedule.axis_name), schedule.senders)
    return sends & _within(ranks, schedule.receivers) & _within(slots, range(route.slots))


def _within(values: jax.Array, allowed: range) -> jax.Array:
    return (values >= allowed.start) & (values < allowed.stop)


def _move(
    route: Route, arrays: list[Any], windows: list[Any], ranks: jax.Array, slots: jax.Array
) -> tuple[list[jax.Array], Senders]:
    arrays, windows = forbid_second_order("The exchange", (arrays, windows))
    schedule = route.schedule
    capacity = min(schedule.capacity, route.rows)
    sender = lax.axis_index(schedule.axis_name) - schedule.senders.start
    order, first, counts = _sort_into_buckets(route, sender, ranks, slots)
    payloads = [x if _gathers_exactly(x) else _as_bits(x) for x in arrays]

    def one_pass(number: Any, state: Any) -> Any:
        windows, owners = state
        place = number * capacity + jnp.arange(capacity, dtype=jnp.int32)[None]
        rows = order.at[first[:, None] + place].get(mode="clip")
        # A rank that nobody sends to receives zeros, so 0 has to mean "no row".
        slot_plus_one = jnp.where(place < counts[:, None], slots[rows] + 1, 0)
        header = _permute(schedule, jnp.stack([slot_plus_one, sender * route.rows + rows], -1))
        slot, claim = jnp.where(header[:, 0] > 0, header[:, 0] - 1, route.slots), header[:, 1]
        owners = owners.at[slot].max(claim, mode="drop")
        won = owners.at[slot].get(mode="clip") == claim
        target = route.filled_part(jnp.where(won, slot, route.slots))
        entries = lax.div(rows, jnp.int32(route.copies))
        arrived = (_permute(schedule, _as_bits(x[entries])) for x in payloads)
        pairs = zip(windows, arrived, strict=True)
        return [window.at[target].set(new, mode="drop") for window, new in pairs], owners

    state = list(map(_as_bits, windows)), full((route.slots,), -1, jnp.int32, like=ranks)
    if route.rows and route.slots:
        passes = _agreed((counts.max() + capacity - 1) // capacity)
        state = one_pass(0, state) if schedule.overlapped else state
        state = lax.fori_loop(jnp.int32(schedule.overlapped), passes, one_pass, state)
    windows, owners = state
    rank, row = (divide(owners, jnp.int32(max(route.rows, 1))) for divide in (lax.div, lax.rem))
    senders = Senders(*(jnp.where(owners < 0, -1, x) for x in (rank + schedule.senders.start, row)))
    restored = [lax.bitcast_convert_type(w, x.dtype) for w, x in zip(windows, arrays, strict=True)]
    return restored, senders


def _sort_into_buckets(
    route: Route, sender: jax.Array, ranks: jax.Array, slots: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The rows in order of their buckets, and where each bucket starts there and its size."""
    schedule = route.schedule
    buckets = math.prod(schedule.grid)
    bucket = (ranks - schedule.receivers.start - sender) % schedule.ring
    bucket = jnp.where(deliverable(route, ranks, slots), bucket, buckets)
    counts = jnp.zeros(buckets, jnp.int32).at[bucket].add(1, mode="drop")
    order = sorting_order(bucket)
    return order, jnp.cumsum(counts, dtype=jnp.int32) - counts, counts


def _as_bits(x: jax.Array) -> jax.Array:
    """Floats travel as integers: XLA's CPU back end would widen bfloat16 and alter NaN payloads."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return lax.bitcast_convert_type(x, jnp.dtype(f"uint{jnp.finfo(x.dtype).bits}"))
    return x


def _gathers_exactly(x: jax.Array) -> bool:
    """Whether XLA is known to gather these floats without widening them.

    Only the rows sent then need a bitcast, which is a copy, and most rows are usually padding.
    """
    bfloat16 = (jnp.bfloat16,) if compat.GATHERS_BFLOAT16 else ()
    return chips.traced_for(x).is_cpu and x.dtype in (jnp.float32, jnp.float16, *bfloat16)


def _agreed(passes: jax.Array) -> jax.Array:
    """The most that any device needs: along other mesh axes too, which join the same permutes."""
    axes = tuple(jax.sharding.get_abstract_mesh().manual_axes)
    return lax.pmax(vary(passes, frozenset(axes)), axes)


def _permute(schedule: Schedule, buckets: jax.Array) -> jax.Array:
    """Takes each of [buckets, capacity, ...] to its receiver, and joins the rows that arrive."""
    count, capacity, *row = buckets.shape
    grid = buckets.reshape(*schedule.grid, capacity, *row)
    for hop in schedule.path:
        grid = _hop(schedule.axis_name, hop, grid)
    return grid.reshape(count * capacity, *row)


def _hop(axis_name: Any, hop: Hop, grid: jax.Array) -> jax.Array:
    parts = (lax.index_in_dim(grid, i, hop.axis) for i in range(len(hop.shifts)))
    arrived = [
        part if hop.stays(shift) else lax.ppermute(part, axis_name, hop.pairs(shift))
        for part, shift in zip(parts, hop.shifts, strict=True)
    ]
    return jnp.concatenate(arrived, hop.axis)


def _scatter_forward(route: Route, *operands: Any) -> tuple[Any, Senders]:
    windows, senders = _move(route, *operands)
    return (windows, senders), senders


def _scatter_backward(route: Route, senders: Senders, cotangents: Any) -> tuple[Any, ...]:
    d_windows = [None if x.dtype == jax.dtypes.float0 else x for x in cotangents[0]]
    back = Route(route.schedule.reversed(), route.slots, route.rows)
    d_rows, _ = scatter(
        back, jax.tree.map(lambda x: x[route.filled_part()], d_windows), *senders, None, None
    )
    d_arrays = jax.tree.map(lambda x: _add_copies(route.copies, x), d_rows)
    d_before = jax.tree.map(lambda x: overwrite(route, x, senders, 0), d_windows)
    return d_arrays, d_before, None, None


def _add_copies(copies: int, rows: jax.Array) -> jax.Array:
    return rows.reshape(len(rows) // copies, copies, *rows.shape[1:]).sum(1)


_scatter = jax.custom_vjp(_move, nondiff_argnums=(0,))
_scatter.defvjp(_scatter_forward, _scatter_backward)
