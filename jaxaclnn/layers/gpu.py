"""A quantized layer on a GPU: no row passes through XLA, and little bookkeeping does.

Each token is quantized once, straight into its rows. One kernel then applies the activation and
quantizes again, and the combine rounds to the tokens' type. An adapter's two products read the same
rows, and XLA adds their term.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxaclnn.core.numerics import sorted_places, sorting_order
from jaxaclnn.dispatch import Request
from jaxaclnn.layers.fused import rows_for
from jaxaclnn.layers.problem import ChainTiles, Layer
from jaxaclnn.moe.gpu import operands, quantizer, registers
from jaxaclnn.moe.gpu.combine import Terms
from jaxaclnn.moe.gpu.geometry import Geometry
from jaxaclnn.moe.gpu.passes import Family
from jaxaclnn.moe.gpu.products import Product
from jaxaclnn.moe.low_rank import LowRank, Weights, base_of, with_adapter
from jaxaclnn.moe.one_layer import fields_of
from jaxaclnn.moe.problem import Combine, Problem

_MOST_COMPARED = 1024  # choices; more are sorted


def routed(
    family: Family,
    layer: Layer,
    dtype: DTypeLike,
    tiles: ChainTiles,
    adapters: Request | None = None,
) -> jax.Array:
    x, ids, weights, ups, down = layer
    m, count, interpret = ids.size, down.shape[0], tiles.up.interpret
    experts = jnp.where((ids >= 0) & (ids < count), ids, count)
    every = jnp.arange(count + 1, dtype=jnp.int32)
    offsets = (experts.reshape(1, m) < every[:, None]).sum(1, dtype=jnp.int32)
    places = rows_of_choices(experts.ravel()).reshape(ids.shape)

    def problem_of(matrices: Weights) -> Problem:
        return Problem(rows_for(matrices, m), offsets=offsets, **fields_of(base_of(matrices)))

    def product(problem: Problem, geometry: Geometry, *rows: jax.Array) -> Product:
        arrays = operands.with_rows(problem, geometry, *rows)
        return family.quantized(arrays, geometry, offsets, m).in_stack(problem.first_expert)

    def adapted(
        out: jax.Array,
        matrices: LowRank,
        rows: jax.Array,
        factors: jax.Array,
        combine: Combine | None = None,
    ) -> jax.Array:
        """`out`, which may have padding, plus the term of padded rows in register order."""
        assert adapters is not None
        (_, k, n), a = matrices.shape, registers.in_register_order(matrices.a.mT).mT
        problem = Problem(rows[:m, :k], matrices.base, offsets, factors[:m], combine)
        own = out[: problem.rows, :n]
        own = with_adapter(adapters, dataclasses.replace(matrices, a=a), problem, own)
        return out.at[: problem.rows, :n].set(own)

    problems = list(map(problem_of, ups))
    geometry = Geometry.of(problems[0], tiles.up)
    shape = operands.padded_shape(geometry, m)
    rows, scales, row_weights = quantizer.spread(x, places, weights, shape, interpret)
    products = [product(each, geometry, rows, scales).rows(clears=False) for each in problems]
    products = [
        adapted(out, up, rows, scales) if isinstance(up, LowRank) else out
        for out, up in zip(products, ups, strict=True)
    ]

    problem = problem_of(down)
    geometry = Geometry.of(problem, tiles.down)
    shape = operands.padded_shape(geometry, m)
    hidden = quantizer.gated(products, down.shape[1], row_weights, offsets, shape, interpret)
    # Dropped choices have the last rows, so each token's come last here too.
    terms = Terms(jnp.sort(places, 1).ravel(), None, (experts < count).sum(1, dtype=jnp.int32))
    last = product(problem, geometry, *hidden)
    if not isinstance(down, LowRank):
        return last.combined(terms, dtype)[:, : down.shape[2]]
    tokens = jnp.where(experts < count, jnp.arange(len(x), dtype=jnp.int32)[:, None], -1)
    row_index = jnp.zeros_like(tokens.ravel()).at[places].set(tokens, unique_indices=True)
    out = last.combined(terms)[:, : down.shape[2]]
    return adapted(out, down, *hidden, Combine(row_index, None, len(x))).astype(dtype)


def rows_of_choices(experts: jax.Array) -> jax.Array:
    """Where a stable sort by expert puts each choice."""
    if len(experts) <= _MOST_COMPARED:
        return sorted_places(experts)
    choices = jnp.arange(len(experts), dtype=jnp.int32)
    return jnp.zeros_like(experts).at[sorting_order(experts)].set(choices, unique_indices=True)
