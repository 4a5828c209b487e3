"""A whole mixture-of-experts layer, on one device or with the experts on other ranks."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.core import arguments, sharding
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.core.export import names_symbolic_sizes
from jaxaclnn.core.numerics import ceil_div
from jaxaclnn.dispatch import partitioning
from jaxaclnn.dispatch.layouts import Split, checked_split, require_distinct
from jaxaclnn.errors import missing, require
from jaxaclnn.exchange.api import outward_schedule
from jaxaclnn.layers import split_by_choice, split_by_device
from jaxaclnn.layers.activations import swiglu
from jaxaclnn.layers.feed_forward import Activation, Experts, FeedForward
from jaxaclnn.layers.round_trip import round_trip
from jaxaclnn.moe.backends import Implementation
from jaxaclnn.moe.low_rank import LowRank, Weights, checked, matrices_of
from jaxaclnn.moe.one_layer import OneLayer
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.routing import checked_choices, reported_choices
from jaxaclnn.moe.weights import QuantizedWeights

Matrices: TypeAlias = QuantizedWeights | LowRank | OneLayer | jax.Array
Up: TypeAlias = Matrices | tuple[Matrices, Matrices]


@names_symbolic_sizes
def expert_layer(
    x: ArrayInput,
    expert_ids: ArrayInput,
    routing_weights: ArrayInput,
    up: Up,
    down: Matrices,
    *,
    up_bias: ArrayInput | None = None,
    down_bias: ArrayInput | None = None,
    shared_experts: tuple[Up, Matrices] | None = None,
    activation: Activation = swiglu,
    quantize_activations: bool | None = None,
    split: Split | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Routes tokens, runs their experts and combines the results.

        hidden = activation(x[t] @ up[e] + up_bias[e])
        out[t] = sum over choices c of routing_weights[t, c] * (hidden @ down[e] + down_bias[e])

    where e is `expert_ids[t, c]`. With float activations the layer is differentiable by all but
    quantized weights, which stay packed. On a mesh it follows its arrays' shardings: by tokens, by
    experts, and by the inner width I.

    Args:
        x: [T, H] in float16, bfloat16 or float32.
        expert_ids: integers [T, K]. A choice that names no expert, such as -1, adds nothing;
            `checkify` reports one that is too large.
        routing_weights: floats [T, K].
        up: floats, quantized weights of any type, a `LowRank` or a `OneLayer`: [e, H, 2 * I], or
            whatever `activation` takes. Or a pair `(gate, up)` of [e, H, I], both quantized or
            neither, which is the layout for splitting I over devices.
        down: likewise, [e, I, H].
        up_bias: floats [e, 2 * I], or a pair of [e, I] if `up` is one.
        down_bias: floats [e, H].
        shared_experts: the `(up, down)` of S more experts, of any inner width and kind. Each adds
            its result, unweighted, to every token but padding, whose choices are all -1.
        activation: maps float32 rows to rows, each by itself. It gets two arrays if `up` is a pair.
        quantize_activations: whether a quantized matrix's input is rounded to int8, token by token,
            which is faster, less exact and has no gradient. None rounds it for `Int4Weights` and
            `Int8Weights`, True for `Fp4Weights` too, and False for none. True is refused if any
            matrix is FP8, or all are floats. A `LowRank` follows its base. Static.
        split: the mesh axes of "tokens", "experts" and "inner". On automatic axes, it is needed to
            split the experts, and on a TPU for any split.
        implementation: as in `grouped_matmul`.

    Returns:
        [T, H] in the type of `x`.

    Examples:
        >>> up, down = jnp.full((2, 1, 2), 100.0), jnp.array([[[1.0]], [[3.0]]])
        >>> jaxaclnn.expert_layer(jnp.ones((1, 1)), [[0, 1]], [[0.5, 0.25]], up, down).tolist()
        [[12500.0]]
    """
    routed, shared = _experts(up, down, up_bias, down_bias, shared_experts)
    x, ids, weights = _tokens(x, expert_ids, routing_weights, routed)
    ids = reported_choices(ids, routed.size)
    rounding = _checked_rounding(quantize_activations, routed, shared)
    network = FeedForward(activation, x.dtype, implementation, rounding)
    arrays = routed, shared, x, ids, weights
    inner = math.gcd(*(math.gcd(x.up_units, x.down_units) for x in (routed, shared) if x))
    named = checked_split(split, arrays, tokens=len(x), experts=routed.size, inner=inner)
    if named is not None:  # the experts' axes may split the tokens too
        axes = dict(named)
        require_distinct((("rows", tuple({*axes["tokens"], *axes["experts"]})), named[-1]))
    if not partitioning.is_needed(arrays, named) or 0 in (x.size, ids.size):
        out = network.routed(routed, x, ids, weights, x.dtype if shared is None else jnp.float32)
        return network.with_shared(shared, x, ids, out).astype(x.dtype)
    # A `shard_map` takes no traced closure, so such an activation has to stay outside.
    hidden = jax.ShapeDtypeStruct((ids.size, routed.up.shape[2]), jnp.float32)
    if (named or sharding.is_explicit(arrays)) and not network.captured(routed, hidden):
        return split_by_device.layer(named, network, *arrays)
    return split_by_choice.layer(named, network, *arrays)


@names_symbolic_sizes
def disaggregated_expert_layer(
    x: ArrayInput,
    expert_ids: ArrayInput,
    routing_weights: ArrayInput,
    up: Up,
    down: Matrices,
    *,
    axis_name: Hashable,
    num_experts: int,
    num_attention_ranks: int | None = None,
    up_bias: ArrayInput | None = None,
    down_bias: ArrayInput | None = None,
    shared_experts: tuple[Up, Matrices] | None = None,
    activation: Activation = swiglu,
    quantize_activations: bool | None = None,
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
        up: this rank's ceil(num_experts / FFN ranks) experts, like `down` and the biases.
        shared_experts: the same on every FFN rank; the ranks take the tokens in turn.
        send_int8: send tokens as int8 with a scale each, as from `quantize_int8`. Experts that
            take floats then see rounded tokens, and differentiating by `x` raises. If every `up`
            takes int8 (see `quantize_activations`), tokens travel so anyway, as it changes nothing.
        micro_batches: the tokens travel in this many parts, none of which waits for another, so
            the compiler may overlap one's exchange with another's experts.

    Returns:
        [T, H] in the type of `x`.
    """
    routed, shared = _experts(up, down, up_bias, down_bias, shared_experts)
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
    ids = reported_choices(ids, num_experts, lax.axis_index(axis_name) >= len(schedule.senders))
    rounding = _checked_rounding(quantize_activations, routed, shared)
    network = FeedForward(activation, x.dtype, implementation, rounding)
    options: dict[str, Any] = {"num_experts": num_experts, "parts": parts}
    options["send_int8"] = send_int8
    return round_trip(schedule, network, routed, shared, x, ids, weights, **options).astype(x.dtype)


def _experts(
    up: Any, down: Any, up_bias: Any, down_bias: Any, shared_experts: Any
) -> tuple[Experts, Experts | None]:
    routed = _with_biases(_matrices("", up, down), up_bias, down_bias)
    if shared_experts is None:
        return routed, None
    require(
        _is_pair(shared_experts),
        "shared_experts",
        type(shared_experts).__name__,
        "a pair (up, down)",
    )
    shared = _matrices("shared_experts.", *shared_experts)
    got, wanted = ((x.up.shape[1], x.down.shape[2]) for x in (shared, routed))
    expected = f"the routed experts' {wanted}"
    require(got == wanted, "shared_experts", f"input and output widths {got}", expected)
    return routed, shared if shared.size else None


def _checked_rounding(value: Any, *groups: Experts | None) -> bool | None:
    """`quantize_activations`, which may not ask for what no back end does."""
    name = "quantize_activations"
    if value is None:
        return None
    if not arguments.static_bool(name, value):
        return False
    bases = [matrices_of(matrices) for x in groups if x for matrices in (*x.ups, x.down)]
    elements = {base.element for base in bases if isinstance(base, Packed)}
    expected = "None or False, since only int4, int8 and FP4 weights can be multiplied by int8"
    require("e4m3" not in elements, name, "True with Fp8Weights", expected)
    require(elements, name, "True with only float weights", expected)
    return True


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _matrices(prefix: str, up: Any, down: Any) -> Experts:
    # A list of two experts' matrices is one array.
    first = arguments.unwrapped(up[0]) if _is_pair(up) else None
    has_gate = isinstance(first, LowRank | OneLayer) or len(getattr(first, "shape", ())) == 3
    ups = tuple(checked(f"{prefix}up", one) for one in (up if has_gate else (up,)))
    kinds = [(isinstance(matrices_of(one), Packed), one.shape) for one in ups]
    got = " and ".join(f"{'quantized' if whole else 'float'} {shape}" for whole, shape in kinds)
    require(kinds[0] == kinds[-1], f"{prefix}up", got, "a gate and an up of one kind and shape")
    experts = Experts(ups, checked(f"{prefix}down", down), prefix)
    count = experts.down.shape[0]
    require(count == experts.size, f"{prefix}down", f"{count} experts", f"up's {experts.size}")
    return experts


def _with_biases(experts: Experts, up_bias: Any, down_bias: Any) -> Experts:
    def bias(name: str, value: Any, matrices: Weights) -> jax.Array:
        value = arguments.factors(name, value)
        arguments.shape(name, value, experts=experts.size, columns=matrices.shape[2])
        return value

    if up_bias is not None:
        given = up_bias if len(experts.ups) == 2 else (up_bias,)
        fits = len(experts.ups) == 1 or _is_pair(given)
        require(fits, "up_bias", type(given).__name__, "a pair (gate, up), as the weights are")
        up_bias = tuple(bias("up_bias", one, experts.up) for one in given)
    if down_bias is not None:
        down_bias = bias("down_bias", down_bias, experts.down)
    return dataclasses.replace(experts, up_biases=up_bias, down_bias=down_bias)


def _tokens(
    x: Any, expert_ids: Any, routing_weights: Any, experts: Experts
) -> tuple[jax.Array, jax.Array, jax.Array]:
    x = arguments.array("x", x)
    arguments.shape("x", x, tokens=None, width=experts.up.shape[1])
    ids, weights = checked_choices(expert_ids, routing_weights, len(x))
    if weights is None:
        raise missing("routing_weights", "floats shaped like expert_ids")
    return x, ids, weights
