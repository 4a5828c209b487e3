"""aclnnFFNToAttention."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxaclnn.core import arguments, sharding
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.core.export import names_symbolic_sizes, serializable
from jaxaclnn.core.numerics import ceil_div
from jaxaclnn.errors import missing, require
from jaxaclnn.exchange import api
from jaxaclnn.exchange.schedule import Schedule, default_capacity
from jaxaclnn.vendor import limits

_PADDING, _NOWHERE = -1, -2  # ranks: the exchange counts a row for the second as dropped


@serializable
class TokenWindow(NamedTuple):
    """The calling rank's window after the exchange."""

    token_data: jax.Array  # [M, Bs, E, HS]
    token_info_table: jax.Array  # int32 [M, Bs, E]: 1 where a row has arrived
    dropped: jax.Array  # int32: this rank's own rows with a bad id, plus its count's excess over Y


@names_symbolic_sizes
def ffn_to_attention(
    x: ArrayInput,
    session_ids: ArrayInput,
    micro_batch_ids: ArrayInput,
    token_ids: ArrayInput,
    expert_offsets: ArrayInput,
    actual_token_num: ArrayInput,
    *,
    attn_rank_table: ArrayInput | None = None,
    group: Hashable,
    world_size: int,
    token_info_table_shape: Sequence[int],
    token_data_shape: Sequence[int],
    window: TokenWindow | tuple[ArrayInput, ArrayInput] | None = None,
    num_attention_ranks: int | None = None,
    capacity: int | None = None,
    hops: int | None = None,
    strict: bool = False,
) -> TokenWindow:
    """Writes experts' rows into their slots on the attention ranks, with CANN's arguments.

    For each i below `actual_token_num[0]`, on rank `attn_rank_table[session_ids[i]]`:

        token_data      [micro_batch_ids[i], token_ids[i], expert_offsets[i], :H] = x[i]
        token_info_table[micro_batch_ids[i], token_ids[i], expert_offsets[i]]     = 1

    Unlike CANN's operator, **every rank calls it**, inside `shard_map`, and gets its window as a
    result; attention ranks pass a count of 0. A row with any id out of range is dropped and
    counted. Of several rows for one slot, that of the highest (rank, i) wins. Arrays may be
    traced, and `x` and the window's data are differentiable in reverse mode.

    Args:
        x: float16 or bfloat16 [Y, H].
        session_ids: integers [Y], the attention worker of each row.
        micro_batch_ids: integers [Y], below M.
        token_ids: integers [Y], below Bs.
        expert_offsets: integers [Y], below E: the token's slot, not an expert's id.
        actual_token_num: integers [1], clamped to [0, Y]. Later rows and their ids are ignored.
        attn_rank_table: integers [A] below A, each worker's rank; by default its own number.
        group: the name of the mesh axis; static, like all that follows but `window`.
        world_size: the size of that axis.
        token_info_table_shape: [M, Bs, E].
        token_data_shape: [M, Bs, E, HS], with HS >= H. The columns from H on are never written.
        window: an earlier result, or `(token_data, token_info_table)`, to write into; by default
            zeros. No flag is ever cleared.
        num_attention_ranks: A, which saves rounds. Rows on the first A ranks, and rows for the
            others, are then dropped and counted.
        capacity: as in `jaxaclnn.attention_to_ffn`, like `hops`.
        strict: also refuse sizes that CANN's chips do not take.

    Returns:
        This rank's `TokenWindow`.
    """
    named = dict(session_ids=session_ids, micro_batch_ids=micro_batch_ids, token_ids=token_ids)
    named |= dict(expert_offsets=expert_offsets)
    for name, tensor in dict(x=x, **named, actual_token_num=actual_token_num).items():
        arguments.raw_array(name, tensor)  # a missing tensor outranks every other fault
    x = arguments.array("x", x, (jnp.float16, jnp.bfloat16))
    arguments.shape("x", x, Y=None, H=None)
    ids = [_vector(name, value, Y=len(x)) for name, value in named.items()]
    count = _vector("actual_token_num", actual_token_num, one=1)
    world = sharding.world_size("group", group)
    given = arguments.static_int("world_size", world_size)
    require(given == world, "world_size", given, f"{world}, the size of the axis {group!r}")
    data_shape = _data_shape(token_info_table_shape, token_data_shape, x.shape[1])
    table = None if attn_rank_table is None else _table(attn_rank_table, world)
    data, flags = _window(window, data_shape, x.dtype)
    schedule = _schedule(group, num_attention_ranks, table, capacity, hops, flags.size)
    if arguments.static_bool("strict", strict):
        limits.exchange(x.shape[1], data_shape, world, group)

    ranks, slots, excess = _addresses(flags.shape, ids, count[0], table)
    before = data, jnp.zeros(flags.shape, bool)
    after = api.send_results(schedule, x, ranks, slots, flags.shape, before, columns=x.shape[1])
    return TokenWindow(after.data, jnp.where(after.filled, 1, flags), after.dropped + excess)


def _vector(name: str, value: Any, **length: int | None) -> jax.Array:
    indices = arguments.indices(name, value)
    arguments.shape(name, indices, **length)
    return jnp.asarray(indices)


def _table(value: Any, world: int) -> jax.Array:
    table = _vector("attn_rank_table", value, A=None)
    expected = f"an entry for each attention rank: at least 1, and fewer than all {world} ranks"
    require(0 < len(table) < world, "attn_rank_table", f"{len(table)} entries", expected)
    return table


def _sizes(name: str, value: Any, axes: Sequence[str]) -> tuple[int, ...]:
    expected = f"[{', '.join(axes)}]"
    if value is None:
        raise missing(name, expected)
    listed = isinstance(value, Sequence) or getattr(value, "ndim", None) == 1
    require(listed and len(value) == len(axes), name, repr(value), expected)
    return tuple(arguments.static_int(name, size, 0) for size in value)


def _data_shape(table_shape: Any, data_shape: Any, width: int) -> tuple[int, ...]:
    slots = _sizes("token_info_table_shape", table_shape, ("M", "Bs", "E"))
    shape = _sizes("token_data_shape", data_shape, ("M", "Bs", "E", "HS"))
    expected = f"it to start with token_info_table_shape's {slots}"
    require(shape[:3] == slots, "token_data_shape", shape, expected)
    require(shape[3] >= width, "token_data_shape", f"HS = {shape[3]}", f"at least H = {width}")
    few = math.prod(slots) < arguments.INT32_MAX
    require(few, "token_info_table_shape", slots, "fewer than 2^31 slots")
    return shape


def _window(window: Any, shape: tuple[int, ...], dtype: Any) -> tuple[jax.Array, jax.Array]:
    if window is None:
        return jnp.zeros(shape, dtype), jnp.zeros(shape[:3], jnp.int32)
    data, flags = api.window_parts(window, "(token_data, token_info_table)")
    data = arguments.array("window.token_data", data, (dtype,))
    flags = jnp.asarray(arguments.indices("window.token_info_table", flags))
    slots = dict(zip(("M", "Bs", "E"), shape, strict=False))
    arguments.shape("window.token_data", data, **slots, HS=shape[3])
    arguments.shape("window.token_info_table", flags, **slots)
    return data, flags


def _schedule(
    group: Any, attention_ranks: Any, table: jax.Array | None, capacity: Any, hops: Any, slots: int
) -> Schedule:
    """From the ranks that may receive rows to those that may send them."""
    schedule = api.outward_schedule(group, attention_ranks, capacity, hops, slots)
    if attention_ranks is not None:
        if table is not None:
            expected = f"{len(table)}, the length of attn_rank_table"
            require(attention_ranks == len(table), "num_attention_ranks", attention_ranks, expected)
        return schedule
    # Any rank may send, but only FFN ranks are likely to: half of all, unless a table tells.
    world = schedule.ring
    if capacity is None:
        ffn = ceil_div(world, 2) if table is None else world - len(table)
        schedule = dataclasses.replace(schedule, capacity=default_capacity(slots, ffn))
    return schedule if table is None else dataclasses.replace(schedule, senders=range(len(table)))


@jax.jit(static_argnums=0)
def _addresses(
    shape: tuple[int, ...], ids: list[jax.Array], count: jax.Array, table: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each row's rank and flat slot, and how far `count` exceeds the rows."""
    ranks, *place = ids
    if table is not None:
        ranks = table.at[ranks].get(mode="fill", fill_value=_NOWHERE, wrap_negative_indices=False)
    # Id by id: in the flat slot, one id's excess would land in another token's place.
    valid, slots = ranks >= 0, jnp.zeros_like(ranks)
    for index, size in zip(place, shape, strict=True):
        valid &= (index >= 0) & (index < size)
        slots = slots * size + index
    rows = len(ranks)
    live = jnp.arange(rows, dtype=jnp.int32) < count
    ranks = jnp.where(live, jnp.where(valid, ranks, _NOWHERE), _PADDING)
    return ranks, slots, jnp.maximum(count, rows) - rows
