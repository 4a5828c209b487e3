"""A quantized layer on a GPU: no row passes through XLA, and little bookkeeping does.

Each token is quantized once, straight into its rows. One kernel then applies the activation and
quantizes again, and the combine rounds to the tokens' type.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxaclnn.core.numerics import sorted_places, sorting_order
from jaxaclnn.layers.fused import rows_for
from jaxaclnn.layers.problem import ChainTiles, Layer
from jaxaclnn.moe.gpu import operands, quantizer
from jaxaclnn.moe.gpu.combine import Terms
from jaxaclnn.moe.gpu.geometry import Geometry
from jaxaclnn.moe.gpu.passes import Family
from jaxaclnn.moe.gpu.products import Product
from jaxaclnn.moe.problem import Problem

_MOST_COMPARED = 1024  # choices; more are sorted


def routed(family: Family, layer: Layer, dtype: DTypeLike, tiles: ChainTiles) -> jax.Array:
    x, ids, weights, ups, down = layer
    m, count, interpret = ids.size, down.shape[0], tiles.up.interpret
    experts = jnp.where((ids >= 0) & (ids < count), ids, count)
    every = jnp.arange(count + 1, dtype=jnp.int32)
    offsets = (experts.reshape(1, m) < every[:, None]).sum(1, dtype=jnp.int32)
    places = rows_of_choices(experts.ravel()).reshape(ids.shape)

    def product(problem: Problem, geometry: Geometry, *rows: jax.Array) -> Product:
        arrays = operands.with_rows(problem, geometry, *rows)
        return family.quantized(arrays, geometry, offsets, m)

    problems = [Problem(rows_for(up, m), up, offsets) for up in ups]
    geometry = Geometry.of(problems[0], tiles.up)
    shape = operands.padded_shape(geometry, m)
    rows, scales, row_weights = quantizer.spread(x, places, weights, shape, interpret)
    products = [product(each, geometry, rows, scales).rows(clears=False) for each in problems]

    problem = Problem(rows_for(down, m), down, offsets)
    geometry = Geometry.of(problem, tiles.down)
    shape = operands.padded_shape(geometry, m)
    hidden = quantizer.gated(products, down.shape[1], row_weights, offsets, shape, interpret)
    # Dropped choices have the last rows, so each token's come last here too.
    terms = Terms(jnp.sort(places, 1).ravel(), None, (experts < count).sum(1, dtype=jnp.int32))
    out = product(problem, geometry, *hidden).combined(terms, dtype)
    return out[:, : down.shape[2]]


def rows_of_choices(experts: jax.Array) -> jax.Array:
    """Where a stable sort by expert puts each choice."""
    if len(experts) <= _MOST_COMPARED:
        return sorted_places(experts)
    choices = jnp.arange(len(experts), dtype=jnp.int32)
    return jnp.zeros_like(experts).at[sorting_order(experts)].set(choices, unique_indices=True)
