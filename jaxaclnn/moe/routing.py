"""From a router's top-k choices to rows sorted by expert."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxaclnn.core import arguments, sharding
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.core.export import names_symbolic_sizes, serializable
from jaxaclnn.core.numerics import sorting_order, take_rows
from jaxaclnn.core.passes import map_under_vmap
from jaxaclnn.core.reporting import report
from jaxaclnn.dispatch import Request, choose
from jaxaclnn.dispatch.partitioning import moved_along_rows
from jaxaclnn.errors import require
from jaxaclnn.moe import backends
from jaxaclnn.moe.problem import Combine, RowSum
from jaxaclnn.moe.xla.passes import row_sums
from jaxaclnn.moe.xla.tiles import default_tiles


@serializable
class Routing(NamedTuple):
    """One row for each choice, sorted by expert and then by token; dropped choices come last.

    Attributes:
        group_sizes: int32 [e], the rows of each expert.
        row_index: int32 [tokens * k], each row's token, or -1.
        routing_weights: float32 [tokens * k], each row's weight, or 0.
    """

    group_sizes: jax.Array
    row_index: jax.Array
    routing_weights: jax.Array | None


@names_symbolic_sizes
def route(
    expert_ids: ArrayInput, routing_weights: ArrayInput | None = None, *, num_experts: int
) -> Routing:
    """Sorts each token's choices of expert into the rows of a grouped matmul.

    Args:
        expert_ids: integers [tokens, k]. A choice outside [0, num_experts) is dropped: a negative
            one marks a padding token, and `checkify` reports one that is too large.
        routing_weights: floats [tokens, k], which stay differentiable.
        num_experts: static.

    Returns:
        A `Routing` of tokens * k rows, with the dropped choices last, past every group.

    Examples:
        >>> routing = jaxaclnn.route([[2, 0], [0, -1]], num_experts=3)
        >>> routing.group_sizes.tolist(), routing.row_index.tolist()
        ([2, 0, 1], [0, 1, 0, -1])
    """
    ids, weights = jax.tree.map(sharding.gathered, checked_choices(expert_ids, routing_weights))
    return _route(ids, weights, arguments.static_int("num_experts", num_experts, 1))


def checked_choices(
    expert_ids: Any, routing_weights: Any, tokens: int | None = None
) -> tuple[jax.Array, jax.Array | None]:
    """A router's choices and their weights, both [tokens, k]."""
    ids = jnp.asarray(arguments.indices("expert_ids", expert_ids))
    arguments.shape("expert_ids", ids, tokens=tokens, k=None)
    if routing_weights is None:
        return ids, None
    weights = arguments.factors("routing_weights", routing_weights)
    arguments.shape("routing_weights", weights, tokens=len(ids), k=ids.shape[1])
    return ids, weights


def reported_choices(ids: jax.Array, num_experts: int, ignored: Any = False) -> jax.Array:
    """`ids`, of which `checkify` reports any past the last expert."""
    message = f"expert_ids: expected ids below {num_experts}, the number of experts"
    return report(ids, (ids < num_experts) | ignored, message)


@names_symbolic_sizes
def gather_rows(
    x: ArrayInput, row_index: ArrayInput, *, implementation: backends.Implementation = None
) -> jax.Array:
    """Copies tokens [tokens, ...] of any type into rows [m, ...]: `x[row_index]`.

    An index outside [0, tokens) gives zeros, and `checkify` reports one that is too large. Unlike
    that of plain indexing, the gradient is summed in a fixed order on every platform. Only an
    NVIDIA GPU has a kernel for that sum; `implementation` is as in `grouped_matmul`, and any other
    back end means XLA.

    Examples:
        >>> jaxaclnn.gather_rows(jnp.array([5.0, 7.0]), [1, 0, 1, -1]).tolist()
        [7.0, 5.0, 7.0, 0.0]
    """
    x = arguments.data("x", x)
    require(x.ndim > 0, "x", "a scalar", "[tokens, ...]")
    index = arguments.indices("row_index", row_index)
    arguments.shape("row_index", index, m=None)
    return _gather_rows(backends.request("gather_rows", implementation), x, index)


@jax.jit(static_argnums=2)
def _route(ids: jax.Array, weights: jax.Array | None, num_experts: int) -> Routing:
    ids = reported_choices(ids, num_experts)
    experts = jnp.where((ids >= 0) & (ids < num_experts), ids, num_experts).ravel()
    order = sorting_order(experts)
    kept = experts[order] < num_experts
    sizes = jnp.zeros(num_experts, jnp.int32).at[experts].add(1, mode="drop")
    if weights is not None:
        weights = jnp.where(kept, weights.ravel().at[order].get(unique_indices=True), 0)
    return Routing(sizes, jnp.where(kept, order // ids.shape[1], -1), weights)


@jax.jit(static_argnums=0)
def _gather_rows(request: Request, x: jax.Array, row_index: jax.Array) -> jax.Array:
    row_index = report(row_index, row_index < len(x), f"row_index: expected rows below {len(x)}")
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    floats = functools.partial(_gather_floats, request.pinned(x), len(x))
    return moved_along_rows(floats if is_float else take_rows, x, row_index, row_index.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _gather_floats(request: Request, tokens: int, x: jax.Array, row_index: jax.Array) -> jax.Array:
    return take_rows(x, row_index)


def _gather_forward(request: Request, tokens: int, x: jax.Array, row_index: jax.Array) -> Any:
    return take_rows(x, row_index), row_index


def _gather_backward(
    request: Request, tokens: int, row_index: jax.Array, d_rows: jax.Array
) -> tuple[Any, None]:
    flat = d_rows.reshape(len(d_rows), math.prod(d_rows.shape[1:]))
    call = RowSum(flat, Combine(row_index, None, tokens))
    if backends.may_get_gpu_kernels(request) and 0 not in (tokens, flat.size):
        add_up = choose(replace(request, tiles=None), backends.ROW_SUMS, call).run
    else:
        assert request.chip is not None
        add_up = functools.partial(row_sums, tiles=default_tiles(request.chip))
    return map_under_vmap(add_up, call).reshape(tokens, *d_rows.shape[1:]), None


_gather_floats.defvjp(_gather_forward, _gather_backward)
