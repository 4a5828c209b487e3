"""Brings float32 cotangents into the range of float16, by powers of two that are undone later."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxaclnn.core.numerics import exponent_of, finite_or, power_of_two, segment_of_rows
from jaxaclnn.moe.problem import Problem

_TOP = 15  # the largest element ends up just below 2 to this


def narrowed_rows(problem: Problem, spare: int) -> tuple[jax.Array, jax.Array | None]:
    """x in the weights' type, and its rows' factors, if any, with so many `spare` ones."""
    assert isinstance(problem.weights, jax.Array)
    x, factors = problem.x, problem.row_factors() if problem.has_factors else None
    if x.dtype != problem.weights.dtype:
        x, factors = _by_row(x, problem.weights.dtype, problem.row_factors())
    return x, None if factors is None else jnp.pad(factors, (0, spare))


def _by_row(rows: jax.Array, dtype: DTypeLike, factors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`rows` in `dtype`, and `factors` times what restores each row."""
    shift = _shift(_largest(rows))
    return (rows * power_of_two(shift)[:, None]).astype(dtype), factors * power_of_two(-shift)


def by_expert(rows: jax.Array, dtype: DTypeLike, offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`rows` in `dtype`, and what restores each expert's rows."""
    expert = segment_of_rows(offsets, len(rows))
    shift = _shift(jnp.zeros(len(offsets), jnp.float32).at[expert].max(_largest(rows)))
    return (rows * power_of_two(shift)[expert][:, None]).astype(dtype), power_of_two(-shift[:-1])


def _largest(rows: jax.Array) -> jax.Array:
    return finite_or(jnp.abs(rows), 0).max(1)


def _shift(largest: jax.Array) -> jax.Array:
    return jnp.minimum(_TOP - exponent_of(largest), 126)
