"""A small MoE transformer on a mesh: bfloat16 compute, layers under `scan` with remat, packed rows.

Its attention and experts come in three forms: the library's calls with no wrapper, the same calls
in hand-written `shard_map`s, and plain JAX. The tests use it too.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import jaxaclnn

CHOICES = 2


class Sizes(NamedTuple):
    batch: int = 8
    length: int = 512
    width: int = 256
    heads: int = 8
    key_heads: int = 4
    depth: int = 64
    experts: int = 8
    inner: int = 512
    layers: int = 2
    vocabulary: int = 256


class Axes(NamedTuple):
    """The mesh axes that split the batch, the heads and inner width, and the experts."""

    batch: Any = None
    model: Any = None
    experts: Any = None


# By the name of the mesh's second axis. The first is "data".
AXES = {"model": Axes("data", model="model"), "expert": Axes(("data", "expert"), experts="expert")}


class Operators(NamedTuple):
    attention: Callable[..., jax.Array]  # of query, key, value and segment ids
    experts: Callable[..., jax.Array]  # of tokens, ids, weights, (gate, up) and down


def _attention(q: Any, k: Any, v: Any, segments: Any, **options: Any) -> jax.Array:
    return jaxaclnn.dot_product_attention(q, k, v, is_causal=True, segment_ids=segments, **options)


def library(axes: Axes | None = None, **options: Any) -> Operators:
    """With `axes`, the calls name their split."""
    heads = axes and {"batch": axes.batch, "heads": axes.model}
    tokens = axes and {"tokens": axes.batch, "experts": axes.experts, "inner": axes.model}
    return Operators(
        functools.partial(_attention, split=heads, **options),
        functools.partial(jaxaclnn.expert_layer, split=tokens, **options),
    )


def hand_written(axes: Axes, sizes: Sizes) -> Operators:
    def experts(*arrays: Any) -> jax.Array:
        if axes.experts is None:
            return lax.psum(jaxaclnn.expert_layer(*arrays), axes.model)
        options = {"axis_name": axes.experts, "num_experts": sizes.experts}
        return jaxaclnn.disaggregated_expert_layer(*arrays, **options)

    rows, heads = P(axes.batch), P(axes.batch, None, axes.model)
    up, down = P(axes.experts, None, axes.model), P(axes.experts, axes.model)
    return Operators(
        jax.shard_map(_attention, in_specs=(heads, heads, heads, rows), out_specs=heads),
        jax.shard_map(experts, in_specs=(rows, rows, rows, up, down), out_specs=rows),
    )


def _plain_attention(q: Any, k: Any, v: Any, segments: Any) -> jax.Array:
    mask = segments[:, None, :, None] == segments[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True)


def _plain_experts(x: Any, ids: Any, weights: Any, ups: Any, down: Any) -> jax.Array:
    """Every expert on every token, which is the form that XLA can split by itself."""
    gate, up = (jnp.einsum("th,ehi->tei", x, matrices) for matrices in ups)
    out = jnp.einsum("tei,eih->teh", jax.nn.silu(gate) * up, down)
    shares = (jax.nn.one_hot(ids, len(down)) * weights[..., None]).sum(1)
    return (out * shares[..., None]).sum(1).astype(x.dtype)


PLAIN = Operators(_plain_attention, _plain_experts)


def loss(
    operators: Operators, parameters: Any, tokens: Any, segments: Any, dtype: Any = jnp.bfloat16
) -> jax.Array:
    """The mean cross-entropy of each token that follows another in its document."""
    spec = jax.typeof(tokens).sharding.spec
    by_row = {"out_sharding": P(spec[0])} if jax.typeof(tokens).sharding.mesh.explicit_axes else {}

    def normed(x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x.astype(jnp.float32)).astype(dtype)

    @jax.checkpoint
    def layer(x: jax.Array, stored: Any) -> tuple[jax.Array, None]:
        own, h = jax.tree.map(lambda weight: weight.astype(dtype), stored), normed(x)
        q, k, v = (jnp.einsum("bth,hnd->btnd", h, own[name]) for name in ("query", "key", "value"))
        heard = operators.attention(q, k, v, segments)
        x += jnp.einsum("btnd,ndh->bth", heard, own["out"], **by_row)
        h = normed(x).reshape(-1, x.shape[2])
        weights, ids = lax.top_k(jax.nn.softmax(h.astype(jnp.float32) @ stored["router"]), CHOICES)
        ids = jnp.where(segments.ravel()[:, None] < 0, -1, ids)
        out = operators.experts(h, ids, weights, (own["gate"], own["up"]), own["down"])
        return x + out.reshape(x.shape), None

    table = parameters["embedding"]
    x, _ = lax.scan(layer, table.at[tokens].get(**by_row).astype(dtype), parameters["layers"])
    scores = jax.nn.log_softmax(normed(x)[:, :-1].astype(jnp.float32) @ table.T)
    terms = (scores * jax.nn.one_hot(tokens[:, 1:], len(table))).sum(2)
    counts = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] >= 0)
    return -jnp.where(counts, terms, 0).sum() / counts.sum(dtype=jnp.float32)


def step(operators: Operators, dtype: Any = jnp.bfloat16) -> Callable[..., Any]:
    """Takes `arrays`, and gives the loss and the parameters' gradients."""
    return jax.value_and_grad(functools.partial(loss, operators, dtype=dtype))


def arrays(sizes: Sizes) -> tuple[Any, np.ndarray, np.ndarray]:
    """Parameters, tokens and segment ids. A row has about four documents, and then padding."""
    rng = np.random.default_rng(0)
    shapes = {
        "query": (sizes.width, sizes.heads, sizes.depth),
        "key": (sizes.width, sizes.key_heads, sizes.depth),
        "value": (sizes.width, sizes.key_heads, sizes.depth),
        "out": (sizes.heads, sizes.depth, sizes.width),
        "router": (sizes.width, sizes.experts),
        "gate": (sizes.experts, sizes.width, sizes.inner),
        "up": (sizes.experts, sizes.width, sizes.inner),
        "down": (sizes.experts, sizes.inner, sizes.width),
    }

    def draw(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) / np.float32(sizes.width**0.5)

    layers = {name: draw(sizes.layers, *shape) for name, shape in shapes.items()}
    rows = sizes.batch, sizes.length
    segments = np.cumsum(rng.random(rows) < 4 / sizes.length, 1, np.int32)
    used = sizes.length - rng.integers(0, sizes.length // 4, (sizes.batch, 1))
    return (
        {"embedding": draw(sizes.vocabulary, sizes.width), "layers": layers},
        rng.integers(0, sizes.vocabulary, rows, np.int32),
        np.where(np.arange(sizes.length) < used, segments, np.int32(-1)),
    )


def shardings(mesh: Any) -> tuple[Any, Any, Any]:
    """Those of `arrays`, on a mesh of "data" and one of `AXES`."""
    batch, model, experts = AXES[mesh.axis_names[1]]
    layers = dict.fromkeys(("query", "key", "value"), P(None, None, model))
    layers |= dict.fromkeys(("gate", "up"), P(None, experts, None, model))
    layers |= {"out": P(None, model), "router": P(), "down": P(None, experts, model)}
    specs = {"embedding": P(), "layers": layers}, P(batch), P(batch)
    return jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)


def traced(operators: Operators, sizes: Sizes, mesh: Any, dtype: Any = jnp.bfloat16) -> Any:
    """The step, with gradients that are split as the parameters are. The devices may be absent."""
    placed = shardings(mesh)
    shapes = jax.tree.map(
        lambda x, own: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=own), arrays(sizes), placed
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(step(operators, dtype), out_shardings=(None, placed[0])).trace(*shapes)
