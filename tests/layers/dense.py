"""Layers of quantized experts to test, and the layer's formula in dense JAX."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn import LowRank
from jaxaclnn.core.export import serializable
from tests.moe.oracle import draw_weights, with_adapter


@serializable
class Trained(NamedTuple):
    """All that is differentiable. Each adapter is a `LowRank` without its base, or None."""

    x: Any
    routing_weights: Any
    up_bias: Any
    down_bias: Any
    adapters: Any


@serializable
class Bases(NamedTuple):
    gate: Any
    up: Any
    down: Any
    shared_up: Any = None
    shared_down: Any = None


def draw(rng, kinds, *, rank=0, experts=6, width=32, inner=32, tokens=12):
    """`Trained`, the ids, `Bases` of the `kinds` and their real values. Token 5 is NaN padding."""
    up, down = (experts, width, inner), (experts, inner, width)
    shapes = up, up, down, (1, width, 2 * inner), (1, inner, width)
    drawn = [_scaled(rng, kind, shape) for kind, shape in zip(kinds, shapes, strict=False)]
    bases, real = (Bases(*parts) for parts in zip(*drawn, strict=True))
    adapters = Bases(
        *(
            dataclasses.replace(with_adapter(rng, x, rank, size=0.1), base=None)
            if rank and x is not None
            else None
            for x in bases
        )
    )
    x, weights = rng.standard_normal((tokens, width), "f4"), rng.random((tokens, 2), "f4")
    ids = rng.integers(-1, experts, (tokens, 2), np.int32)
    x[5], weights[5], ids[5] = np.nan, np.nan, -1
    up_bias, down_bias = (rng.standard_normal(s, "f4") for s in ((2, *up[::2]), down[::2]))
    return Trained(x, weights, tuple(up_bias), down_bias, adapters), ids, bases, real


def _scaled(rng, kind, shape):
    """With entries of about 1/8 in any format, so that no matrix drowns another's errors."""
    weights, real = draw_weights(rng, kind, shape, groups=shape[1] // 16)
    gain = np.float32(2.0 ** -np.round(np.log2(8 * real.std())))
    if isinstance(weights, np.ndarray):
        return weights * gain, np.float32(real) * gain
    name = "factor" if kind == "nvfp4" else "scale"
    part = np.asarray(getattr(weights, name))
    scaled = (np.float32(part) * gain).astype(part.dtype)
    return dataclasses.replace(weights, **{name: scaled}), np.float32(real) * gain


def joined(trained, bases):
    pairs = zip(bases, trained.adapters, strict=True)
    return Bases(*(base if x is None else LowRank(base, x.a, x.b) for base, x in pairs))


def call(layer, trained, ids, bases, **options):
    """`layer` takes the arguments of `expert_layer`."""
    gate, up, down, *shared = joined(trained, bases)
    options |= {"up_bias": trained.up_bias, "down_bias": trained.down_bias}
    options |= {"shared_experts": None if shared[0] is None else tuple(shared)}
    return layer(trained.x, ids, trained.routing_weights, (gate, up), down, **options)


def through_int8(x):
    step = jnp.abs(x).max(-1, keepdims=True) / 127
    return jnp.round(x / jnp.where(step == 0, 1, step)) * step


def formula(trained, ids, real, rounded=()):
    """Every expert on every token. The `rounded` fields of `Bases` see their input in int8."""
    matrices = joined(trained, real)

    def product(rows, name):
        w = getattr(matrices, name)
        w = w.base + jnp.matmul(w.a, w.b, precision="highest") if isinstance(w, LowRank) else w
        return jnp.matmul(through_int8(rows) if name in rounded else rows, w, precision="highest")

    live = (ids != -1).any(1, keepdims=True)
    x = jnp.where(live, trained.x, 0)[None]
    gate_bias, up_bias = (bias[:, None] for bias in trained.up_bias)
    hidden = jax.nn.silu(product(x, "gate") + gate_bias) * (product(x, "up") + up_bias)
    every = product(hidden, "down") + trained.down_bias[:, None]
    chosen = ids[None] == jnp.arange(len(every), dtype=ids.dtype)[:, None, None]
    out = (every * jnp.where(chosen, trained.routing_weights[None], 0).sum(2, keepdims=True)).sum(0)
    if real.shared_up is None:
        return out
    gate, up = jnp.split(product(x, "shared_up"), 2, -1)
    return out + product(jax.nn.silu(gate) * up, "shared_down").sum(0)


def both_passes(function):
    """The result of `function(trained, ...)`, and the gradients of its squares' sum."""

    def step(trained, *others):
        out, pull_back = jax.vjp(lambda trained: function(trained, *others), trained)
        return out, *pull_back(2 * out)

    return jax.jit(step)


def with_zero_b(trained):
    adapters = (x and dataclasses.replace(x, b=np.zeros_like(x.b)) for x in trained.adapters)
    return trained._replace(adapters=Bases(*adapters))
