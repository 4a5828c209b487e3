"""Runs a described call on a back end, under one gradient rule that serves them all."""

import functools
from collections.abc import Callable, Collection
from typing import Any, Protocol

import chex
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxaclnn.attention import backends, sharded
from jaxaclnn.attention.formula import softmax
from jaxaclnn.attention.problem import Operands, Problem, Result
from jaxaclnn.core import sharding
from jaxaclnn.core.batching import one_after_another, with_rule
from jaxaclnn.core.passes import map_under_vmap
from jaxaclnn.core.transforms import full, vary
from jaxaclnn.dispatch import partitioning
from jaxaclnn.dispatch.plans import Plan, Request

ATTENTION_RESIDUALS = "jaxaclnn_attention_residuals"
"""The `checkpoint_name` of what attention's backward pass keeps from the forward one."""


@jax.tree_util.register_static
class _Wanted(frozenset[str]):
    """The names of the operands whose gradients somebody asked for."""


class Passes(Protocol):
    """What the gradient rule runs: a call's back ends, or a mesh or a ring around them."""

    def forward(self, problem: Problem, operands: Operands) -> Result: ...

    def backward(
        self,
        problem: Problem,
        operands: Operands,
        result: Result,
        d_out: jax.Array,
        d_lse: jax.Array,
        wanted: Collection[str],
    ) -> Operands: ...


@functools.partial(jax.jit, static_argnums=0)
def output(request: Request, problem: Problem, operands: Operands) -> jax.Array:
    """The output alone. Padding's statistics are -inf, which `jax.debug_infs` must not see."""
    return attention(request, problem, operands)[0].out


@functools.partial(jax.jit, static_argnums=0)
def attention(request: Request, problem: Problem, operands: Operands) -> tuple[Result, jax.Array]:
    """The result and its log-sum-exp. The output and the log-sum-exp are differentiable."""
    passes = passes_for(request, backends.plan_forward, problem, operands)
    attend = functools.partial(differentiable, passes)
    return with_rule(one_after_another, attend, *vary((problem, operands)))


@functools.partial(jax.jit, static_argnums=0)
def gradients(
    request: Request, problem: Problem, operands: Operands, result: Result, d_out: jax.Array
) -> Operands:
    """The backward pass alone: the gradients of query, key and value."""
    passes = passes_for(request, backends.plan_backward, problem, operands)
    d_lse = jnp.zeros_like(result.row_sum)
    return _gradients(passes, frozenset(), problem, operands, result, d_out, d_lse)


def passes_for(
    request: Request, plan: Callable[..., Plan], problem: Problem, operands: Operands
) -> Passes:
    """Around the first pass, which `plan` chooses for."""
    if partitioning.is_needed(operands, request.split) and not _has_no_pairs(problem, operands):
        return sharded.OverDevices(request.pinned(operands), plan)
    return backends.Planned(plan(request, problem, operands))


def _run(passes: Passes, one_pass: Callable[..., Any], *arrays: Any) -> Any:
    """`vmap` has to reach a split call itself, since the examples may be split too."""
    is_split = isinstance(passes, sharded.OverDevices)
    return one_pass(*arrays) if is_split else map_under_vmap(one_pass, *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gradients(
    passes: Passes,
    wanted: frozenset[str],
    problem: Problem,
    operands: Operands,
    result: Result,
    d_out: jax.Array,
    d_lse: jax.Array,
) -> Operands:
    """The gradients of query, key, value and the other `wanted` operands; None for the rest."""
    arrays = problem, operands, result, d_out, d_lse = vary(
        (problem, operands, result, d_out, d_lse)
    )
    if _has_no_pairs(problem, operands):
        grads = jax.tree.map(jnp.zeros_like, operands)
    else:
        backward = functools.partial(passes.backward, wanted=wanted)
        grads = _run(passes, backward, *arrays)
    if operands.sinks is not None and "sinks" in wanted:
        grads = grads._replace(sinks=softmax.sink_gradient(operands.sinks, result, d_out, d_lse))
    kept = {
        name: sharding.like(x, getattr(grads, name).astype(x.dtype))
        for name, x in operands._asdict().items()
        if name in {"query", "key", "value", *wanted}
    }
    return Operands(**kept)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def differentiable(
    passes: Passes, problem: Problem, operands: Operands
) -> tuple[Result, jax.Array]:
    result = _forward(passes, problem, operands)
    return result, softmax.log_sum_exp(result)


def _attention_forward(passes: Passes, problem: Any, operands: Any) -> tuple[Any, Any]:
    wanted = _Wanted(n for n, x in operands._asdict().items() if x is not None and x.perturbed)
    problem, operands = custom_vjp_primal_tree_values((problem, operands))
    result = checkpoint_name(_forward(passes, problem, operands), ATTENTION_RESIDUALS)
    kept = result._replace(row_max=softmax.shift_for(result.row_max))  # finite, as in `output`
    return (result, softmax.log_sum_exp(result)), (wanted, problem, operands, kept)


def _attention_backward(passes: Passes, residuals: Any, cotangents: Any) -> tuple[None, Operands]:
    wanted, problem, operands, result = residuals
    (d_out, d_max, d_sum), d_lse = cotangents
    if not isinstance(d_max, SymbolicZero) or not isinstance(d_sum, SymbolicZero):
        raise NotImplementedError(
            "softmax_max and softmax_sum have no gradient: differentiate the log-sum-exp of "
            "varlen_attention(..., return_lse=True) instead"
        )
    d_out, d_lse = (
        jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in (d_out, d_lse)
    )
    return None, _gradients(passes, wanted, problem, operands, result, d_out, d_lse)


differentiable.defvjp(_attention_forward, _attention_backward, symbolic_zeros=True)


def _forward(passes: Passes, problem: Problem, operands: Operands) -> Result:
    if not _has_no_pairs(problem, operands):
        result = _run(passes, passes.forward, problem, operands)
        # The backward pass may run on another back end, so all must agree on what they keep.
        chex.assert_shape([result.row_max, result.row_sum], operands.query.shape[:2])
        chex.assert_type(list(result), [operands.query.dtype, jnp.float32, jnp.float32])
        return result
    query = operands.query
    out = full((*query.shape[:2], operands.value.shape[2]), 0, query.dtype, like=query)
    sinks = softmax.sinks_of_rows(problem, operands, len(query))
    return softmax.before_any_key(out, None if sinks is None else sinks.T)


def _has_no_pairs(problem: Problem, operands: Operands) -> bool:
    """Whether an array is empty, in which case no back end could take a slice of it."""
    return problem.query_offsets.size < 2 or any(
        x.size == 0 for x in jax.tree.leaves((problem, operands))
    )
