"""Runs a described grouped matmul on a back end, with one gradient rule for float rows."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxaclnn import dispatch
from jaxaclnn.core.batching import one_after_another, with_rule
from jaxaclnn.core.numerics import operand_type, segment_of_rows, take_rows
from jaxaclnn.core.passes import map_under_vmap
from jaxaclnn.core.transforms import (
    Tree,
    forbid_gradient,
    full,
    is_perturbed,
    values_and_marks,
    vary,
)
from jaxaclnn.dispatch import partitioning
from jaxaclnn.dispatch.plans import Plan, Request
from jaxaclnn.moe import backends, sharded
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Combine, Problem, routed
from jaxaclnn.moe.quantizers import FLOAT_ACTIVATIONS

_NO_GRADIENT: Any = None  # the cotangent of an array that is not being differentiated
_FROZEN = (
    "A quantized weight has no gradient: differentiate by the activations or a LowRank's a and b "
    "alone, or dequantize() the weights to train them"
)


def matmul(request: Request, problem: Problem) -> jax.Array:
    """float32 [m, n], or [num_rows, n] with a combine."""
    has_int8_rows = problem.x.dtype == jnp.int8
    if partitioning.is_needed(problem) and not _is_empty(problem):
        on_shard = functools.partial(matmul, request.pinned(problem))
        multiply = functools.partial(sharded.on_each_shard, on_shard)
    else:
        plan = dispatch.choose(request, backends.FORWARD, problem)
        multiply = functools.partial(_forward if has_int8_rows else _float_matmul, plan)
    if has_int8_rows:
        return multiply(vary(beside_int8_rows(problem)))
    return with_rule(one_after_another, multiply, vary(problem))


def beside_int8_rows(arrays: Tree) -> Tree:
    """Returns `arrays`, and raises if they are differentiated."""
    return forbid_gradient("A matmul of int8 rows", arrays, FLOAT_ACTIVATIONS)


def _is_empty(problem: Problem) -> bool:
    return 0 in (problem.rows, len(problem.x), *problem.weights.shape)


def _forward(plan: Plan, problem: Problem) -> jax.Array:
    if _is_empty(problem):
        return full((problem.rows, problem.columns), 0, jnp.float32, like=problem.x)
    return map_under_vmap(plan.run, problem)


def _transposed(problem: Problem, d_rows: jax.Array) -> Problem:
    """The product that gives x's gradient, before the factors of its rows."""
    x, weights = problem.x, problem.weights
    if isinstance(weights, Packed):
        dtype, rounds_x = operand_type(x.dtype), False
        if weights.factor is not None:
            own: Any = problem.without_other_layers().weights
            d_rows *= take_rows(own.factor[:, 0], segment_of_rows(problem.offsets, len(x)))
            weights = dataclasses.replace(weights, factor=None)
    else:
        dtype = operand_type(x.dtype) if x.dtype == weights.dtype else jnp.float32
        rounds_x = x.dtype == weights.dtype != dtype
    return Problem(
        d_rows.astype(dtype),
        weights,
        problem.offsets,
        first_expert=problem.first_expert,
        transposed=True,
        rounds_x=rounds_x,
        rounded_to=None if problem.has_factors else x.dtype,
    )


def _forward_with_residuals(plan: Plan, primals: Problem) -> Any:
    problem, marks = values_and_marks(primals)
    # Here, since `scan` would stack a copy of weights that had been through `forbid_gradient`.
    if isinstance(problem.weights, Packed) and is_perturbed(marks.weights):
        raise NotImplementedError(_FROZEN)
    return _forward(plan, problem), (problem, marks)


def _backward(plan: Plan, residuals: Any, d_out: Any) -> tuple[Problem]:
    """Runs only the passes that some differentiated argument needs."""
    if isinstance(d_out, SymbolicZero):
        return (_NO_GRADIENT,)
    problem, marks = residuals
    x, weights, combine = problem.x, problem.weights, problem.combine
    live = routed(problem.offsets, len(x)) if combine is None else combine.kept()

    def inert(rows: jax.Array) -> jax.Array:
        return jnp.where(live[:, None] if rows.ndim == 2 else live, rows, 0)

    def without_dropped(rows: jax.Array) -> jax.Array:
        """The back ends leave out unrouted rows by themselves, but not those a combine drops."""
        return rows if combine is None else inert(rows)

    def factor(given: jax.Array | None) -> jax.Array:
        return inert(jnp.ones(len(x), jnp.float32) if given is None else given)

    def scaled(rows: jax.Array) -> jax.Array:
        return rows * (x_scale * routing_weights)[:, None] if problem.has_factors else rows

    d_rows = d_out if combine is None else take_rows(d_out, combine.row_index)
    x_scale = factor(problem.x_scale)
    routing_weights = factor(None if combine is None else combine.weights)
    back = _transposed(problem, d_rows)
    d_x = d_x_scale = d_combine = _NO_GRADIENT
    if is_perturbed((marks.x, marks.x_scale, marks.combine)):
        d_unscaled = _forward(dispatch.choose(plan.request, backends.FORWARD, back), back)
        d_unscaled = without_dropped(d_unscaled)
        d_both = (inert(x).astype(jnp.float32) * d_unscaled).sum(-1)  # so no product is kept
        d_x = scaled(d_unscaled).astype(x.dtype)
        d_x_scale = None if problem.x_scale is None else d_both * routing_weights
        if combine is not None and combine.weights is not None:
            d_combine = Combine(_NO_GRADIENT, d_both * x_scale, combine.num_rows)

    if not is_perturbed(marks.weights):
        d_weights = _NO_GRADIENT
    elif x.size and weights.size:
        plain = Problem(without_dropped(x), problem.without_other_layers().weights, problem.offsets)
        d_products = scaled(d_rows).astype(back.x.dtype)
        gradient = dispatch.choose(plan.request, backends.WEIGHT_GRADIENT, plain, more=[d_products])
        d_weights = map_under_vmap(gradient.run, plain, d_products).astype(weights.dtype)
        d_weights = _among_other_layers(problem, d_weights)
    else:
        d_weights = jnp.zeros_like(weights)
    return (Problem(d_x, d_weights, _NO_GRADIENT, d_x_scale, d_combine),)


def _among_other_layers(problem: Problem, d_weights: jax.Array) -> jax.Array:
    """By a scatter, which XLA folds into a loop's sum, so that no step touches the whole stack.

    It folds only in the stack's own shape, where this reshape cancels the one that merged it.
    """
    if problem.first_expert is None:
        return d_weights
    layers = problem.weights.shape[0] // problem.experts
    zeros = full((layers, *d_weights.shape), 0, d_weights.dtype, like=d_weights)
    stack = zeros.at[problem.first_expert // problem.experts].add(d_weights)
    return stack.reshape(problem.weights.shape)


_float_matmul = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_float_matmul.defvjp(_forward_with_residuals, _backward, symbolic_zeros=True)
