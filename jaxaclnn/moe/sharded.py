"""Splits a grouped matmul over a mesh, by its weights' columns or by the axis it sums over."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn.core import sharding
from jaxaclnn.dispatch.partitioning import over_devices
from jaxaclnn.errors import require
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Problem

WEIGHTS = ". inner columns"  # the dimensions of float weights, and of each part of quantized ones


def units(weights: Packed | jax.Array) -> dict[str, int]:
    """No split may cut a word of nibbles, or a scale group other than a column's only one.

    FP4's groups have a fixed size, so not even that. A short last group allows no split of k.
    """
    *_, k, n = weights.shape
    if isinstance(weights, Packed) and weights.has_nibbles:
        n = 1 if n % 8 else n // 8
    if isinstance(weights, Packed) and (weights.groups > 1 or weights.element == "e2m1"):
        k = 1 if k % weights.group_size else weights.groups
    return {"columns": n, "inner": k}


def on_each_shard(function: Callable[[Problem], jax.Array], problem: Problem) -> jax.Array:
    """`function(problem)` on each device's block of the weights."""
    pieces = units(problem.weights) | ({} if problem.bias is None else {"inner": 1})
    _check(problem, pieces)
    own: dict[str, Any] = {"x": ". inner", "weights": WEIGHTS, "bias": ". columns"}
    return over_devices(
        lambda shard, problem: function(problem),
        {"problem": problem},
        {"problem": dataclasses.replace(jax.tree.map(lambda _: "", problem), **own)},
        jax.ShapeDtypeStruct((problem.rows, problem.columns), jnp.float32),
        ". columns",
        pieces,
        differentiable=problem.x.dtype != jnp.int8,
    )


def _check(problem: Problem, pieces: dict[str, int]) -> None:
    matrices = jax.tree.leaves(problem.weights)[0]
    for name, x, what in (("weights", matrices, "experts"), ("x", problem.x, "rows")):
        spec = sharding.spec_of(x)
        expected = f"whole {what}; expert_layer splits tokens and experts, and so can jax.shard_map"
        require(sharding.shards(x, spec[0]) == 1, name, f"the sharding {spec}", expected)
    _, inner, columns = spec = sharding.spec_of(matrices)
    for axes, dimension, expected in (
        (columns, "columns", "whole words of 8 columns on each device"),
        (inner, "inner", "whole, equal scale groups on each device, and all of k with CANN's bias"),
    ):
        fits = pieces[dimension] % sharding.shards(matrices, axes) == 0
        require(
            fits, "weights", f"shape {problem.weights.shape} with the sharding {spec}", expected
        )
