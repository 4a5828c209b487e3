"""Low-rank adapters, as a pytree of their own, so that an optimizer never sees frozen weights."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxaclnn.core import arguments
from jaxaclnn.errors import require
from jaxaclnn.models.model import Layer, Model, Projection, layer_numbers


class Adapter(NamedTuple):
    """Adds `a @ b` to a module's matrix in each layer of a stack.

    Attributes:
        a: [layers, e, k, rank], where e is 1 for all but the experts.
        b: [layers, e, rank, n].
    """

    a: jax.Array
    b: jax.Array


# For each stack of each of the model's loops, by transformers' name of the module.
Adapters: TypeAlias = tuple[tuple[dict[str, Adapter], ...], ...]


def init_adapters(model: Model, key: jax.Array, *, rank: int = 8) -> Adapters:
    """Adapters for attention's projections and the routed experts, which change nothing yet.

    As in PEFT, `a` is uniform within 1 / sqrt(k) and `b` is zero. They are float32.
    """
    checked(model, None)
    key = arguments.random_key("key", key, "to draw the adapters")
    rank = arguments.static_int("rank", rank, 1)

    def fresh(stack: Layer, layers: range) -> dict[str, Adapter]:
        adapters = {}
        for place, (name, (e, k, n)) in enumerate(shapes(model, stack).items()):
            if name.startswith("self_attn.") or (stack.experts and name in stack.experts.names):
                own = jax.random.fold_in(jax.random.fold_in(key, layers.start), place)
                a = jax.random.uniform(own, (len(layers), e, k, rank), jnp.float32, -1, 1) / k**0.5
                adapters[name] = Adapter(a, jnp.zeros((len(layers), e, rank, n), jnp.float32))
        return adapters

    return for_each_stack(fresh, model)


def for_each_stack(function: Callable[..., Any], model: Model, *more: Adapters) -> Any:
    """`function(stack, its layers' numbers, its part of each of more)`, nested as the loops are."""
    loops = zip(model.loops, layer_numbers(model), *more, strict=True)
    return tuple(tuple(function(*own) for own in zip(*loop, strict=True)) for loop in loops)


def shapes(model: Model, stack: Layer) -> dict[str, tuple[int, int, int]]:
    """The (e, k, n) of each module that can have an adapter."""
    config = model.config
    parts = jax.tree.leaves(stack, is_leaf=lambda node: isinstance(node, Projection))
    found = {
        name: (1, part.matrices[0].shape[-2], width)
        for part in parts
        if isinstance(part, Projection)
        for name, width in part.widths
    }
    if stack.experts:
        up, down = stack.experts.names
        found[up] = config.experts, config.hidden_size, 2 * config.expert_size
        found[down] = config.experts, config.expert_size, config.hidden_size
    return found


def checked(model: Any, adapters: Any) -> Adapters | None:
    """Another model's adapters would otherwise be ignored in silence."""
    require(isinstance(model, Model), "model", type(model).__name__, "a Model from load")
    if adapters is None:
        return None
    expected = "those of this model, from init_adapters or load_adapters"
    nesting: Any = jax.tree.structure(adapters, is_leaf=lambda node: isinstance(node, dict))
    own_nesting = jax.tree.structure(for_each_stack(lambda *_: 0, model))
    require(nesting == own_nesting, "adapters", "other layers", expected)

    def check(stack: Layer, layers: range, own: dict[str, Adapter]) -> None:
        known = shapes(model, stack)
        for name, (a, b) in own.items():
            e, k, n = known.get(name, (0, 0, 0))
            wanted = (len(layers), e, k, a.shape[-1]), (len(layers), e, a.shape[-1], n)
            require((a.shape, b.shape) == wanted, "adapters", f"{name} of {a.shape}", expected)

    for_each_stack(check, model, adapters)
    return adapters
