"""The small layer on which a chain of kernels has its trial."""

from typing import Any

import jax
import numpy as np

from jaxaclnn.dispatch.trials.samples import Sampler, TileSize, filled, random, resized
from jaxaclnn.layers.problem import Layer
from jaxaclnn.moe.one_layer import CheckedLayer
from jaxaclnn.moe.sample import XLA_TILES, draw_weights, resized_weights, shrunk_depth

_EXPERTS = 3  # one has most rows, and one has none
_LAYERS = 2  # of a stack
_PADDING = 3
_NARROWEST = 512  # of the rows that the quantizer takes


def _shrink(tile: TileSize, layer: Layer) -> tuple[Layer]:
    choices = layer.ids.shape[1]
    tokens = 2 * tile.rows // choices + 2 * _PADDING + 1
    width, inner = (shrunk_depth(_stored(x), _NARROWEST) for x in (layer.ups[0], layer.down))
    columns = 2 * inner // len(layer.ups)
    small = Layer(
        resized(layer.x, tokens, width),
        resized(layer.ids, tokens, choices),
        resized(layer.weights, tokens, choices),
        tuple(_resized(up, width, columns) for up in layer.ups),
        _resized(layer.down, inner, width),
    )
    return (small,)


def _stored(weights: Any) -> Any:
    return weights.stack if isinstance(weights, CheckedLayer) else weights


def _resized(weights: Any, k: int, n: int) -> Any:
    small = resized_weights(_stored(weights), _EXPERTS, k, n)
    if not isinstance(weights, CheckedLayer):
        return small
    stack = jax.tree.map(lambda part: resized(part, _LAYERS, *part.shape), small)
    return CheckedLayer(stack, resized(weights.number))


def _draw(rng: np.random.Generator, padded: bool, layer: Layer) -> tuple[Layer]:
    unused = np.arange(len(layer.x)) >= len(layer.x) - _PADDING * padded
    ids = np.where(unused[:, None], -1, rng.choice([0, 2, 2, 2], layer.ids.shape))
    drawn = Layer(
        random(rng, layer.x, unused=unused),
        filled(layer.ids, ids),
        filled(layer.weights, np.where(ids < 0, np.nan, 0.5 + rng.random(ids.shape))),
        tuple(_drawn(rng, up) for up in layer.ups),
        _drawn(rng, layer.down),
    )
    return (drawn,)


def _drawn(rng: np.random.Generator, weights: Any) -> Any:
    drawn = draw_weights(rng, _stored(weights))
    if not isinstance(weights, CheckedLayer):
        return drawn
    return CheckedLayer(drawn, filled(weights.number, _LAYERS - 1))


# A hidden value that is nearly halfway between two integers may round either way.
CHAIN = Sampler(_shrink, _draw, XLA_TILES, lambda _: 2.0**-7)
