"""Decides whether a quantized layer runs as one chain of GPU kernels, and runs it so."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxaclnn import dispatch
from jaxaclnn.core.transforms import forbid_gradient, map_under_vmap, vary
from jaxaclnn.dispatch import lowering, partitioning
from jaxaclnn.moe import backends
from jaxaclnn.moe.ampere import backend as ampere
from jaxaclnn.moe.gpu.geometry import quantizes_rows_of
from jaxaclnn.moe.hopper import backend as hopper
from jaxaclnn.moe.problem import Combine, Problem
from jaxaclnn.moe.weights import QuantizedWeights
from jaxaclnn.pallas import hardware


class Layer(NamedTuple):
    """Routed experts with `swiglu` between their matmuls."""

    x: jax.Array
    ids: jax.Array
    weights: jax.Array
    ups: tuple[Any, ...]
    down: Any


class Network(Protocol):
    def in_steps(self, layer: Layer) -> jax.Array: ...


class Plan(NamedTuple):
    is_hopper: bool  # or else of the other family
    up: Any  # tiles
    down: Any
    is_named: bool


def plan_for(implementation: backends.Implementation, layer: Layer) -> Plan | None:
    """None unless both matmuls get a GPU's kernel, and their rows suit its quantizer."""
    up, down, m = layer.ups[0], layer.down, layer.ids.size
    request = backends.request("grouped_matmul", implementation).pinned(layer)
    if not (
        backends.may_get_gpu_kernels(request)
        and all(isinstance(x, QuantizedWeights) for x in (up, down))
        and _layout_of(up) == _layout_of(layer.ups[-1])  # they share their rows and their tiles
        and all(isinstance(size, int) and size for size in (m, *up.shape, *down.shape))
        and up.shape[2] * len(layer.ups) == 2 * down.shape[1]
        and all(quantizes_rows_of(x.shape[1]) for x in (up, down))
        and not partitioning.is_needed(layer)
    ):
        return None
    unknown: Any = None
    first, second = (
        dispatch.choose(
            backends.request(operator, implementation).pinned(layer),
            backends.FORWARD,
            Problem(rows_for(weights, m), weights, unknown, combine=combine),
        )
        for operator, weights, combine in (
            ("grouped_matmul", up, None),
            ("grouped_matmul_finalize_routing", down, Combine(unknown, None, len(layer.x))),
        )
    )
    if first.backend is second.backend and first.backend in (hopper.FORWARD, ampere.FORWARD):
        return Plan(
            first.backend is hopper.FORWARD, first.tiles, second.tiles, request.name is not None
        )
    return None


def _layout_of(weights: Any) -> Any:
    parts, tree = jax.tree.flatten(weights)
    return tree, [part.shape for part in parts]


def rows_for(weights: QuantizedWeights, m: int) -> Any:
    """The shape and type of a matmul's rows."""
    return jax.ShapeDtypeStruct((m, weights.shape[1]), jnp.int8)


@jax.jit(static_argnums=(0, 1, 2))
def run(plan: Plan, network: Network, dtype: DTypeLike, layer: Layer) -> jax.Array:
    """[T, H]. A program that turns out unable to hold the kernels runs it in steps."""
    from jaxaclnn.layers.gpu import routed

    function: Any = functools.partial(routed, plan, dtype)
    if not plan.is_named:
        served = hardware.HOPPER if plan.is_hopper else replace(hardware.AMPERE, exportable=False)
        paths = lowering.Paths(served, lambda own: network.in_steps(own).astype(dtype), None)
        function = functools.partial(lowering.where_possible, paths, function)
    return map_under_vmap(function, vary(forbid_gradient("A layer with quantized weights", layer)))
