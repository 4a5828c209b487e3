"""The Granite MoE transformer, as plain functions over jaxaclnn's operators.

The same code trains, serves in float32, serves in W4A8 and serves across devices. What differs is
the kind of weights that it is given, and the function that runs the experts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxaclnn
from jaxaclnn.demo.batches import Batch


@dataclass(frozen=True)
class Config:
    """Named as in a checkpoint's config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    num_local_experts: int
    num_experts_per_tok: int
    attention_multiplier: float = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    max_position_embeddings: int = 131_072

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


class MXWeight(NamedTuple):
    """A matrix that multiplies in MXFP8, and the buffer that its gradients are added to."""

    value: jax.Array
    gradient: Any  # from jax.new_ref


class Layer(NamedTuple):
    """Matrices are [inputs, outputs]."""

    attention_norm: jax.Array
    qkv: Any  # an array or an MXWeight, like `out`
    out: Any
    expert_norm: jax.Array
    router: jax.Array
    up: Any  # [experts, inputs, outputs] as floats or Int4Weights, like `down`
    down: Any


class Params(NamedTuple):
    embedding: jax.Array  # [vocabulary, hidden]
    layers: list[Layer]
    norm: jax.Array
    head: jax.Array | None = None  # shaped like the embedding, which serves if this is None


def token_losses(params: Params, batch: Batch, config: Config) -> jax.Array:
    """The whole model: each row's negative log-likelihood, or 0 where it predicts nothing."""
    x = embed(params.embedding, batch, config)
    for layer in params.layers:
        x = block(layer, x, batch, config)
    return score(params, x, batch, config)


def embed(embedding: jax.Array, batch: Batch, config: Config) -> jax.Array:
    return jaxaclnn.gather_rows(embedding, batch.tokens) * config.embedding_multiplier


def block(
    layer: Layer,
    x: jax.Array,
    batch: Batch,
    config: Config,
    experts: Callable[..., jax.Array] = jaxaclnn.expert_layer,
) -> jax.Array:
    """One layer: attention, then the mixture of experts."""
    h = _normalize(x, layer.attention_norm, config)
    x += config.residual_multiplier * _attend(layer, h, batch, config)

    h = _normalize(x, layer.expert_norm, config)
    logits, choices = jax.lax.top_k(_linear(h, layer.router), config.num_experts_per_tok)
    is_token = jnp.arange(len(x), dtype=jnp.int32) < batch.offsets[-1]
    choices = jnp.where(is_token[:, None], choices, -1)  # padding costs the experts nothing
    mixed = experts(h, choices, jax.nn.softmax(logits), layer.up, layer.down)
    return x + config.residual_multiplier * mixed


def score(params: Params, x: jax.Array, batch: Batch, config: Config) -> jax.Array:
    """From the last layer's output to `token_losses`."""
    head = params.embedding if params.head is None else params.head

    def loss(row: tuple[jax.Array, jax.Array]) -> jax.Array:
        h, target = row
        logits = jnp.dot(head, h, precision="highest") / config.logits_scaling
        return jnp.where(target >= 0, jax.nn.logsumexp(logits) - logits[target], 0)

    # A slice at a time, since the logits of a long paragraph would dwarf the model.
    rows = _normalize(x, params.norm, config), batch.targets
    return jax.lax.map(loss, rows, batch_size=512)


def _attend(layer: Layer, x: jax.Array, batch: Batch, config: Config) -> jax.Array:
    heads, key_heads = config.num_attention_heads, config.num_key_value_heads
    qkv = _linear(x, layer.qkv).reshape(len(x), -1, config.head_size)
    query, key, value = jnp.split(qkv, [heads, heads + key_heads], axis=1)
    mixed = jaxaclnn.varlen_attention(
        _rotate(query, batch.positions, config),
        _rotate(key, batch.positions, config),
        value,
        batch.offsets,
        scale=config.attention_multiplier,
        is_causal=True,
    )
    return _linear(mixed.reshape(len(x), -1), layer.out)


def _linear(x: jax.Array, weight: jax.Array | MXWeight) -> jax.Array:
    if isinstance(weight, MXWeight):
        return jaxaclnn.mx_linear(x, weight.value, grad_into=weight.gradient)
    return jnp.dot(x, weight, precision="highest")


def _normalize(x: jax.Array, gain: jax.Array, config: Config) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + config.rms_norm_eps) * gain[None]


def _rotate(x: jax.Array, positions: jax.Array, config: Config) -> jax.Array:
    """Rotary position embedding, pairing each feature with the one half a head away."""
    exponents = jnp.arange(0, config.head_size, 2, dtype=jnp.float32) / config.head_size
    angles = jnp.outer(positions.astype(jnp.float32), config.rope_theta**-exponents)[:, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
