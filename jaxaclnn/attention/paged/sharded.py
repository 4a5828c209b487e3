"""Runs a paged call, with each device's key heads by themselves if a mesh splits them."""

import dataclasses
from typing import Any

import jax
from jax import ShapeDtypeStruct

from jaxaclnn import dispatch
from jaxaclnn.attention.paged import backends
from jaxaclnn.attention.paged.problem import Paging, Write
from jaxaclnn.attention.problem import Operands, Problem, Result, result_shapes
from jaxaclnn.core import sharding
from jaxaclnn.core.passes import map_under_vmap
from jaxaclnn.core.transforms import vary
from jaxaclnn.dispatch import partitioning

_HEADS: Any = ". heads"


def forward(
    request: dispatch.Request, problem: Problem, operands: Operands, paging: Paging
) -> Result:
    def on_shard(shard: Any, problem: Problem, arrays: Operands, paging: Paging) -> Result:
        plan = dispatch.choose(request, backends.FORWARD, problem, arrays, paging)
        return map_under_vmap(plan.run, *vary((problem, arrays, paging)))

    if not partitioning.is_needed(operands, request.split):
        return on_shard(None, problem, operands, paging)
    scales: dict[str, Any] = dict.fromkeys(("key_scale", "value_scale"), "heads")
    dimensions = {
        "arrays": Operands._make((_HEADS, _HEADS, _HEADS, "", _HEADS, "heads")),
        "paging": dataclasses.replace(jax.tree.map(lambda _: "", paging), **scales),
    }
    return partitioning.over_devices(
        on_shard,
        {"problem": problem, "arrays": operands, "paging": paging},
        dimensions,
        result_shapes(operands),
        _HEADS,
        {"heads": operands.key.shape[1]},
        request.split,
    )


def write(request: dispatch.Request, whole: Write) -> jax.Array:
    def on_shard(shard: Any, write: Write) -> jax.Array:
        return map_under_vmap(dispatch.choose(request, backends.WRITE, write).run, vary(write))

    if not partitioning.is_needed(whole, request.split):
        return on_shard(None, whole)
    dimensions: Any = ". " * (whole.pages.ndim - 2) + "heads", _HEADS, ""
    pages = partitioning.over_devices(
        on_shard,
        {"write": whole},
        {"write": Write(*dimensions)},
        ShapeDtypeStruct(whole.pages.shape, whole.pages.dtype),
        dimensions[0],
        {"heads": whole.pages.shape[-2]},
        request.split,
    )
    return sharding.like(whole.pages, pages)
