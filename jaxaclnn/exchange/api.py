"""The two directions of the exchange: tokens out to their experts, and results back."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import INT32_MAX, ArrayInput
from jaxaclnn.core.export import names_symbolic_sizes, serializable
from jaxaclnn.core.numerics import ceil_div, sorting_order
from jaxaclnn.core.sharding import world_size
from jaxaclnn.dispatch.plans import Plan
from jaxaclnn.errors import invalid, missing, require
from jaxaclnn.exchange import backends, transport
from jaxaclnn.exchange.schedule import Schedule, default_capacity
from jaxaclnn.exchange.transport import Route


@serializable
class ExpertBatch(NamedTuple):
    """The rows that reached one FFN rank, sorted by expert, then attention rank, then token.

    Attributes:
        rows: [Y, ...] for each array that was sent, with zeros past the last group.
        group_sizes: int32 [experts on each FFN rank].
        ranks: int32 [Y], where each row came from, or -1.
        slots: int32 [Y], its token * K + choice there, or -1.
        dropped: an int32 count of this rank's own choices that named no expert, apart from -1.
    """

    rows: Any
    group_sizes: jax.Array
    ranks: jax.Array
    slots: jax.Array
    dropped: jax.Array


@serializable
class Window(NamedTuple):
    """The rows that reached one attention rank, each in the slot that it was addressed to.

    Attributes:
        data: [*window_shape, ...] for each array that was sent.
        filled: bool [*window_shape].
        dropped: an int32 count of this rank's own rows that could not be delivered.
    """

    data: Any
    filled: jax.Array
    dropped: jax.Array


@names_symbolic_sizes
def attention_to_ffn(
    x: Any,
    expert_ids: ArrayInput,
    *,
    axis_name: Hashable,
    num_experts: int,
    num_attention_ranks: int | None = None,
    capacity: int | None = None,
    hops: int | None = None,
    implementation: str | None = None,
) -> ExpertBatch:
    """Sends each token to the ranks that hold its experts. Every rank calls it, in `shard_map`.

    The first A ranks run attention and the other F run experts, ceil(num_experts / F) each, in
    order. No row is lost, however skewed the routing: the result has room for Y = A * T * K.
    Rows arrive bit for bit, and float ones are differentiable in reverse mode.

    Args:
        x: tokens [T, ...] of any type, or a pytree of such arrays, such as int8 rows with their
            scales. What an FFN rank passes here and as `expert_ids` is ignored.
        expert_ids: integers [T, K]. -1 sends nothing; other ids outside [0, num_experts) are
            dropped and counted.
        axis_name: the mesh axis of the ranks; static, like all that follows.
        num_experts: on all FFN ranks together.
        num_attention_ranks: A. By default every rank has both jobs, so A = F = the axis's size.
        capacity: the rows that one pass takes from one rank to another. It changes the speed,
            never the result.
        hops: 1 sends rows directly, in max(A, F) rounds; 2 relays them, in about twice the square
            root of that. By default, 2 above 64 rounds. The result is the same.
        implementation: None or "xla" for rounds of `ppermute`; "reference" gathers everything.

    Returns:
        This rank's `ExpertBatch`, ready for `grouped_matmul`; it is empty on an attention rank.
    """
    ids = arguments.indices("expert_ids", expert_ids)
    arguments.shape("expert_ids", ids, tokens=None, k=None)
    require(ids.shape[1], "expert_ids", f"shape {ids.shape}", "at least one choice a token")
    x = _rows(x, len(ids), "expert_ids")
    num_experts = arguments.static_int("num_experts", num_experts, 1)
    schedule = outward_schedule(axis_name, num_attention_ranks, capacity, hops, ids.size)
    return send_tokens(schedule, x, ids, num_experts, implementation)


@names_symbolic_sizes
def ffn_to_attention(
    x: Any,
    ranks: ArrayInput,
    slots: ArrayInput,
    *,
    axis_name: Hashable,
    window_shape: Sequence[int] | int,
    window: Window | tuple[Any, ArrayInput] | None = None,
    num_attention_ranks: int | None = None,
    capacity: int | None = None,
    hops: int | None = None,
    implementation: str | None = None,
) -> Window:
    """Writes `x[i]` to slot `slots[i]` of rank `ranks[i]`. Every rank calls it, in `shard_map`.

    Nothing is summed or converted, and no row is lost, however many go to one rank. Of several
    rows for one slot, that of the highest (sending rank, i) wins. Float rows are differentiable
    in reverse mode.

    Args:
        x: rows [Y, ...] of any type, or a pytree of such arrays.
        ranks: integers [Y], as in `ExpertBatch`. -1 marks padding. Other rows are dropped and
            counted if they name no attention rank or no slot, or are on a rank without experts.
        slots: integers [Y], flat indices into `window_shape`.
        axis_name: as in `attention_to_ffn`, like the last four arguments.
        window_shape: the slots of an attention rank, usually (T, K); static.
        window: an earlier `Window`, or its `(data, filled)`, to write into. Slots that no row
            addresses keep what they hold; by default that is zeros and False.

    Returns:
        This rank's `Window`, ready for `combine_slots`; it is empty on an FFN rank.

    CANN's operator writes into the receiver's memory; here the receiver gets a result.
    """
    ranks, slots = arguments.indices("ranks", ranks), arguments.indices("slots", slots)
    arguments.shape("ranks", ranks, rows=None)
    arguments.shape("slots", slots, rows=len(ranks))
    x = _rows(x, len(ranks), "ranks")
    sizes = window_shape if isinstance(window_shape, Sequence) else (window_shape,)
    shape = tuple(arguments.static_int("window_shape", size, 0) for size in sizes)
    schedule = outward_schedule(axis_name, num_attention_ranks, capacity, hops, math.prod(shape))
    before = None if window is None else _window(window, x, shape)
    return send_results(schedule, x, ranks, slots, shape, before, implementation)


def send_tokens(
    schedule: Schedule, x: Any, ids: Any, num_experts: int, implementation: str | None = None
) -> ExpertBatch:
    """`attention_to_ffn` for checked arguments."""
    route = _route(schedule, ids.size, len(schedule.senders) * ids.size, copies=ids.shape[1])
    plan = backends.plan("attention_to_ffn", implementation)
    return _attention_to_ffn(plan, route, num_experts, x, ids)


def send_results(
    outward: Schedule,
    x: Any,
    ranks: Any,
    slots: Any,
    shape: tuple[int, ...],
    window: tuple[Any, jax.Array] | None = None,
    implementation: str | None = None,
    columns: int | None = None,
) -> Window:
    """`ffn_to_attention` for checked arguments. Rows may fill just `columns` of a wider window."""
    route = _route(outward.reversed(), len(ranks), math.prod(shape), columns=columns)
    plan = backends.plan("ffn_to_attention", implementation)
    return _ffn_to_attention(plan, route, shape, x, ranks, slots, window)


def sides(axis_name: Any, attention_ranks: Any) -> tuple[range, range]:
    """The attention ranks and the FFN ranks."""
    world = world_size("axis_name", axis_name)
    if attention_ranks is None:
        return range(world), range(world)
    split = arguments.static_int("num_attention_ranks", attention_ranks, 1)
    expected = f"fewer than the axis's {world} ranks, or None for every rank to do both jobs"
    require(split < world, "num_attention_ranks", split, expected)
    return range(split), range(split, world)


def outward_schedule(
    axis_name: Any, attention_ranks: Any, capacity: Any, hops: Any, slots: int
) -> Schedule:
    """The schedule from attention ranks, with `slots` each, to FFN ranks."""
    attention, ffn = sides(axis_name, attention_ranks)
    if capacity is None:
        capacity = default_capacity(slots, len(ffn))
    capacity = arguments.static_int("capacity", capacity, 1)
    hops = None if hops is None else arguments.static_int("hops", hops, 1, 2)
    return Schedule(axis_name, attention, ffn, capacity, hops)


def window_parts(window: Any, expected: str) -> tuple[Any, Any]:
    """The data and the flags of a pair, or of an earlier result, which also has `dropped`."""
    valid = isinstance(window, tuple | list) and (len(window) == 2 or hasattr(window, "dropped"))
    require(valid, "window", type(window).__name__, f"an earlier result, or {expected}")
    return window[0], window[1]


def _route(schedule: Schedule, rows: int, slots: int, **options: Any) -> Route:
    most = max(len(schedule.senders) * rows, len(schedule.receivers) * slots)
    require(most < INT32_MAX, "x", f"{most} rows or slots on all ranks", "fewer than 2^31")
    return Route(schedule, rows, slots, **options)


def _window(window: Any, x: Any, shape: tuple[int, ...]) -> tuple[Any, jax.Array]:
    def check(rows: jax.Array, held: Any) -> jax.Array:
        held, wanted = arguments.data("window.data", held), (*shape, *rows.shape[1:])
        fits = (held.dtype, held.shape) == (rows.dtype, wanted)
        require(fits, "window.data", f"{held.dtype} {held.shape}", f"{rows.dtype} {wanted}")
        return held

    data, filled = window_parts(window, "(data, filled)")
    structure: Any = jax.tree.structure(x)
    try:
        held = structure.flatten_up_to(data)
    except ValueError:
        raise invalid("window.data", jax.tree.structure(data), f"x's {structure}") from None
    filled = arguments.booleans("window.filled", filled)
    require(filled.shape == shape, "window.filled", f"shape {filled.shape}", f"shape {shape}")
    return structure.unflatten(map(check, jax.tree.leaves(x), held)), filled.astype(bool)


def _rows(x: Any, rows: int, source: str) -> Any:
    def check(leaf: Any) -> jax.Array:
        leaf = arguments.data("x", leaf)
        expected = f"[{rows}, ...], a row for each one of {source}"
        require(leaf.shape[:1] == (rows,), "x", f"shape {leaf.shape}", expected)
        return leaf

    def is_array(node: Any) -> bool:
        """A nested list of numbers is one array, not a pytree of scalars."""
        scalars = all(jnp.ndim(leaf) == 0 for leaf in jax.tree.leaves(node))
        return isinstance(node, list | tuple) and scalars

    if x is None:
        raise missing("x", "an array")
    return jax.tree.map(check, x, is_leaf=is_array)


@jax.jit(static_argnums=(0, 1, 2))
def _attention_to_ffn(
    plan: Plan, route: Route, num_experts: int, x: Any, ids: jax.Array
) -> ExpertBatch:
    schedule = route.schedule
    me, ffn = lax.axis_index(schedule.axis_name), schedule.receivers
    local = ceil_div(num_experts, len(ffn))
    nowhere = local * len(ffn)
    ids = jnp.where(me < len(schedule.senders), ids.ravel(), -1)
    valid = (ids >= 0) & (ids < num_experts)
    experts = jnp.where(valid, ids, nowhere)
    mine = jnp.zeros(nowhere + 1, jnp.int32).at[experts].add(1)

    # With everyone's counts, a sender knows each row's final place, so nobody sorts rows again.
    sender = jnp.arange(len(schedule.senders), dtype=jnp.int32)[:, None]
    counts = lax.psum(jnp.where(sender == me, mine[None, :-1], 0), schedule.axis_name)
    totals = counts.sum(0, dtype=jnp.int32).reshape(len(ffn), local)
    before_me = jnp.where(sender < me, counts, 0).sum(0, dtype=jnp.int32)
    base = (jnp.cumsum(totals, 1, dtype=jnp.int32) - totals).ravel() + before_me
    every = jnp.arange(len(experts), dtype=jnp.int32)
    sorted_place = (
        jnp.zeros_like(experts).at[sorting_order(experts)].set(every, unique_indices=True)
    )
    among_mine = sorted_place - (jnp.cumsum(mine, dtype=jnp.int32) - mine)[experts]
    slots = base.at[experts].get(mode="clip") + among_mine

    ranks = jnp.where(valid, ffn.start + experts // local, -1)
    rows, senders = plan.run(route, x, ranks, slots, None)
    sizes = jnp.where(me >= ffn.start, totals[jnp.maximum(me - ffn.start, 0)], 0)
    dropped = jnp.sum(~valid & (ids != -1), dtype=jnp.int32)
    return ExpertBatch(rows, sizes, senders.rank, senders.row, dropped)


@jax.jit(static_argnums=(0, 1, 2))
def _ffn_to_attention(
    plan: Plan, route: Route, shape: tuple[int, ...], x: Any, ranks: Any, slots: Any, window: Any
) -> Window:
    data, filled = window or (None, False)
    flat = jax.tree.map(lambda held: held.reshape(route.slots, *held.shape[len(shape) :]), data)
    flat, senders = plan.run(route, x, ranks, slots, flat)
    lost = ~transport.deliverable(route, ranks, slots) & (ranks != -1)
    data = jax.tree.map(lambda rows: rows.reshape((*shape, *rows.shape[1:])), flat)
    return Window(data, filled | (senders.rank >= 0).reshape(shape), jnp.sum(lost, dtype=jnp.int32))
