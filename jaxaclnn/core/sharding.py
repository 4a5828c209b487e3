"""What tracing shows of a mesh and of how arrays are split over it, and `shard_map` over that."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax import P, lax

from jaxaclnn.core import compat
from jaxaclnn.errors import invalid, missing

on_shard = jax.make_user_context(False)  # the code being traced sees only one device's share


def meshes_of(tree: Any) -> list[Any]:
    """The abstract mesh that is set, then those of the arrays in `tree`; any may be empty."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    return [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]


def mesh_of(tree: Any) -> Any:
    """The first of `meshes_of` that has axes, if there is one."""
    meshes = meshes_of(tree)
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def is_explicit(tree: Any) -> bool:
    return bool(mesh_of(tree).explicit_axes)


def is_automatic(tree: Any) -> bool:
    """Whether there are several devices, and XLA alone decides how to split arrays over them."""
    mesh = mesh_of(tree)
    return mesh.size > 1 and len(mesh.auto_axes) == len(mesh.axis_names)


def spec_of(x: Any) -> tuple[Any, ...]:
    """For each axis of `x`, the explicit mesh axes that it is split over, or None."""
    spec = tuple(jax.typeof(x).sharding.spec) if isinstance(x, jax.Array) else ()
    return spec + (None,) * (x.ndim - len(spec))


def axes_in(entry: Any) -> tuple[Any, ...]:
    """The mesh axes in one entry of a spec."""
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def shards(tree: Any, axes: Any) -> int:
    """Into how many parts an entry of a spec splits an axis."""
    return math.prod(mesh_of(tree).shape[name] for name in axes_in(axes))


def gathers(mesh: Any, before: Any, after: Any) -> bool:
    """Whether going from one spec to the other leaves more of an axis on each device."""

    def parts(entry: Any) -> int:
        return math.prod(mesh.shape[name] for name in axes_in(entry))

    return any(parts(old) > parts(new) for old, new in itertools.zip_longest(before, after))


def only(axes: Collection[Any], spec: Sequence[Any]) -> P:
    """`spec` without any other mesh axis."""
    return P(*(tuple(x for x in axes_in(entry) if x in axes) or None for entry in spec))


def reshard(tree: Any, specs: Any, beside: Any = None) -> Any:
    """Costs nothing where an array has its spec already, or is only being cut further.

    The mesh may show only in the arrays `beside` it.
    """
    mesh = _with_devices((tree, beside))
    return jax.reshard(tree, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs))


def _with_devices(tree: Any) -> Any:
    """`mesh_of(tree)`. An eager call outside `jax.set_mesh` has its devices only in its arrays."""
    mesh, leaves = mesh_of(tree), jax.tree.leaves(tree)
    arrays = (x for x in leaves if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer))
    placed = (x.sharding.mesh for x in arrays if isinstance(x.sharding, jax.NamedSharding))
    return next((own for own in placed if own.abstract_mesh == mesh), mesh)


def gathered(x: Any) -> Any:
    """`x` whole on each device. Older XLA miscounts a scatter with unevenly split indices."""
    if isinstance(x, jax.core.Tracer) and is_automatic(x) and not on_shard.value:
        return lax.with_sharding_constraint(x, jax.NamedSharding(mesh_of(x), P()))
    return reshard(x, P()) if any(spec_of(x)) else x


def like(model: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, with its axes split as the first ones of `model` are."""
    spec = spec_of(model)[: x.ndim]
    return x if spec == spec_of(x) else reshard(x, P(*spec), model)


def rows_like(model: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, with its first axis alone split as that of `model` is."""
    spec = spec_of(model)[:1] + (None,) * (x.ndim - 1)
    return x if spec == spec_of(x) else reshard(x, P(*spec), model)


def merged(x: Any, leading: int) -> Any:
    """`x` with its `leading` axes as one, which is split over all their mesh axes."""
    shape, spec = (math.prod(x.shape[:leading]), *x.shape[leading:]), spec_of(x)
    if not any(spec):
        return x.reshape(shape)
    first = tuple(axis for entry in spec[:leading] for axis in axes_in(entry)) or None
    return x.reshape(shape, out_sharding=jax.NamedSharding(mesh_of(x), P(first, *spec[leading:])))


def unmerged(x: jax.Array, model: jax.Array, leading: int) -> jax.Array:
    """Undoes `merged(model, leading)` for `x`, which has as many rows."""
    shape, rest = (*model.shape[:leading], *x.shape[1:]), spec_of(x)[1:]
    if not any(spec_of(x)):
        return x.reshape(shape)
    spec = P(*spec_of(model)[:leading], *rest)
    return x.reshape(shape, out_sharding=jax.NamedSharding(mesh_of(x), spec))


def on_each_shard(
    function: Callable[..., Any], arrays: Any, specs: Any, out_specs: Any, axes: Collection[Any]
) -> Any:
    """`function(*arrays)` under a `shard_map` over `axes`. `specs` may name others too."""
    mesh, manual = mesh_of(arrays), set(axes) - compat.vmapped_mesh_axes()
    if not manual:
        return function(*arrays)
    if mesh.explicit_axes:
        typed = jax.tree.map(functools.partial(only, mesh.explicit_axes), specs)
        arrays = reshard(arrays, typed)
    specs = jax.tree.map(functools.partial(only, manual), specs)
    return jax.shard_map(
        function, mesh=mesh, in_specs=specs, out_specs=out_specs, axis_names=manual
    )(*arrays)


def world_size(name: str, axis_name: Any) -> int:
    """The number of ranks along a `shard_map` axis."""
    expected = "the name of a mesh axis of the surrounding jax.shard_map"
    if axis_name is None:
        raise missing(name, expected)
    mesh = jax.sharding.get_abstract_mesh()
    manual = mesh.manual_axes
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    if not names or any(one not in manual for one in names):
        raise invalid(name, repr(axis_name), f"{expected}, which has {list(manual) or 'none'}")
    # `ppermute` numbers the ranks in the mesh's order, and `axis_index` in the order given.
    ordered = tuple(sorted(names, key=mesh.axis_names.index))
    if names != ordered:
        raise invalid(name, repr(axis_name), f"the axes in the mesh's order, {ordered}")
    return lax.axis_size(axis_name)
