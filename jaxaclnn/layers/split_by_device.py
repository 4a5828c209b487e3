"""The expert layer on a mesh whose splits are known while tracing: each device runs all of it.

The axes that split tokens or experts go into a `shard_map`. Those that split a width stay explicit
inside it, so that the activation sees whole rows and each matmul splits itself.
"""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax

from jaxaclnn.core import compat, sharding
from jaxaclnn.dispatch.explanation import remarked
from jaxaclnn.dispatch.layouts import NamedAxes
from jaxaclnn.errors import require
from jaxaclnn.exchange.api import outward_schedule
from jaxaclnn.layers import split_by_choice
from jaxaclnn.layers.activations import swiglu
from jaxaclnn.layers.feed_forward import Experts, FeedForward
from jaxaclnn.layers.round_trip import round_trip
from jaxaclnn.moe.low_rank import for_each_part


def layer(
    named: NamedAxes | None,
    network: FeedForward,
    routed: Experts,
    shared: Experts | None,
    *choices: jax.Array,
) -> jax.Array:
    """Splits the arrays as `named` says, or else follows their shardings.

    `choices` are the tokens, their experts and their weights.
    """
    arrays, mesh = (routed, shared, *choices), sharding.mesh_of((routed, choices))
    if named is None:
        return _follow(network, routed, shared, *choices)
    tokens, experts, inner = (dict(named)[name] or None for name in ("tokens", "experts", "inner"))
    specs = _specs(routed, experts, inner), shared and _specs(shared, None, inner), *[P(tokens)] * 3

    @jax.jit  # outside of which an abstract mesh cannot be set
    def as_named(*arrays: Any) -> jax.Array:
        follow = functools.partial(_follow, network)
        with jax.sharding.use_abstract_mesh(mesh):
            if not mesh.auto_axes:
                return follow(*jax.reshard(arrays, specs))
            return jax.sharding.explicit_axes(follow, axes=mesh.auto_axes, in_sharding=specs)(
                *arrays
            )

    return as_named(*arrays)


def _specs(group: Experts, experts: Any, inner: Any) -> Experts:
    def fitted(part: jax.Array, *spec: Any) -> P:  # one scale may serve all the rows
        pairs = zip((experts, *spec), part.shape[_leading(part) :], strict=False)
        return P(*[None] * _leading(part), *(axes if n > 1 else None for axes, n in pairs))

    return dataclasses.replace(
        group,
        ups=tuple(for_each_part(up, None, inner, fitted) for up in group.ups),
        down=for_each_part(group.down, inner, None, fitted),
        up_biases=jax.tree.map(lambda bias: fitted(bias, inner), group.up_biases),
        down_bias=jax.tree.map(lambda bias: fitted(bias, None), group.down_bias),
    )


def _follow(
    network: FeedForward,
    routed: Experts,
    shared: Experts | None,
    x: jax.Array,
    *choices: jax.Array,
) -> jax.Array:
    arrays = routed, shared, x, *choices
    mesh = sharding.mesh_of(arrays)
    tokens = _splitting(mesh, sharding.spec_of(x)[0])
    experts = _splitting(mesh, _spec(routed.up)[0] or _spec(routed.down)[0])
    got = f"experts split over {experts}, and tokens over {tokens}"
    expected = "the tokens to be split over all of the experts' axes, or over none of them"
    require(set(experts) <= set(tokens) or set(experts).isdisjoint(tokens), "up", got, expected)
    entries = (e for part in jax.tree.leaves(arrays[:3]) for e in _own_spec(part)[1:])
    widths = {axis for entry in entries for axis in _splitting(mesh, entry)} - {*tokens, *experts}
    for group in (routed, shared) if shared else (routed,):
        _check_halves(network, group, widths)
    gathers_widths = bool(widths and (tokens or experts)) and not compat.KEEPS_UNMAPPED_SPLITS
    if gathers_widths and not experts:
        return sharding.like(x, split_by_choice.layer(None, network, routed, shared, x, *choices))

    def on_shard(routed: Experts, shared: Experts | None, *choices: jax.Array) -> jax.Array:
        out = _routed(network, tokens, experts, routed, *choices)
        return network.with_shared(shared, choices[0], choices[1], out).astype(x.dtype)

    def spec(first: tuple[Any, ...], part: jax.Array) -> P:
        own = first or None, *sharding.only(widths, _own_spec(part)[1:])
        return P(*[None] * _leading(part), *own[: part.ndim])

    specs = (
        jax.tree.map(functools.partial(spec, experts), routed),
        jax.tree.map(functools.partial(spec, ()), shared),
        spec(tokens, x),
        *[P(tokens or None)] * 2,
    )
    pairs = zip(jax.tree.leaves(arrays[:2]), jax.tree.leaves(specs[:2]), strict=True)
    lost = any(sharding.gathers(mesh, sharding.spec_of(part), own) for part, own in pairs)
    with remarked("expert_layer gathers its weights" if lost or gathers_widths else ""):
        if not tokens and not experts:
            return on_shard(*sharding.reshard(arrays, specs))
        manual = set(mesh.explicit_axes) - widths
        out = sharding.on_each_shard(on_shard, arrays, specs, P(tokens or None), manual)
    return sharding.like(x, out)


def _routed(
    network: FeedForward,
    token_axes: tuple[Any, ...],
    axes: tuple[Any, ...],
    held: Experts,
    *choices: jax.Array,
) -> jax.Array:
    """One device's tokens, where it holds a share of the experts along `axes`."""
    x, ids, weights = choices
    if axes and set(axes).isdisjoint(token_axes):  # the other experts' devices have these tokens
        own = ids - lax.axis_index(axes) * held.size
        own = jnp.where((ids < 0) | (own >= held.size), -1, own)
        return lax.psum(network.routed(held, x, own, weights), axes)
    if not axes:
        return network.routed(held, x, ids, weights)
    schedule = outward_schedule(axes, None, None, None, ids.size)
    options: dict[str, Any] = {"num_experts": held.size * lax.axis_size(axes), "parts": 1}
    return round_trip(schedule, network, held, None, x, ids, weights, send_int8=False, **options)


def _check_halves(network: FeedForward, experts: Experts, widths: Collection[Any]) -> None:
    columns = sharding.only(widths, _spec(experts.up))[2]
    rows = sharding.only(widths, _spec(experts.down))[1]
    apart = network.activation is swiglu and len(experts.ups) == 1 and columns and rows
    expected = (
        "a pair (gate, up) of [e, H, I], since splitting one matrix puts swiglu's gate and up "
        "halves on different devices"
    )
    require(not apart, f"{experts.prefix}up", f"the sharding {_spec(experts.up)}", expected)


def _spec(matrices: Any) -> tuple[Any, ...]:
    return _own_spec(jax.tree.leaves(matrices)[0])


def _own_spec(part: jax.Array) -> tuple[Any, ...]:
    return sharding.spec_of(part)[_leading(part) :]


def _leading(part: jax.Array) -> int:
    """1 for a part of a stack, whose first axis counts layers."""
    return max(part.ndim - 3, 0)


def _splitting(mesh: Any, entry: Any) -> tuple[Any, ...]:
    """The axes of a spec's entry, or none if they come to one device."""
    axes = sharding.axes_in(entry)
    return axes if any(mesh.shape[axis] > 1 for axis in axes) else ()
