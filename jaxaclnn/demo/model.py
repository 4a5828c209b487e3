"""The Granite MoE transformer, as plain functions over jaxaclnn's operators.

The same code trains, scores and generates, in float32 or W4A8, on one device or several. What
differs is the kind of weights that it is given, and the function that runs the experts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxaclnn
from jaxaclnn.demo.batches import Batch

_MOST_LOGITS = 2**22 + 2**21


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
    qkv: Any  # an array, an MXWeight or the Int8Weights of one expert, like `out`
    out: Any
    expert_norm: jax.Array
    router: jax.Array
    up: Any  # [experts, inputs, outputs] as floats or Int4Weights, like `down`
    down: Any


class Params(NamedTuple):
    embedding: jax.Array  # [vocabulary, hidden]
    layers: list[Layer]
    norm: jax.Array
    head: Any = None  # shaped like the embedding, which serves if this is None; or Int8Weights


class Cache(NamedTuple):
    """One layer's pool: [pages, page size, key heads, head size]."""

    keys: jax.Array
    values: jax.Array


class Step(NamedTuple):
    """The new tokens of each sequence that is being generated, packed as in a `Batch`."""

    tokens: Any
    positions: Any
    offsets: Any
    page_table: Any  # [sequences, most pages]
    lengths: Any  # [sequences]: the tokens so far, the new ones included


def token_losses(params: Params, batch: Batch, config: Config) -> jax.Array:
    """The whole model: each row's negative log-likelihood, or 0 where it predicts nothing."""
    x = embed(params.embedding, batch, config)
    for layer in params.layers:
        x = block(layer, x, batch, config)
    return score(params, x, batch, config)


def embed(embedding: jax.Array, batch: Batch | Step, config: Config) -> jax.Array:
    return jaxaclnn.gather_rows(embedding, batch.tokens) * config.embedding_multiplier


def block(
    layer: Layer,
    x: jax.Array,
    batch: Batch,
    config: Config,
    experts: Callable[..., jax.Array] = jaxaclnn.expert_layer,
) -> jax.Array:
    """One layer on whole sequences: attention, then the mixture of experts."""
    query, key, value = _before_attention(layer, x, batch, config)
    heard = jaxaclnn.varlen_attention(
        query, key, value, batch.offsets, scale=config.attention_multiplier, is_causal=True
    )
    return _after_attention(layer, x, heard, batch, config, experts)


def cached_block(
    layer: Layer,
    x: jax.Array,
    cache: Cache,
    step: Step,
    config: Config,
    experts: Callable[..., jax.Array] = jaxaclnn.expert_layer,
) -> tuple[jax.Array, Cache]:
    """One layer on new tokens, whose keys and values join the cache."""
    query, key, value = _before_attention(layer, x, step, config)
    places = step.page_table, step.offsets, step.lengths
    cache = Cache(
        jaxaclnn.write_pages(cache.keys, key, *places),
        jaxaclnn.write_pages(cache.values, value, *places),
    )
    heard = jaxaclnn.paged_attention(query, *cache, *places, scale=config.attention_multiplier)
    return _after_attention(layer, x, heard, step, config, experts), cache


def logits(params: Params, x: jax.Array, config: Config) -> jax.Array:
    """[rows, vocabulary], from the last layer's output."""
    head = params.embedding if params.head is None else params.head
    h = _normalize(x, params.norm, config) / config.logits_scaling
    if isinstance(head, jaxaclnn.Int8Weights):
        return _linear(h, head, len(h))[:, : config.vocab_size]
    return jnp.dot(head, h.T, precision="highest").T


def score(params: Params, x: jax.Array, batch: Batch, config: Config) -> jax.Array:
    """From the last layer's output to `token_losses`."""

    def losses(rows: jax.Array, targets: jax.Array) -> jax.Array:
        scores = logits(params, rows, config)
        chosen = jnp.take_along_axis(scores, targets[:, None], 1, mode="clip")[:, 0]
        return jnp.where(targets >= 0, jax.nn.logsumexp(scores, 1) - chosen, 0)

    # Some rows at a time, since all the logits would dwarf the model.
    size = min(max(_MOST_LOGITS // config.vocab_size, 1), len(x))
    rest = -len(x) % size
    rows = jnp.pad(x, ((0, rest), (0, 0))).reshape(-1, size, x.shape[1])
    targets = jnp.pad(batch.targets, (0, rest)).reshape(-1, size)
    return jax.lax.map(lambda part: losses(*part), (rows, targets)).ravel()[: len(x)]


def _before_attention(
    layer: Layer, x: jax.Array, batch: Batch | Step, config: Config
) -> tuple[jax.Array, jax.Array, jax.Array]:
    heads, key_heads = config.num_attention_heads, config.num_key_value_heads
    qkv = _linear(_normalize(x, layer.attention_norm, config), layer.qkv, batch.offsets[-1])
    turned, value = jnp.split(qkv.reshape(len(x), -1, config.head_size), [heads + key_heads], 1)
    query, key = jnp.split(_rotate(turned, batch.positions, config), [heads], 1)
    return query, key, value


def _after_attention(
    layer: Layer,
    x: jax.Array,
    heard: jax.Array,
    batch: Batch | Step,
    config: Config,
    experts: Callable[..., jax.Array],
) -> jax.Array:
    used = batch.offsets[-1]
    x += config.residual_multiplier * _linear(heard.reshape(len(x), -1), layer.out, used)
    h = _normalize(x, layer.expert_norm, config)
    # For a single token on a CPU, XLA's own dot is much slower.
    scores = jaxaclnn.grouped_matmul(h, layer.router[None], [used])
    scores, choices = jax.lax.top_k(scores, config.num_experts_per_tok)
    is_token = jnp.arange(len(x), dtype=jnp.int32) < used
    choices = jnp.where(is_token[:, None], choices, -1)  # padding costs the experts nothing
    mixed = experts(h, choices, jax.nn.softmax(scores), layer.up, layer.down)
    return x + config.residual_multiplier * mixed


def _linear(x: jax.Array, weight: Any, used: Any) -> jax.Array:
    """Only the first `used` rows matter."""
    if isinstance(weight, jaxaclnn.Int8Weights):
        rows, scale = jaxaclnn.quantize_int8(x)
        return jaxaclnn.grouped_matmul(rows, weight, [used], x_scale=scale)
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
