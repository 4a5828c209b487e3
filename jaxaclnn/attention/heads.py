"""Splits a described call by heads, as its query is split over explicit mesh axes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax

from jaxaclnn import sharding
from jaxaclnn.attention.problem import Operands, Problem


def on_each_shard(
    function: Callable[..., Any], problem: Problem, operands: Operands, *by_row: Any
) -> Any:
    """`function(problem, operands, *by_row)` on each device's heads.

    `by_row` and the results are trees of [tokens, heads, ...] arrays.
    """
    heads = sharding.spec_of(operands.query)[1] if _tables_have_heads(problem, operands) else None
    parts, key_heads = sharding.shards(operands, heads), operands.key.shape[1]
    # With fewer key heads than devices, each device takes a copy of the one that it needs.
    copies, spec = parts // math.gcd(parts, key_heads), P(None, heads)
    if copies > 1:
        key, value = (_repeated(sharding.gathered(x), copies) for x in operands[1:3])
        operands = operands._replace(key=key, value=value)

    def table_spec(table: jax.Array) -> P:
        return spec if table.ndim == 4 and table.shape[1] > 1 else P()

    mask, bias = jax.tree.map(table_spec, (problem.mask, operands.bias))
    slopes, sinks = (
        None if x is None else own
        for x, own in ((operands.slopes, spec), (operands.sinks, P(heads)))
    )
    specs = (
        dataclasses.replace(sharding.replicated(problem), mask=mask),
        Operands._make((spec, spec, spec, bias, slopes, sinks)),
        *jax.tree.map(lambda _: spec, by_row),
    )

    def on_shard(problem: Problem, operands: Operands, *by_row: Any) -> Any:
        if problem.head_offset is not None and heads is not None:
            first = problem.head_offset + lax.axis_index(heads) * operands.query.shape[1]
            problem = dataclasses.replace(problem, head_offset=first)
        return function(problem, operands, *by_row)

    results = sharding.on_each_shard(on_shard, (problem, operands, *by_row), specs, spec)
    as_query = P(*sharding.spec_of(operands.query)[:2])
    return results if by_row else sharding.reshard(results, as_query, sharding.mesh_of(operands))


def gradient_of(operand: jax.Array, gradient: jax.Array) -> jax.Array:
    """Sums a gradient over the copies that `on_each_shard` made, and splits it as `operand` is."""
    if gradient.shape != operand.shape:
        gradient = (
            sharding.gathered(gradient).reshape(*operand.shape[:2], -1, operand.shape[2]).sum(2)
        )
    return sharding.reshard(gradient, P(*sharding.spec_of(operand)), sharding.mesh_of(gradient))


def _repeated(x: jax.Array, copies: int) -> jax.Array:
    tokens, heads, size = x.shape
    return jnp.broadcast_to(x[:, :, None], (tokens, heads, copies, size)).reshape(tokens, -1, size)


def _tables_have_heads(problem: Problem, operands: Operands) -> bool:
    """CANN's flat tables interleave sequences and heads, so with them the heads are gathered."""
    return problem.keep_bits is None and (operands.bias is None or operands.bias.ndim == 4)
