"""Runs an operator on each device's share of arrays that are sharded over explicit mesh axes."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import P, lax

from jaxaclnn.errors import invalid, missing


def mesh_of(tree: Any) -> Any:
    """The abstract mesh that is set, or else that of an array in `tree`; it may be empty."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def is_explicit(tree: Any) -> bool:
    return bool(mesh_of(tree).explicit_axes)


def spec_of(x: Any) -> tuple[Any, ...]:
    """For each axis of `x`, the explicit mesh axes that it is split over, or None."""
    spec = tuple(jax.typeof(x).sharding.spec) if isinstance(x, jax.Array) else ()
    return spec + (None,) * (x.ndim - len(spec))


def shards(tree: Any, axes: Any) -> int:
    """Into how many parts an entry of a spec splits an axis."""
    names = () if axes is None else axes if isinstance(axes, tuple) else (axes,)
    return math.prod(mesh_of(tree).shape[name] for name in names)


def replicated(tree: Any) -> Any:
    """Specs for every array of `tree`, with no axis split."""
    return jax.tree.map(lambda _: P(), tree)


def reshard(tree: Any, specs: Any, mesh: Any) -> Any:
    """Costs nothing where an array has its spec already, or is only being cut further."""
    return jax.reshard(tree, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs))


def gathered(x: jax.Array) -> jax.Array:
    return reshard(x, P(), mesh_of(x)) if any(spec_of(x)) else x


def on_each_shard(function: Callable[..., Any], arrays: Any, specs: Any, out_specs: Any) -> Any:
    """`function(*arrays)` under a `shard_map` over all explicit axes."""
    mesh = mesh_of(arrays)
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=specs, out_specs=out_specs, axis_names={*mesh.explicit_axes}
    )
    return mapped(*reshard(arrays, specs, mesh))


def world_size(name: str, axis_name: Any) -> int:
    """The number of ranks along a `shard_map` axis."""
    expected = "the name of a mesh axis of the surrounding jax.shard_map"
    if axis_name is None:
        raise missing(name, expected)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    if not names or any(one not in manual for one in names):
        raise invalid(name, repr(axis_name), f"{expected}, which has {list(manual) or 'none'}")
    return lax.axis_size(axis_name)
