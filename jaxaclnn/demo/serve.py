"""Scores text on one device, or with attention and experts on different devices.

One layer is compiled and run for each of them in turn, so depth adds no compile time.
"""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import jaxaclnn
from jaxaclnn.demo import batches, model
from jaxaclnn.demo.batches import Batch
from jaxaclnn.demo.model import Config, Layer, Params
from jaxaclnn.demo.ranks import Ranks

GROUP_SIZE = 128

_embed = jax.jit(model.embed, static_argnames="config")
_block = jax.jit(model.block, static_argnames="config")
_score = jax.jit(model.score, static_argnames="config")


class Served(NamedTuple):
    losses: np.ndarray  # of each predicted token
    tokens_per_second: float  # once compiled
    backends: list[jaxaclnn.Choice]


def quantize(params: Params) -> Params:
    """The same model with int4 experts, and with int8 projections and output head."""
    layers = [
        jax.block_until_ready(_quantize_layer(layer))
        for layer in tqdm(params.layers, "quantizing", unit="layer")
    ]
    head = params.embedding if params.head is None else params.head
    return params._replace(layers=layers, head=_quantize_head(head))


@jax.jit
def _quantize_layer(layer: Layer) -> Layer:
    """A matrix of experts that groups do not divide gets a single one."""
    up, down = (
        jaxaclnn.quantize_int4(w, group_size=None if w.shape[1] % GROUP_SIZE else GROUP_SIZE)
        for w in (layer.up, layer.down)
    )
    qkv, out = (jaxaclnn.quantize_int8_weights(w[None]) for w in (layer.qkv, layer.out))
    return layer._replace(qkv=qkv, out=out, up=up, down=down)


@jax.jit
def _quantize_head(head: jax.Array) -> jaxaclnn.Int8Weights:
    """Padded, so that each row of the matrix starts on a cache line."""
    return jaxaclnn.quantize_int8_weights(jnp.pad(head, ((0, -len(head) % 64), (0, 0))).T[None])


def on_one_device(params: Params, text: Sequence[Batch], config: Config, label: str) -> Served:
    with tqdm(desc=label, total=len(text) * len(params.layers), unit="layer") as bar:
        idle = batches.empty_like(text[0])
        warm_up = (params.layers[0], _embed(params.embedding, idle, config), idle, config)
        _predicted(params, _block(*warm_up), idle, config)
        start = time.perf_counter()
        scored = []
        for batch in text:
            x = _embed(params.embedding, batch, config)
            for layer in params.layers:
                x = _block(layer, x, batch, config).block_until_ready()
                bar.update()
            scored.append(_predicted(params, x, batch, config))
        speed = _tokens(text) / (time.perf_counter() - start)
    return Served(np.concatenate(scored), speed, jaxaclnn.explain(_block, *warm_up))


def across_devices(params: Params, text: Sequence[Batch], config: Config, ranks: Ranks) -> Served:
    """Serves up to one batch on each attention rank."""
    block, place = jax.jit(ranks.on_each(model.block, config)), ranks.place

    def start_with(work: Sequence[Batch]) -> tuple[jax.Array, Batch]:
        every = [*work, *[batches.empty_like(text[0])] * (len(ranks.devices) - len(work))]
        return ranks.hand_out([(_embed(params.embedding, one, config), one) for one in every])

    with tqdm(params.layers, "serving W4A8, split", unit="layer") as bar:
        warm_up = (place(params.layers[0]), *start_with([]))
        block(*warm_up).block_until_ready()
        start = time.perf_counter()
        x, stacked = start_with(text)
        for layer in bar:  # placed one at a time, as simulated devices share the host's memory
            x = block(place(layer), x, stacked).block_until_ready()
        outputs = ranks.parts(x)
        scored = [_predicted(params, outputs[i], batch, config) for i, batch in enumerate(text)]
        speed = _tokens(text) / (time.perf_counter() - start)
    return Served(np.concatenate(scored), speed, jaxaclnn.explain(block, *warm_up))


def _predicted(params: Params, x: Any, batch: Batch, config: Config) -> np.ndarray:
    losses = _score(params._replace(layers=[]), x, batch, config)
    return np.asarray(losses, np.float64)[batch.targets >= 0]


def _tokens(text: Sequence[Batch]) -> int:
    return sum(int(batch.offsets[-1]) for batch in text)
