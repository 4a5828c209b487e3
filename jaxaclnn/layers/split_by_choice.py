"""The expert layer with each matmul split by itself, by tokens and by the inner width.

On automatic axes XLA may split the two differently, so no device's order of rows can pass from one
to the other. Between them there is a row for each choice, in the tokens' order.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn.core import sharding
from jaxaclnn.dispatch.layouts import NamedAxes, Shard
from jaxaclnn.dispatch.partitioning import over_devices
from jaxaclnn.layers.feed_forward import Experts, FeedForward, Rows, with_down_bias
from jaxaclnn.moe.low_rank import Weights, for_each_part
from jaxaclnn.moe.routing import Routing, route


def layer(
    named: NamedAxes | None,
    network: FeedForward,
    routed: Experts,
    shared: Experts | None,
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    named = named and tuple(pair for pair in named if pair[0] != "experts")
    ids, weights = (sharding.rows_like(x, choices) for choices in (ids, weights))
    out = _routed(named, network, routed, x, ids, weights)
    if shared is not None:
        live, every = (ids != -1).any(1, keepdims=True), jnp.arange(shared.size, dtype=jnp.int32)
        chosen = jnp.where(live, every[None], -1)
        out += _routed(named, network, shared, x, chosen, jnp.ones_like(chosen, jnp.float32))
    return out.astype(x.dtype)


def _routed(
    named: NamedAxes | None,
    network: FeedForward,
    experts: Experts,
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    (tokens, choices), count = ids.shape, experts.size

    def by_expert(ids: jax.Array, weights: jax.Array | None = None) -> Routing:
        """Its index counts choices, not tokens."""
        column = None if weights is None else weights.reshape(-1, 1)
        return route(ids.reshape(-1, 1), column, num_experts=count)

    def project_up(shard: Shard, x: Rows, ids: jax.Array, up: Any) -> list[jax.Array]:
        sizes, choice, _ = by_expert(ids)
        rows = x.at(choice // choices, network.implementation)
        return [network.combined(network.rows_for(rows, w), w, sizes, choice, ids.size) for w in up]

    def project_down(
        shard: Shard, hidden: Rows, ids: jax.Array, weights: Any, down: Any
    ) -> jax.Array:
        sizes, choice, factors = by_expert(ids, weights)
        rows = hidden.at(choice, network.implementation)
        return network.combined(rows, down, sizes, choice // choices, len(ids), factors)

    ups = tuple(_dimensions(up, None, "inner") for up in experts.ups)
    down = _dimensions(experts.down, "inner", None)
    products = over_devices(
        project_up,
        {"x": network.rows_for(Rows(x), *experts.ups), "ids": ids, "up": experts.ups},
        {"x": "tokens", "ids": "tokens", "up": ups},
        [jax.ShapeDtypeStruct((ids.size, up.shape[2]), jnp.float32) for up in experts.ups],
        "tokens inner",
        {"tokens": tokens, "inner": experts.up_units},
        named,
        differentiable=True,
    )
    hidden = network.activated(experts, products, ids.ravel())
    out = over_devices(
        project_down,
        {"hidden": hidden, "ids": ids, "weights": weights, "down": experts.down},
        {"hidden": "tokens inner", "ids": "tokens", "weights": "tokens", "down": down},
        jax.ShapeDtypeStruct((tokens, experts.down.shape[2]), jnp.float32),
        "tokens",
        {"tokens": tokens, "inner": experts.down_units},
        named,
        differentiable=True,
    )
    return with_down_bias(experts, ids, weights, out)


def _dimensions(matrices: Weights, rows: str | None, columns: str | None) -> Any:
    def of_part(part: jax.Array, k: str | None, n: str | None) -> str:
        return ". " * (part.ndim - 2) + f"{k or '.'} {n or '.'}" if part.ndim else ""

    return for_each_part(matrices, rows, columns, of_part)
