"""The grouped matmul as its formula: every row times every expert's real weights, then a choice."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.core.numerics import contract
from jaxaclnn.core.transforms import full
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Combine, Problem, routed


def forward(problem: Problem, tiles: None) -> jax.Array:
    x, weights = problem.x, problem.without_other_layers().weights
    real = weights.decoded() if isinstance(weights, Packed) else weights
    every = contract("mk,enk->emn" if problem.transposed else "mk,ekn->emn", x, real)
    if isinstance(weights, Packed) and weights.factor is not None:
        every *= weights.factor
    if isinstance(weights, Packed) and problem.bias is not None:
        symmetric = dataclasses.replace(weights, offset=None).decoded()
        every += (problem.bias - 8 * symmetric.sum(1))[:, None]
    rows = jnp.where(_membership(problem.offsets, len(x)), every, 0).sum(0)
    if problem.x_scale is not None:
        rows *= jnp.where(routed(problem.offsets, len(x)), problem.x_scale, 0)[:, None]
    return rows if problem.combine is None else _combine(rows, problem.combine)


def weight_gradient(problem: Problem, d_rows: jax.Array, tiles: None) -> jax.Array:
    member = _membership(problem.offsets, len(d_rows))
    x, d_rows = (jnp.where(member, rows[None], 0) for rows in (problem.x, d_rows))
    return contract("emk,emn->ekn", x, d_rows)


def _membership(offsets: jax.Array, rows: int) -> jax.Array:
    """[e, m, 1]: whether the row is the expert's."""
    row = jnp.arange(rows, dtype=jnp.int32)[None, :, None]
    return (row >= offsets[:-1, None, None]) & (row < offsets[1:, None, None])


def _combine(rows: jax.Array, combine: Combine) -> jax.Array:
    if combine.weights is not None:
        rows *= combine.weights[:, None]

    def add(i: jax.Array, out: jax.Array) -> jax.Array:
        return out.at[combine.row_index[i]].add(rows[i], mode="drop", wrap_negative_indices=False)

    zeros = full((combine.num_rows, rows.shape[1]), 0, jnp.float32, like=rows)
    return lax.fori_loop(0, len(rows), add, zeros)
