"""A model on a mesh: each device runs the whole decoder, and tokens travel to their experts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import jaxaclnn
from jaxaclnn.core import arguments
from jaxaclnn.core.numerics import ceil_div, take_rows
from jaxaclnn.errors import require
from jaxaclnn.models.model import Experts, Model, Ranks


def split(model: Model, mesh: jax.sharding.Mesh, *, attention_ranks: int | None = None) -> Model:
    """The same model, with its experts spread over all the devices of `mesh`.

    The other weights are whole on each. `logits` and `log_probs` deal a batch's sequences out to
    the devices that run attention, and `generate` runs it on the first.

    Args:
        attention_ranks: this many first devices run attention, and only the others run experts.
            By default all do both.
    """
    require(isinstance(model, Model) and not model.ranks, "model", "another", "one from load")
    require(isinstance(mesh, jax.sharding.Mesh), "mesh", type(mesh).__name__, "a Mesh")
    if attention_ranks is not None:
        attention_ranks = arguments.static_int("attention_ranks", attention_ranks, 1, mesh.size - 1)
    model = dataclasses.replace(model, ranks=Ranks(mesh, attention_ranks))
    share = _share(model)

    def placed(spec: P, leaf: jax.Array) -> jax.Array:
        whole, sharding = np.asarray(leaf), jax.NamedSharding(mesh, spec)
        if not spec:
            return jax.device_put(whole, sharding)

        def of_device(index: Any) -> np.ndarray:
            """Zeros stand for the experts that it lacks, and are never read."""
            first = (index[1].start or 0) - (attention_ranks or 0) * share
            own = whole[:, max(first, 0) : max(first + share, 0)]
            block = np.zeros((len(whole), share, *whole.shape[2:]), whole.dtype)
            block[:, : own.shape[1]] = own
            return block

        shape = len(whole), mesh.size * share, *whole.shape[2:]
        return jax.make_array_from_callback(shape, sharding, of_device)

    return jax.tree.map(placed, _specs(model), model)


def expert_layer(model: Model) -> Callable[..., jax.Array]:
    if model.ranks is None:
        return jaxaclnn.expert_layer
    return functools.partial(
        jaxaclnn.disaggregated_expert_layer,
        axis_name=model.ranks.mesh.axis_names,
        num_experts=model.config.experts,
        num_attention_ranks=model.ranks.attention,
    )


def own_experts(model: Model, every: jax.Array) -> jax.Array:
    """This device's share of an array [e, ...] that is whole on each."""
    if model.ranks is None:
        return every
    first = (_rank(model.ranks) - (model.ranks.attention or 0)) * _share(model)
    return take_rows(every, first + jnp.arange(_share(model), dtype=jnp.int32))


def by_sequences(
    function: Callable[..., jax.Array], model: Model, adapters: Any, tokens: Any, offsets: Any
) -> jax.Array:
    """`function(model, adapters, tokens, offsets)`, whose rows are the tokens' and 0 on padding."""
    if (ranks := model.ranks) is None:
        return function(model, adapters, tokens, offsets)

    def on_rank(model: Model, adapters: Any, tokens: Any, offsets: Any) -> jax.Array:
        """It takes the sequences that start in its share of the tokens."""
        share = ceil_div(offsets[-1], ranks.attention or ranks.mesh.size)
        start, stop = (
            jnp.where(offsets >= (_rank(ranks) + i) * share, offsets, offsets[-1]).min()
            for i in (0, 1)
        )
        own = function(model, adapters, jnp.roll(tokens, -start), offsets.clip(start, stop) - start)
        return lax.psum(jnp.roll(own, start, 0), ranks.mesh.axis_names)

    mapped = jax.shard_map(
        on_rank, mesh=ranks.mesh, in_specs=(_specs(model), P(), P(), P()), out_specs=P()
    )
    return mapped(model, adapters, tokens, offsets)


def on_first_rank(function: Callable[..., Any], model: Model, cache: Any, *others: Any) -> Any:
    """`function(model, cache, is_first, *others)`, which gives results and the new cache."""
    if (ranks := model.ranks) is None:
        return function(model, cache, True, *others)
    axes = ranks.mesh.axis_names

    def on_rank(model: Model, cache: Any, others: Any) -> Any:
        is_first = _rank(ranks) == 0
        results, cache = function(model, cache, is_first, *others)
        return lax.psum(jax.tree.map(lambda x: jnp.where(is_first, x, 0), results), axes), cache

    mapped = jax.shard_map(
        on_rank, mesh=ranks.mesh, in_specs=(_specs(model), P(axes), P()), out_specs=(P(), P(axes))
    )
    return mapped(model, cache, others)


def zeros_on_each(model: Model, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Each device's own, joined along the first axis."""
    if model.ranks is None:
        return jnp.zeros(shape, dtype)
    mesh = model.ranks.mesh
    sharding = jax.NamedSharding(mesh, P(mesh.axis_names))
    return jnp.zeros((mesh.size * shape[0], *shape[1:]), dtype, device=sharding)


def _specs(model: Model) -> Any:
    assert model.ranks is not None
    by_expert = P(None, model.ranks.mesh.axis_names)

    def specs(node: Any) -> Any:
        return jax.tree.map(lambda _: by_expert, node) if isinstance(node, Experts) else P()

    return jax.tree.map(specs, model, is_leaf=lambda node: isinstance(node, Experts))


def _share(model: Model) -> int:
    assert model.ranks is not None
    return ceil_div(model.config.experts, model.ranks.mesh.size - (model.ranks.attention or 0))


def _rank(ranks: Ranks) -> jax.Array:
    return lax.axis_index(ranks.mesh.axis_names)
