"""Scores text on one device, or with attention and experts on different devices.

One layer is compiled and run for each of them in turn, so depth adds no compile time.
"""

import functools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from tqdm import tqdm

import jaxaclnn
from jaxaclnn.demo import batches, model
from jaxaclnn.demo.batches import Batch
from jaxaclnn.demo.model import Config, Layer, Params

GROUP_SIZE = 128
_AXIS = "ranks"

_embed = jax.jit(model.embed, static_argnames="config")
_block = jax.jit(model.block, static_argnames="config")
_score = jax.jit(model.score, static_argnames="config")


class Served(NamedTuple):
    losses: np.ndarray  # of each predicted token
    tokens_per_second: float  # once compiled
    backends: list[jaxaclnn.Choice]


def quantize(params: Params) -> Params:
    """The same model with int4 experts; a matrix that groups do not divide gets a single one."""

    def pack(w: jax.Array) -> jaxaclnn.Int4Weights:
        group_size = None if w.shape[1] % GROUP_SIZE else GROUP_SIZE
        return jax.block_until_ready(jaxaclnn.quantize_int4(w, group_size=group_size))

    layers = tqdm(params.layers, "quantizing", unit="layer")
    return params._replace(layers=[x._replace(up=pack(x.up), down=pack(x.down)) for x in layers])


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


def across_devices(
    params: Params, text: Sequence[Batch], config: Config, devices: Sequence[Any], attention: int
) -> Served:
    """Serves up to one batch on each of the first `attention` devices; the rest hold experts."""
    mesh = jax.sharding.Mesh(np.array(devices), (_AXIS,))
    experts = functools.partial(
        jaxaclnn.disaggregated_expert_layer,
        axis_name=_AXIS,
        num_experts=config.num_local_experts,
        num_attention_ranks=attention,
    )
    specs: list[Any] = [P(_AXIS) if name in ("up", "down") else P() for name in Layer._fields]
    layout = Layer(*specs)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(layout, P(_AXIS), P(_AXIS)), out_specs=P(_AXIS))
    def block(layer: Layer, x: jax.Array, stacked: Batch) -> jax.Array:
        return model.block(layer, x[0], Batch(*(a[0] for a in stacked)), config, experts)[None]

    def put(tree: Any, spec: Any) -> Any:
        return jax.device_put(tree, jax.NamedSharding(mesh, spec))

    def place(layer: Layer) -> Layer:
        spread = functools.partial(_experts_by_rank, ranks=len(devices), attention=attention)
        layer = layer._replace(
            up=jax.tree.map(spread, layer.up), down=jax.tree.map(spread, layer.down)
        )
        return Layer(*map(put, layer, layout))

    def start_with(work: Sequence[Batch]) -> tuple[jax.Array, Batch]:
        idle = [batches.empty_like(text[0])] * (len(devices) - len(work))
        x = jnp.stack([_embed(params.embedding, batch, config) for batch in (*work, *idle)])
        return put((x, batches.stack([*work, *idle])), P(_AXIS))

    with tqdm(params.layers, "serving W4A8, split", unit="layer") as bar:
        warm_up = (place(params.layers[0]), *start_with([]))
        block(*warm_up).block_until_ready()
        start = time.perf_counter()
        x, stacked = start_with(text)
        for layer in bar:  # placed one at a time, as simulated devices share the host's memory
            x = block(place(layer), x, stacked).block_until_ready()
        outputs = np.asarray(x)
        scored = [_predicted(params, outputs[i], batch, config) for i, batch in enumerate(text)]
        speed = _tokens(text) / (time.perf_counter() - start)
    return Served(np.concatenate(scored), speed, jaxaclnn.explain(block, *warm_up))


def _experts_by_rank(experts: jax.Array, ranks: int, attention: int) -> np.ndarray:
    """An equal share for each FFN rank, after as many unread zeros for each attention rank."""
    share = -(-len(experts) // (ranks - attention))
    spread = np.zeros((ranks * share, *experts.shape[1:]), experts.dtype)
    spread[attention * share :][: len(experts)] = experts
    return spread


def _predicted(params: Params, x: Any, batch: Batch, config: Config) -> np.ndarray:
    losses = _score(params._replace(layers=[]), x, batch, config)
    return np.asarray(losses, np.float64)[batch.targets >= 0]


def _tokens(text: Sequence[Batch]) -> int:
    return sum(int(batch.offsets[-1]) for batch in text)
