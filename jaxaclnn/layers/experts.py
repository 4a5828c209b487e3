"""A whole mixture-of-experts layer, on one device or with the experts on other ranks."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn import arguments
from jaxaclnn.arguments import ArrayInput
from jaxaclnn.errors import missing, require
from jaxaclnn.exchange.api import outward_schedule
from jaxaclnn.layers.feed_forward import Activation, Experts, FeedForward, Weights, tokens_for
from jaxaclnn.layers.round_trip import round_trip
from jaxaclnn.moe.api import grouped_matmul_finalize_routing
from jaxaclnn.moe.routing import checked_choices, gather_rows, route
from jaxaclnn.moe.vjp import Implementation
from jaxaclnn.moe.weights import checked
from jaxaclnn.numerics import ceil_div


def swiglu(hidden: ArrayInput) -> jax.Array:
    """`silu(gate) * up`, where the last axis holds the gate's columns and then the others.

    >>> jaxaclnn.swiglu(jnp.array([0.0, 100.0, 5.0, 2.0])).tolist()
    [0.0, 200.0]
    """
    hidden = arguments.array("hidden", hidden)
    even = hidden.ndim and hidden.shape[-1] % 2 == 0
    require(even, "hidden", f"shape {hidden.shape}", "a last axis of gate and up halves")
    gate, up = jnp.split(hidden, 2, axis=-1)
    return jax.nn.silu(gate) * up


def expert_layer(
    x: ArrayInput,
    expert_ids: ArrayInput,
    routing_weights: ArrayInput,
    up: Weights,
    down: Weights,
    *,
    shared_experts: tuple[Weights, Weights] | None = None,
    activation: Activation = swiglu,
    implementation: Implementation = None,
) -> jax.Array:
    """Routes tokens, runs their experts and combines the results.

        out[t] = sum over choices c of routing_weights[t, c] * activation(x[t] @ up[e]) @ down[e]

    where e is `expert_ids[t, c]`. The input of a quantized matrix is quantized to int8 token by
    token. With float weights the layer is differentiable.

    Args:
        x: [T, H] in float16, bfloat16 or float32.
        expert_ids: integers [T, K]. A choice that names no expert, such as -1, adds nothing.
        routing_weights: floats [T, K].
        up: floats, `Int4Weights` or `Int8Weights` [e, H, 2 * I], or whatever `activation` takes.
        down: likewise, [e, I, H].
        shared_experts: the `(up, down)` of S more experts, of any inner width and kind. Each adds
            its result, unweighted, to every token but padding, whose choices are all -1.
        activation: maps float32 rows to rows, each by itself.
        implementation: as in `grouped_matmul`.

    Returns:
        [T, H] in the type of `x`.

    >>> up, down = jnp.full((2, 1, 2), 100.0), jnp.array([[[1.0]], [[3.0]]])
    >>> jaxaclnn.expert_layer(jnp.ones((1, 1)), [[0, 1]], [[0.5, 0.25]], up, down).tolist()
    [[12500.0]]
    """
    routed, shared = _experts(up, down, shared_experts)
    x, ids, weights = _tokens(x, expert_ids, routing_weights, routed)
    network = FeedForward(activation, x.dtype, implementation)
    sizes, row_index, row_weights = route(ids, weights, num_experts=routed.size)
    rows = jax.tree.map(lambda tokens: gather_rows(tokens, row_index), tokens_for(routed.up, x))
    hidden = network.hidden(routed, rows, sizes)
    out = grouped_matmul_finalize_routing(
        hidden.values,
        routed.down,
        sizes,
        row_index,
        num_rows=len(x),
        x_scale=hidden.scale,
        routing_weights=row_weights,
        implementation=implementation,
    )
    if shared is not None:
        out = _add_shared(network, shared, x, (ids != -1).any(1, keepdims=True), out)
    return out.astype(x.dtype)


def disaggregated_expert_layer(
    x: ArrayInput,
    expert_ids: ArrayInput,
    routing_weights: ArrayInput,
    up: Weights,
    down: Weights,
    *,
    axis_name: Hashable,
    num_experts: int,
    num_attention_ranks: int | None = None,
    shared_experts: tuple[Weights, Weights] | None = None,
    activation: Activation = swiglu,
    send_int8: bool = False,
    micro_batches: int = 1,
    capacity: int | None = None,
    hops: int | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`expert_layer`, with tokens and experts on different ranks. Call it inside `shard_map`.

    An attention rank passes weights of the right shape, which it never reads; an FFN rank's tokens
    are ignored and its result is zeros. A token's terms are added in the order that one device
    adds them. Arguments not listed here are those of `expert_layer` and `attention_to_ffn`.

    Args:
        up: this rank's ceil(num_experts / FFN ranks) experts, like `down`.
        shared_experts: the same on every FFN rank; the ranks take the tokens in turn.
        send_int8: send tokens as int8 with a scale each, as from `quantize_int8`. Float experts
            then see rounded tokens, and differentiating by `x` raises. If every `up` is quantized,
            tokens travel so anyway, as it changes nothing.
        micro_batches: the tokens travel in this many parts, none of which waits for another, so
            the compiler may overlap one's exchange with another's experts.

    Returns:
        [T, H] in the type of `x`.
    """
    routed, shared = _experts(up, down, shared_experts)
    x, ids, weights = _tokens(x, expert_ids, routing_weights, routed)
    require(ids.shape[1], "expert_ids", f"shape {ids.shape}", "at least one choice a token")
    num_experts = arguments.static_int("num_experts", num_experts, 1)
    send_int8 = arguments.static_bool("send_int8", send_int8)
    parts = min(arguments.static_int("micro_batches", micro_batches, 1), max(len(x), 1))
    slots = ceil_div(len(x), parts) * (ids.shape[1] + (0 if shared is None else shared.size))
    schedule = outward_schedule(axis_name, num_attention_ranks, capacity, hops, slots)
    schedule = dataclasses.replace(schedule, overlapped=parts > 1)
    share = ceil_div(num_experts, len(schedule.receivers))
    expected = f"{share}, one FFN rank's share of {num_experts}"
    require(routed.size == share, "up", f"{routed.size} experts", expected)
    network = FeedForward(activation, x.dtype, implementation)
    options: dict[str, Any] = {"num_experts": num_experts, "parts": parts}
    return round_trip(
        schedule, network, routed, shared, x, ids, weights, send_int8=send_int8, **options
    )


def _add_shared(
    network: FeedForward, shared: Experts, x: jax.Array, live: jax.Array, out: jax.Array
) -> jax.Array:
    tokens = tokens_for(shared.up, jnp.where(live, x, 0))
    rows = jax.tree.map(lambda part: jnp.concatenate([part] * shared.size), tokens)
    results = network.results(shared, rows, jnp.full(shared.size, len(x), jnp.int32))
    for term in results.reshape(shared.size, *out.shape):
        out += jnp.where(live, term, 0)
    return out


def _experts(up: Any, down: Any, shared_experts: Any) -> tuple[Experts, Experts | None]:
    routed = _pair("", up, down)
    if shared_experts is None:
        return routed, None
    is_pair = isinstance(shared_experts, tuple | list) and len(shared_experts) == 2
    require(is_pair, "shared_experts", type(shared_experts).__name__, "a pair (up, down)")
    shared = _pair("shared_experts.", *shared_experts)
    got, wanted = ((x.up.shape[1], x.down.shape[2]) for x in (shared, routed))
    expected = f"the routed experts' {wanted}"
    require(got == wanted, "shared_experts", f"input and output widths {got}", expected)
    return routed, shared if shared.size else None


def _pair(prefix: str, up: Any, down: Any) -> Experts:
    experts = Experts(checked(f"{prefix}up", up), checked(f"{prefix}down", down), prefix)
    count = experts.down.shape[0]
    require(count == experts.size, f"{prefix}down", f"{count} experts", f"up's {experts.size}")
    return experts


def _tokens(
    x: Any, expert_ids: Any, routing_weights: Any, experts: Experts
) -> tuple[jax.Array, jax.Array, jax.Array]:
    x = arguments.array("x", x)
    arguments.shape("x", x, tokens=None, width=experts.up.shape[1])
    ids, weights = checked_choices(expert_ids, routing_weights, len(x))
    if weights is None:
        raise missing("routing_weights", "floats shaped like expert_ids")
    return x, ids, weights
