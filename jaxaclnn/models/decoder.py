"""The decoder, as pure functions over jaxaclnn's operators.

The same code trains, scores and generates, for every family and format, on one device or several.
The residual stream is float32; the inputs of matmuls and of attention have the model's type.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jaxaclnn
from jaxaclnn.core.numerics import contract, reduce_in_order
from jaxaclnn.core.transforms import forbid_gradient
from jaxaclnn.dispatch import chips
from jaxaclnn.models import placement, rotary
from jaxaclnn.models.adapters import Adapter, Adapters
from jaxaclnn.models.matrices import by_head
from jaxaclnn.models.model import Experts, Layer, Model, is_matrix, layer_numbers
from jaxaclnn.moe.weights import QuantizedWeights

Cache = tuple[jax.Array, ...]  # keys and values, or the latent: [layers, pages, page size, N, D]
_TAKE_INT8 = jaxaclnn.Int4Weights, jaxaclnn.Int8Weights, jaxaclnn.Fp4Weights
_LATENT_EPSILON = 1e-6  # whatever the config's


class Batch(NamedTuple):
    """Sequences of T tokens in all, packed. With a cache, they are each sequence's last."""

    tokens: Any
    positions: Any
    offsets: Any  # [sequences + 1]
    page_table: Any = None  # [sequences, most pages]
    lengths: Any = None  # [sequences]: the tokens so far, these included


class _Context(NamedTuple):
    """What a layer needs besides its weights."""

    model: Model
    batch: Batch
    turns: tuple[jax.Array, jax.Array]
    adapters: dict[str, Adapter]
    number: jax.Array


def hidden_states(
    model: Model, adapters: Adapters | None, batch: Batch, cache: Cache = ()
) -> tuple[jax.Array, Cache]:
    """The last layer's output, and the cache with the batch in it."""
    config = model.config
    table = model.head.matrices[0][0].T if model.embedding is None else model.embedding
    x = jaxaclnn.gather_rows(table, batch.tokens).astype(jnp.float32) * config.embedding_multiplier
    turns = rotary.turns(config.rotary, batch.positions)
    if model.quantize_activations:
        advice = 'load it with weights="w4a16", which keeps the activations in floats'
        x, adapters = forbid_gradient("A W4A8 model", (x, adapters), advice)

    def step(stacks: Any, numbers: list[range], carry: Any, own: Any) -> tuple[Any, None]:
        place, each_layers = own
        for stack, layers, own_adapters in zip(stacks, numbers, each_layers, strict=True):
            context = _Context(
                model, batch, turns, own_adapters, layers.start + place * layers.step
            )
            carry = _layer(context, _layer_of(stack, place), *carry)
        return carry, None

    for i, (stacks, numbers) in enumerate(zip(model.loops, layer_numbers(model), strict=True)):
        places = jnp.arange(len(numbers[0]), dtype=jnp.int32)
        own = places, ({},) * len(stacks) if adapters is None else adapters[i]
        # A gradient keeps only each step's input, and computes the rest again.
        body = jax.checkpoint(functools.partial(step, stacks, numbers), prevent_cse=False)
        (x, cache), _ = lax.scan(body, (x, cache), own)
    return x, cache


def logits(model: Model, x: jax.Array, used: Any) -> jax.Array:
    """[rows, vocabulary] from the last layer's output; zeros past the first `used` rows."""
    h = _normalized(x, model.norm, model.config.norm_epsilon) / model.config.logits_divisor
    return _product(model, h, model.head.matrices[0], used)[:, : model.config.vocabulary]


def cache_shapes(model: Model, pages: int, page_size: int) -> list[tuple[int, ...]]:
    config, pool = model.config, (len(model.config.windows), pages, page_size)
    if config.latent:
        return [(*pool, 1, config.latent.rank + config.latent.rotated_size)]
    return [(*pool, config.key_heads, config.head_size)] * 2


def _layer_of(stack: Layer, place: jax.Array) -> Layer:
    """Only the vectors are copied. A function stands for a matrix in a stack of one layer."""

    def own(leaf: Any) -> Any:
        if callable(leaf):
            return leaf
        return jaxaclnn.OneLayer(leaf, place) if len(leaf.shape) == 4 else leaf[place]

    return jax.tree.map(own, stack, is_leaf=is_matrix)


def _layer(context: _Context, layer: Layer, x: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
    config = context.model.config
    attend = _latent_attention if config.latent else _attention
    h = _normalized(x, layer.attention_norm, config.norm_epsilon)
    heard, cache = attend(context, layer, h, cache)
    x += config.residual_multiplier * _projected(context, layer.out, heard.reshape(len(x), -1))[0]
    h = _normalized(x, layer.mlp_norm, config.norm_epsilon)
    if layer.experts:
        x += config.residual_multiplier * _mixture(context, layer, layer.experts, h)
    if layer.shared:
        hidden = jaxaclnn.swiglu(*_projected(context, layer.shared[0], h))
        x += config.residual_multiplier * _projected(context, layer.shared[1], hidden)[0]
    return x, cache


def _attention(context: _Context, layer: Layer, h: jax.Array, cache: Cache) -> Any:
    config = context.model.config
    query, key, value = _projected(context, layer.qkv, h)
    if config.qk_norm:
        query = _normalized(query, layer.query_norm, config.norm_epsilon)
        key = _normalized(key, layer.key_norm, config.norm_epsilon)
    if limit := config.qkv_limit:
        query, key, value = (x.clip(-limit, limit) for x in (query, key, value))
    query, key, value = (x.reshape(len(h), -1, config.head_size) for x in (query, key, value))
    return _attend(context, layer, cache, _rotated(context, query), _rotated(context, key), value)


def _latent_attention(context: _Context, layer: Layer, h: jax.Array, cache: Cache) -> Any:
    config, rows = context.model.config, len(h)
    assert config.latent is not None
    rank, plain = config.latent.rank, config.head_size - config.latent.rotated_size
    query, latent = _projected(context, layer.qkv, h)
    if layer.query_up:
        query = _normalized(query, layer.query_norm, _LATENT_EPSILON)
        (query,) = _projected(context, layer.query_up, query)
    query, turned_query = jnp.split(query.reshape(rows, config.heads, -1), [plain], 2)
    turned_query, turned_key = (
        _rotated(context, x) for x in (turned_query, latent[:, None, rank:])
    )
    latent = _normalized(latent[:, :rank], layer.key_norm, _LATENT_EPSILON)[:, None]
    expand = functools.partial(_expanded, context, layer.latent_up)
    if not cache:
        key, value = jnp.split(expand(latent.repeat(config.heads, 1)), [plain], 2)
        key = jnp.concatenate([key, turned_key.repeat(config.heads, 1)], 2)
        return _attend(context, layer, (), jnp.concatenate([query, turned_query], 2), key, value)
    # The expansion moves to the query, transposed, and to the result: the latent is key and value.
    transposed = jax.vjp(expand, latent.repeat(config.heads, 1))[1]
    (query,) = transposed(jnp.pad(query, ((0, 0), (0, 0), (0, config.latent.value_size))))
    query, key = (jnp.concatenate(x, 2) for x in ((query, turned_query), (latent, turned_key)))
    heard, cache = _attend(context, layer, cache, query, key)
    return expand(heard[..., :rank])[..., plain:], cache


def _expanded(context: _Context, up: Any, latent: jax.Array) -> jax.Array:
    """[T, heads, rank] times each head's own matrix."""
    (rows, heads, rank), dtype, (weights,) = latent.shape, context.model.dtype, up.matrices
    if adapter := context.adapters.get(up.widths[0][0]):
        a, b = adapter.a.repeat(heads, 0), by_head(adapter.b, heads)
        weights = jaxaclnn.LowRank(weights, a.astype(dtype), b.astype(dtype))
    x = latent.swapaxes(0, 1).reshape(-1, rank).astype(dtype)
    out = jaxaclnn.grouped_matmul(x, weights, [rows] * heads)
    return out.reshape(heads, rows, -1).swapaxes(0, 1)


def _attend(
    context: _Context, layer: Layer, cache: Cache, query: jax.Array, *rows: jax.Array
) -> Any:
    """`rows` are the keys and the values, or one array that is both."""
    model, batch, number = context.model, context.batch, context.number
    options: dict[str, Any] = {"scale": model.config.attention_scale, "sinks": layer.sinks}
    options |= {"is_causal": True, "local_window_size": layer.window - 1 if layer.window else None}
    query = query.astype(model.dtype)
    if not cache:
        key, value = (x.astype(model.dtype) for x in rows)
        return jaxaclnn.varlen_attention(query, key, value, batch.offsets, **options), cache
    places = batch.page_table, batch.offsets, batch.lengths
    cache = tuple(
        jaxaclnn.write_pages(pages, new, *places, layer=number)
        for pages, new in zip(cache, rows, strict=True)
    )
    heard = jaxaclnn.paged_attention(query, cache[0], cache[-1], *places, layer=number, **options)
    return heard, cache


def _mixture(context: _Context, layer: Layer, experts: Experts, h: jax.Array) -> jax.Array:
    model, config = context.model, context.model.config
    # A choice turns on the last bits, so the router is never rounded.
    (scores,) = _projected(context, layer.router, h, exactly=True)
    ids, weights = jaxaclnn.choose_experts(
        scores, **config.router._asdict(), bias=layer.choice_bias
    )
    ids = jnp.where(_is_token(h, context.batch.offsets[-1]), ids, -1)  # padding costs nothing

    def adapted(name: str, *parts: Any) -> Any:
        if adapter := context.adapters.get(name):
            a, b = (placement.own_experts(model, x).astype(model.dtype) for x in adapter)
            pairs = zip(parts, jnp.split(b, len(parts), 2), strict=True)
            parts = tuple(jaxaclnn.LowRank(base, a, own) for base, own in pairs)
        return parts[0] if len(parts) == 1 else parts

    clamp = config.clamped_swiglu
    out = placement.expert_layer(model)(
        h.astype(model.dtype),
        ids,
        weights,
        adapted(experts.names[0], *experts.ups),
        adapted(experts.names[1], experts.down),
        up_bias=experts.up_bias,
        down_bias=experts.down_bias,
        activation=functools.partial(_clamped_swiglu, *clamp) if clamp else jaxaclnn.swiglu,
        quantize_activations=_takes_int8(model, *experts.ups, experts.down),
    )
    return out.astype(jnp.float32)


def _clamped_swiglu(alpha: float, limit: float, hidden: jax.Array) -> jax.Array:
    gate, up = jnp.minimum(hidden[:, ::2], limit), hidden[:, 1::2].clip(-limit, limit)
    return gate * jax.nn.sigmoid(alpha * gate) * (up + 1)


def _projected(context: _Context, modules: Any, x: jax.Array, exactly: bool = False) -> list[Any]:
    """Each module's output in float32, with its adapter's term."""
    model, used = context.model, context.batch.offsets[-1]
    out = jnp.concatenate([_product(model, x, w, used, exactly) for w in modules.matrices], 1)
    out = out if modules.bias is None else out + modules.bias[None]
    outputs = []
    for name, width in modules.widths:
        own, out = out[:, :width], out[:, width:]
        if adapter := context.adapters.get(name):
            a, b = (part.astype(model.dtype) for part in adapter)
            own += _product(model, _product(model, x, a, used, exactly), b, used, exactly)
        outputs.append(own)
    return outputs


def _product(model: Model, x: jax.Array, matrix: Any, used: Any, exactly: bool = False) -> Any:
    """With one matrix [1, k, n], in float32; zeros past the first `used` rows."""
    if callable(matrix):
        return matrix(x)
    if not exactly and _takes_int8(model, matrix):
        rows, scale = jaxaclnn.quantize_int8(x)
        return jaxaclnn.grouped_matmul(rows, matrix, [used], x_scale=scale)
    x = x.astype(jnp.float32 if exactly else model.dtype)
    stored = getattr(matrix, "stack", matrix)
    # On a CPU, XLA's dot would copy the layer, and round a row by the number of rows.
    if chips.traced_for(x).is_cpu or isinstance(stored, QuantizedWeights):
        return jaxaclnn.grouped_matmul(x, matrix, [used])
    own = stored[0] if stored is matrix else stored[matrix.number, 0]
    return contract("mk,kn->mn", jnp.where(_is_token(x, used), x, 0), own)


def _is_token(x: jax.Array, used: Any) -> jax.Array:
    return jnp.arange(len(x), dtype=jnp.int32)[:, None] < used


def _takes_int8(model: Model, *matrices: Any) -> bool:
    stored = (getattr(x, "stack", x) for x in matrices)
    return model.quantize_activations and all(isinstance(x, _TAKE_INT8) for x in stored)


def _normalized(x: jax.Array, gain: Any, epsilon: float) -> jax.Array:
    """RMSNorm, over each run of as many features as `gain` has."""
    runs = x.reshape(-1, len(gain))
    mean = reduce_in_order(jnp.add, runs**2)[:, None] / len(gain)
    return (runs * lax.rsqrt(mean + epsilon) * gain[None]).reshape(x.shape)


def _rotated(context: _Context, x: jax.Array) -> jax.Array:
    return rotary.rotated(x, *context.turns, context.model.config.rotary.interleaved)
