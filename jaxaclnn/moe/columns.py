"""Splits a grouped matmul by columns, as its weights are split over explicit mesh axes."""

import dataclasses
from collections.abc import Callable

import jax
from jax import P

from jaxaclnn import sharding
from jaxaclnn.errors import require
from jaxaclnn.moe.problem import Problem
from jaxaclnn.moe.weights import Int4Weights


def on_each_shard(function: Callable[[Problem], jax.Array], problem: Problem) -> jax.Array:
    """`function(problem)` on each device's columns."""
    matrices = jax.tree.leaves(problem.weights)[0]
    *leading, columns = sharding.spec_of(matrices)
    expected = "only the weights' columns to be split; for any other split use jax.shard_map"
    for name, x, spec in (
        ("weights", matrices, leading),
        ("x", problem.x, sharding.spec_of(problem.x)),
    ):
        whole = all(sharding.shards(x, axes) == 1 for axes in spec)
        require(whole, name, f"the sharding {sharding.spec_of(x)}", expected)
    if isinstance(problem.weights, Int4Weights) and sharding.shards(matrices, columns) > 1:
        got = f"{problem.columns} columns, split over devices"
        require(problem.columns % 8 == 0, "weights", got, "whole words of 8 on each device")
    specs = dataclasses.replace(
        sharding.replicated(problem),
        weights=jax.tree.map(lambda _: P(None, None, columns), problem.weights),
        bias=jax.tree.map(lambda _: P(None, columns), problem.bias),
    )
    return sharding.on_each_shard(function, (problem,), (specs,), P(None, columns))
