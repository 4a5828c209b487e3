"""A tiny byte-level model of Granite's architecture, with random weights."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn.models import matrices
from jaxaclnn.models.model import Config, Experts, Layer, Model, Projection, Rotary, Router

CONFIG = Config(
    vocabulary=256,
    context=131_072,
    hidden_size=128,
    windows=(0, 0),
    heads=4,
    key_heads=2,
    head_size=32,
    attention_scale=32**-0.5,
    rotary=Rotary(tuple(10_000 ** (-pair / 16) for pair in range(16))),
    experts=8,
    expert_size=64,
    router=Router(2),
    tied=True,
    embedding_multiplier=12.0,
    residual_multiplier=0.5,
)


def model(config: Config = CONFIG, seed: int = 0) -> Model:
    """Each layer is a stack by itself, since a loop cannot walk over the buffers of gradients."""
    rng = np.random.default_rng(seed)
    hidden, inner, experts = config.hidden_size, config.expert_size, config.experts
    queries, keys = config.heads * config.head_size, config.key_heads * config.head_size

    def matrix(*shape: int) -> jax.Array:
        return jnp.asarray(rng.normal(0, shape[-2] ** -0.5, (1, *shape)), jnp.float32)

    def projection(k: int, **widths: int) -> Projection:
        return Projection((matrix(1, k, sum(widths.values())),), tuple(widths.items()))

    def layer() -> Layer:
        return Layer(
            window=0,
            attention_norm=jnp.ones((1, hidden)),
            qkv=projection(hidden, query=queries, key=keys, value=keys),
            out=projection(queries, out=hidden),
            mlp_norm=jnp.ones((1, hidden)),
            router=projection(hidden, router=experts),
            experts=Experts(
                (matrix(experts, hidden, 2 * inner),),
                matrix(experts, inner, hidden),
                ("up", "down"),
            ),
        )

    stacks = tuple(layer() for _ in config.windows)
    head = Projection((matrix(config.vocabulary, hidden).mT / 4,), (("head", config.vocabulary),))
    return Model(config, None, (stacks,), jnp.ones(hidden), head)


def rounded(trained: Model, weights: str) -> Model:
    """As `load` would give it, for a choice of `--weights`."""
    if weights == "float32":
        return trained

    def stacked(rounding: Any, tree: Any) -> Any:
        return jax.tree.map(lambda w: jax.tree.map(lambda x: x[None], rounding(w[0])), tree)

    def layer(stack: Layer) -> Layer:
        qkv, out = stacked(matrices.in_int8, (stack.qkv, stack.out))
        experts = stacked(matrices.in_int4, stack.experts)
        return dataclasses.replace(stack, qkv=qkv, out=out, experts=experts)

    return dataclasses.replace(
        trained,
        embedding=trained.head.matrices[0][0].T,
        loops=(tuple(map(layer, trained.loops[0])),),
        head=jax.tree.map(matrices.in_int8, trained.head),
        quantize_activations=weights == "w4a8",
    )
