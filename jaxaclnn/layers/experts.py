"""A whole mixture-of-experts layer, on one device or with the experts on other ranks."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxaclnn import arguments
from jaxaclnn.arguments import ArrayInput
from jaxaclnn.errors import missing, require
from jaxaclnn.exchange.api import attention_to_ffn, ffn_to_attention
from jaxaclnn.exchange.combine import combine_slots
from jaxaclnn.moe.api import grouped_matmul, grouped_matmul_finalize_routing
from jaxaclnn.moe.routing import checked_choices, gather_rows, route
from jaxaclnn.moe.tiles import GroupedMatmulTiles
from jaxaclnn.moe.weights import QuantizedWeights, checked, quantize_int8

Weights: TypeAlias = QuantizedWeights | jax.Array
Activation: TypeAlias = Callable[[jax.Array], jax.Array]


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
    activation: Activation = swiglu,
    implementation: str | GroupedMatmulTiles | None = None,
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
        activation: maps float32 rows to rows, each by itself.
        implementation: as in `grouped_matmul`.

    Returns:
        [T, H] in the type of `x`.

    >>> up, down = jnp.full((2, 1, 2), 100.0), jnp.array([[[1.0]], [[3.0]]])
    >>> jaxaclnn.expert_layer(jnp.ones((1, 1)), [[0, 1]], [[0.5, 0.25]], up, down).tolist()
    [[12500.0]]
    """
    x, ids, weights, up, down = _checked(x, expert_ids, routing_weights, up, down)
    sizes, row_index, row_weights = route(ids, weights, num_experts=up.shape[0])
    rows, scale = jax.tree.map(lambda tokens: gather_rows(tokens, row_index), _input_for(up, x))
    hidden = grouped_matmul(rows, up, sizes, x_scale=scale, implementation=implementation)
    rows, scale = _activate(activation, hidden, down, x.dtype)
    out = grouped_matmul_finalize_routing(
        rows,
        down,
        sizes,
        row_index,
        num_rows=len(x),
        x_scale=scale,
        routing_weights=row_weights,
        implementation=implementation,
    )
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
    activation: Activation = swiglu,
    capacity: int | None = None,
    implementation: str | GroupedMatmulTiles | None = None,
) -> jax.Array:
    """`expert_layer`, with tokens and experts on different ranks. Call it inside `shard_map`.

    `up` and `down` are this rank's ceil(num_experts / FFN ranks) experts. An attention rank passes
    arrays of the same shape, which are never read; an FFN rank's tokens are ignored and its
    result is zeros. Tokens for quantized experts travel as int8. The other arguments are those of
    `expert_layer` and `attention_to_ffn`.
    """
    x, ids, weights, up, down = _checked(x, expert_ids, routing_weights, up, down)
    # One device adds a token's experts in ascending order; the same order gives the same bits.
    order = jnp.argsort(ids, axis=1, stable=True)
    ids, weights = (jnp.take_along_axis(choices, order, axis=1) for choices in (ids, weights))
    ranks: dict[str, Any] = {
        "axis_name": axis_name,
        "num_attention_ranks": num_attention_ranks,
        "capacity": capacity,
    }
    batch = attention_to_ffn(_input_for(up, x), ids, num_experts=num_experts, **ranks)
    (rows, scale), sizes = batch.rows, batch.group_sizes
    share = f"{len(sizes)}, one FFN rank's share of {num_experts}"
    require(up.shape[0] == len(sizes), "up", f"{up.shape[0]} experts", share)
    hidden = grouped_matmul(rows, up, sizes, x_scale=scale, implementation=implementation)
    rows, scale = _activate(activation, hidden, down, x.dtype)
    results = grouped_matmul(rows, down, sizes, x_scale=scale, implementation=implementation)
    window = ffn_to_attention(results, batch.ranks, batch.slots, window_shape=ids.shape, **ranks)
    return combine_slots(window.data, window.filled, weights).astype(x.dtype)


def _checked(
    x: Any, expert_ids: Any, routing_weights: Any, up: Any, down: Any
) -> tuple[jax.Array, jax.Array, jax.Array, Weights, Weights]:
    up, down = checked("up", up), checked("down", down)
    experts, width, _ = up.shape
    require(down.shape[0] == experts, "down", f"{down.shape[0]} experts", f"up's {experts}")
    x = arguments.array("x", x)
    arguments.shape("x", x, tokens=None, width=width)
    ids, weights = checked_choices(expert_ids, routing_weights, len(x))
    if weights is None:
        raise missing("routing_weights", "floats shaped like expert_ids")
    return x, ids, weights, up, down


def _input_for(weights: Weights, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """`x` and `x_scale` as a grouped matmul with these weights takes them."""
    return quantize_int8(x) if isinstance(weights, QuantizedWeights) else (x, None)


def _activate(
    activation: Activation, hidden: jax.Array, down: Weights, dtype: Any
) -> tuple[jax.Array, jax.Array | None]:
    rows = activation(hidden)
    expected = f"[experts, {rows.shape[-1]}, width], to take the activation's result"
    require(down.shape[1] == rows.shape[-1], "down", f"shape {down.shape}", expected)
    return _input_for(down, rows if isinstance(down, QuantizedWeights) else rows.astype(dtype))
