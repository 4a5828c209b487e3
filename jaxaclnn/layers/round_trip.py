"""The disaggregated layer for checked arguments: tokens out, the experts, results back."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.core.numerics import sorting_order
from jaxaclnn.core.transforms import full, vary, varying_axes
from jaxaclnn.exchange.api import ExpertBatch, send_results, send_tokens
from jaxaclnn.exchange.combine import combine_slots
from jaxaclnn.exchange.schedule import Schedule
from jaxaclnn.layers.feed_forward import Experts, FeedForward, Rows
from jaxaclnn.moe.quantizers import quantize_int8


def round_trip(
    schedule: Schedule,
    network: FeedForward,
    routed: Experts,
    shared: Experts | None,
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    *,
    num_experts: int,
    parts: int,
    send_int8: bool,
) -> jax.Array:
    """float32 [T, H]."""
    groups = [routed] if shared is None else [routed, shared]
    held = sum(group.size for group in groups)
    # One device adds a token's experts in ascending order; the same order gives the same bits.
    order = sorting_order(ids)
    ids, weights = (jnp.take_along_axis(choices, order, axis=1) for choices in (ids, weights))
    places = _places(schedule, ids, num_experts, routed.size, held)
    weights = jnp.pad(weights, ((0, 0), (0, held - routed.size)), constant_values=1)
    send_int8 |= all(network.takes_int8(*group.ups) for group in groups)

    def send(x: jax.Array, places: jax.Array) -> ExpertBatch:
        tokens = Rows(*quantize_int8(x)) if send_int8 else Rows(x)
        return send_tokens(schedule, tokens, places, held * len(schedule.receivers))

    def finish(batch: ExpertBatch, weights: jax.Array) -> jax.Array:
        routed_rows = len(schedule.senders) * len(weights) * ids.shape[1]
        results = _on_ffn_ranks(schedule, network, groups, batch, routed_rows)
        window = send_results(schedule, results, batch.ranks, batch.slots, weights.shape)
        return combine_slots(window.data, window.filled, weights)

    split = functools.partial(jnp.array_split, indices_or_sections=parts)
    batches = list(map(send, split(x), split(places)))
    return jnp.concatenate(list(map(finish, batches, split(weights))))


def _places(
    schedule: Schedule, ids: jax.Array, num_experts: int, share: int, held: int
) -> jax.Array:
    """[T, K + S] experts to visit, numbered so that a rank's shared ones follow its `share`."""
    routed = jnp.where((ids >= 0) & (ids < num_experts), ids // share * held + ids % share, -1)
    if held == share:
        return routed
    turn = lax.axis_index(schedule.axis_name) + jnp.arange(len(ids), dtype=jnp.int32)
    first = turn % len(schedule.receivers) * held
    shared = first[:, None] + jnp.arange(share, held, dtype=jnp.int32)[None]
    return jnp.concatenate([routed, jnp.where((ids != -1).any(1, keepdims=True), shared, -1)], 1)


def _on_ffn_ranks(
    schedule: Schedule,
    network: FeedForward,
    groups: list[Experts],
    batch: ExpertBatch,
    routed_rows: int,
) -> jax.Array:
    """The experts' results, in a branch that attention ranks do not take."""
    # The gradient of a replicated value is a sum over all ranks, which must not be in the branch.
    operands = vary((groups, batch.rows, batch.group_sizes))
    work = functools.partial(_results, network, routed_rows)
    if schedule.senders == schedule.receivers or _captures_replicated(network, groups[0], batch):
        return work(*operands)

    def idle(*_: Any) -> jax.Array:
        return full((len(batch.ranks), groups[0].down.shape[2]), 0, jnp.float32, like=operands)

    is_ffn = lax.axis_index(schedule.axis_name) >= schedule.receivers.start
    return lax.cond(is_ffn, work, idle, *operands)


def _captures_replicated(network: FeedForward, experts: Experts, batch: ExpertBatch) -> bool:
    """Whether the activation closes over a traced float that the rows' ranks share."""
    hidden = full((len(batch.ranks), experts.up.shape[2]), 0, jnp.float32, like=(experts, batch))
    traced = network.captured(experts, hidden)
    floats = (value for value in traced if jnp.issubdtype(value.dtype, jnp.floating))
    return any(varying_axes(value) != varying_axes(hidden) for value in floats)


def _results(
    network: FeedForward, routed_rows: int, groups: list[Experts], rows: Rows, sizes: jax.Array
) -> jax.Array:
    if len(groups) == 1:
        return network.results(groups[0], rows, sizes)
    routed, shared = groups
    routed_sizes, shared_sizes = sizes[: routed.size], sizes[routed.size :]
    # The shared experts' rows start where the others end, so at `routed_rows` at the latest.
    start, shared_rows = routed_sizes.sum(dtype=jnp.int32), len(rows.values) - routed_rows
    head = jax.tree.map(lambda part: part[:routed_rows], rows)
    tail = jax.tree.map(lambda part: lax.dynamic_slice_in_dim(part, start, shared_rows), rows)
    out = jnp.pad(network.results(routed, head, routed_sizes), ((0, shared_rows), (0, 0)))
    return lax.dynamic_update_slice_in_dim(
        out, network.results(shared, tail, shared_sizes), start, 0
    )
