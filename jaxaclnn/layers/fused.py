"""Decides whether a quantized layer runs as one chain of GPU kernels, and runs it so."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jax.typing import DTypeLike

from jaxaclnn import dispatch
from jaxaclnn.core.passes import map_under_vmap
from jaxaclnn.core.transforms import forbid_gradient, vary
from jaxaclnn.dispatch import Backend, Plan, Registry, Request, partitioning
from jaxaclnn.layers import sample
from jaxaclnn.layers.activations import swiglu
from jaxaclnn.layers.problem import Chain, ChainTiles, Layer
from jaxaclnn.moe import backends
from jaxaclnn.moe.ampere import backend as ampere
from jaxaclnn.moe.gpu.geometry import quantizes_rows_of
from jaxaclnn.moe.hopper import backend as hopper
from jaxaclnn.moe.low_rank import Weights, base_of, matrices_of
from jaxaclnn.moe.one_layer import CheckedLayer, fields_of
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Combine, Problem
from jaxaclnn.moe.quantizers import FLOAT_ACTIVATIONS

_FIELDS = frozenset(Layer._fields)


def _chain_of(matmul: Backend[Any]) -> Backend[Chain]:
    """The back end that chains a family's kernels."""
    hardware = matmul.hardware
    assert hardware is not None

    def load() -> Chain:
        from jaxaclnn.layers.gpu import routed
        from jaxaclnn.moe.ampere.family import FAMILY as AMPERE
        from jaxaclnn.moe.hopper.family import FAMILY as HOPPER

        return functools.partial(routed, HOPPER if matmul is hopper.FORWARD else AMPERE)

    return Backend(
        matmul.name,
        load,
        _FIELDS,
        replace(hardware, sample_tiles=lambda x: ChainTiles(*map(hardware.sample_tiles, x))),
        default_tiles=lambda chip, layer: ChainTiles(
            *(matmul.default_tiles(chip, problem) for problem in _matmuls_of(layer))
        ),
        exported_only_if_named=lambda *_: matmul is ampere.FORWARD,
        tile_size=lambda tiles: matmul.tile_size(tiles.up),
    )


def _in_steps(
    layer: Layer, dtype: DTypeLike, tiles: Any, adapters: Request | None = None
) -> jax.Array:
    from jaxaclnn.layers.feed_forward import FeedForward  # which imports this module

    return FeedForward(swiglu, layer.x.dtype, tiles or "xla").in_steps(layer).astype(dtype)


CHAIN = Registry[Chain](
    "the quantized expert layer",
    (
        _chain_of(hopper.FORWARD),
        _chain_of(ampere.FORWARD),
        Backend[Chain]("xla", lambda: _in_steps, _FIELDS),
    ),
    sample.CHAIN,
)


def plan_for(
    implementation: backends.Implementation, layer: Layer, dtype: DTypeLike
) -> Plan | None:
    """None unless both matmuls get a GPU's kernel, and their rows suit its quantizer.

    Adapters have no say, so that one whose `b` is zero leaves the base's result as it is.
    """
    layer = layer._replace(ups=tuple(map(base_of, layer.ups)), down=base_of(layer.down))
    up, down, m = layer.ups[0], layer.down, layer.ids.size
    request = backends.request("grouped_matmul", implementation).pinned(layer)
    if not (
        backends.may_get_gpu_kernels(request)
        and all(isinstance(x, Packed) and x.has_integers for x in map(matrices_of, (up, down)))
        and _layout_of(up) == _layout_of(layer.ups[-1])  # they share their rows and their tiles
        and all(isinstance(size, int) and size for size in (m, *up.shape, *down.shape))
        and up.shape[2] * len(layer.ups) == 2 * down.shape[1]
        and all(quantizes_rows_of(x.shape[1]) for x in (up, down))
        and not partitioning.is_needed(layer)
    ):
        return None
    operators = "grouped_matmul", "grouped_matmul_finalize_routing"
    first, second = (
        dispatch.choose(replace(request, operator=operator), backends.FORWARD, problem)
        for operator, problem in zip(operators, _matmuls_of(layer), strict=True)
    )
    if first.backend is not second.backend or first.backend not in (hopper.FORWARD, ampere.FORWARD):
        return None
    if request.name is None:
        request = replace(request, operator="expert_layer")
        plan = dispatch.choose(request, CHAIN, layer, dtype=jnp.dtype(dtype))
        return None if plan.backend is CHAIN.portable else plan
    chain = CHAIN.named(first.backend.name)
    assert chain is not None
    return Plan(request, chain, ChainTiles(first.tiles, second.tiles))


def _layout_of(weights: Any) -> Any:
    parts, tree = jax.tree.flatten(matrices_of(weights))
    return tree, [part.shape[-3:] for part in parts]


def _matmuls_of(layer: Layer) -> tuple[Problem, Problem]:
    """As they would be run in steps."""
    m, up = layer.ids.size, layer.ups[0]
    offsets: Any = ShapeDtypeStruct((up.shape[0] + 1,), jnp.int32)
    index: Any = ShapeDtypeStruct((m,), jnp.int32)
    factors: Any = ShapeDtypeStruct((m,), jnp.float32)
    combine = Combine(index, factors, len(layer.x))

    def problem(weights: Any, combine: Combine | None) -> Problem:
        is_stacked = isinstance(weights, CheckedLayer)
        own = jax.eval_shape(fields_of, weights) if is_stacked else fields_of(weights)
        return Problem(
            rows_for(weights, m), offsets=offsets, x_scale=factors, combine=combine, **own
        )

    return problem(up, None), problem(layer.down, combine)


def rows_for(weights: Weights, m: int) -> Any:
    """The shape and type of a matmul's rows."""
    return ShapeDtypeStruct((m, weights.shape[1]), jnp.int8)


@jax.jit(static_argnums=(0, 1))
def run(plan: Plan, dtype: DTypeLike, layer: Layer) -> jax.Array:
    """[T, H]. A program that turns out unable to hold the kernels runs it in steps."""
    layer = vary(forbid_gradient("A layer with int8 activations", layer, FLOAT_ACTIVATIONS))
    return map_under_vmap(functools.partial(plan.run, dtype=dtype, adapters=plan.request), layer)
