"""Runs one device's code on each device's share of arrays that a mesh splits.

That is a `shard_map` where the split is known while tracing, and otherwise left to XLA. Either
stands inside a primitive, because `vmap` may bring one more split axis, which needs a new trace.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxaclnn.core import compat, sharding
from jaxaclnn.core.batching import Call, to_front
from jaxaclnn.core.transforms import is_perturbed, values_and_marks, vary, varying_axes
from jaxaclnn.dispatch import automatic, chips
from jaxaclnn.dispatch.explanation import remarked
from jaxaclnn.dispatch.layouts import Layout, NamedAxes, Shard

_over_devices = Call("jaxaclnn_over_devices")


def is_needed(arrays: Any, named: NamedAxes | None = None) -> bool:
    """Whether a call on `arrays` has to go through `over_devices`."""
    if sharding.on_shard.value:
        return False
    if named is not None or sharding.is_explicit(arrays):
        return bool(sharding.mesh_of(arrays).explicit_axes or sharding.mesh_of(arrays).auto_axes)
    return sharding.is_automatic(arrays) and chips.traced_for(arrays).is_partitioned_by_callback


def over_devices(
    function: Callable[..., Any],
    arrays: Mapping[str, Any],
    dimensions: Mapping[str, Any],
    result: Any,
    result_dimensions: Any,
    units: Mapping[str, int],
    named: NamedAxes | None = None,
    *,
    differentiable: bool = False,
) -> Any:
    """`function(shard, **arrays)` on each device.

    Args:
        dimensions: as in `Layout`, for some of `arrays`; one string serves a whole tree.
        result: a tree of the whole results' `ShapeDtypeStruct`s.
        differentiable: add a gradient rule that keeps only the inputs. It suits a function that is
            linear in each of them, since it then computes nothing twice.
    """
    paths, tree = jax.tree.flatten_with_path(dict(arrays))
    shapes, result_tree = jax.tree.flatten(result)

    def flat(shard: Shard, *leaves: Any) -> list[jax.Array]:
        with sharding.on_shard(True):
            return jax.tree.leaves(function(shard, **jax.tree.unflatten(tree, leaves)))

    listed = {name: dimensions.get(name, "") for name in arrays}
    layout = Layout(
        flat,
        [jax.tree_util.keystr(path[-1:], simple=True) for path, _ in paths],
        _for_each_leaf(listed, dict(arrays)),
        list(
            zip(_for_each_leaf(result_dimensions, result), (x.shape for x in shapes), strict=True)
        ),
        units,
        named,
    )
    leaves = vary([jnp.asarray(leaf) for _, leaf in paths])
    return jax.tree.unflatten(result_tree, (_linear if differentiable else _bind)(layout, leaves))


def moved_along_rows(
    function: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    index: jax.Array,
    rows: tuple[int, ...],
    leading: int = 1,
) -> jax.Array:
    """`function(x, index)`, which turns the `leading` axes of `x` into axes of the shape `rows`.

    On explicit mesh axes, any row may be needed anywhere, so only the other axes stay split.
    """
    if not sharding.is_explicit((x, index)) or sharding.on_shard.value or 0 in (x.size, *rows):
        return function(*vary((x, index)))
    units = {f"axis{place}": size for place, size in enumerate(x.shape[leading:])}
    return over_devices(
        lambda shard, x, index: function(x, index),
        {"x": x, "index": index},
        {"x": ". " * leading + " ".join(units)},
        jax.ShapeDtypeStruct((*rows, *units.values()), x.dtype),
        ". " * len(rows) + " ".join(units),
        units,
        differentiable=True,
    )


def _for_each_leaf(prefix: Any, tree: Any) -> list[str]:
    spread = jax.tree.map(lambda own, part: jax.tree.map(lambda _: own, part), prefix, tree)
    return jax.tree.leaves(spread)


def _bind(layout: Layout, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    if layout.named is not None or sharding.is_explicit(arrays):
        program = whole = jax.make_jaxpr(functools.partial(_mapped, layout))(*arrays)
    else:
        split = " and ".join(name for name in layout.units if not name.startswith("examples"))
        with remarked(f"XLA may split it by {split}, and gathers whatever is split otherwise"):
            unsplit = functools.partial(layout.run, Shard({}, None))
            program = whole = jax.make_jaxpr(unsplit)(*arrays)
        if not whole.effects:
            partitioned = functools.partial(automatic.partitioned, layout, whole)
            program = jax.make_jaxpr(partitioned)(*arrays)
    if program.effects:  # an interpreter's, which have to stay in the caller's program
        return core.jaxpr_as_fun(program)(*arrays)
    return _over_devices.bind(*arrays, program=program, whole=whole, layout=layout)


def _mapped(layout: Layout, *arrays: jax.Array) -> list[jax.Array]:
    mesh, given = sharding.mesh_of(arrays), list(map(sharding.spec_of, arrays))
    shard = layout.shard(mesh, given)
    inputs, results = layout.specs(shard, arrays)
    splitting = frozenset(axis for axes in shard.axes.values() for axis in axes)

    def on_shard(*own: jax.Array) -> list[jax.Array]:
        return layout.run(shard, *vary(own, varying_axes(own) | splitting))

    lost = (
        name
        for name, x, before, after in zip(layout.names, arrays, given, inputs, strict=True)
        if x.ndim > 1 and sharding.gathers(mesh, before, after)
    )
    gathered = " and ".join(dict.fromkeys(lost))
    axes = {*mesh.explicit_axes, *(() if layout.named is None else mesh.auto_axes)}
    with remarked(gathered and f"it gathers {gathered}"):
        return sharding.on_each_shard(on_shard, arrays, tuple(inputs), results, axes)


def _forward(layout: Layout, primals: Any) -> Any:
    arrays, marks = values_and_marks(primals)
    return _bind(layout, arrays), (arrays, marks)


def _backward(layout: Layout, residuals: Any, cotangents: Any) -> tuple[list[Any]]:
    arrays, marks = residuals
    moving = [i for i, mark in enumerate(marks) if is_perturbed(mark)]
    cotangents = [ad.zeros_like_aval(x.aval) if type(x) is SymbolicZero else x for x in cotangents]

    def pull_back(shard: Shard, *own: jax.Array) -> Any:
        def function(*some: jax.Array) -> Any:
            given = dict(zip(moving, some, strict=True))
            return layout.function(shard, *(given.get(i, own[i]) for i in range(len(arrays))))

        with sharding.on_shard(True):
            return jax.vjp(function, *(own[i] for i in moving))[1](list(own[len(arrays) :]))

    transposed = dataclasses.replace(
        layout,
        function=pull_back,
        names=[*layout.names, *["the cotangent"] * len(cotangents)],
        inputs=[*layout.inputs, *(dimensions for dimensions, _ in layout.results)],
        results=[(layout.inputs[i], arrays[i].shape) for i in moving],
    )
    found = dict(zip(moving, _bind(transposed, [*arrays, *cotangents]), strict=True))
    return ([sharding.like(x, found[i]) if i in found else None for i, x in enumerate(arrays)],)


_linear = jax.custom_vjp(_bind, nondiff_argnums=(0,))
_linear.defvjp(_forward, _backward, symbolic_zeros=True)


def _batch(arrays: Any, axes: Any, *, layout: Layout, **_: Any) -> Any:
    moved, batched = to_front(arrays, axes)
    results = _bind(layout.vmapped(batched, moved[batched.index(True)].shape[0]), moved)
    return results, [0] * len(results)


def _jvp(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "A call that a mesh splits has no derivative of its gradient: call it inside jax.shard_map"
    )


def _lower(context: Any, *operands: Any, program: Any, whole: Any, layout: Layout) -> Any:
    lowered = compat.program_of(context)
    asks_xla = lowered.takes_callbacks and automatic.PLATFORMS.issuperset(lowered.platforms)
    return mlir.lower_fun(core.jaxpr_as_fun(program if asks_xla else whole))(context, *operands)


@_over_devices.def_impl
def _run(*arrays: Any, program: Any, **_: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(core.jaxpr_as_fun(program))(*arrays)


_over_devices.def_abstract_eval(lambda *_, program, **__: program.out_avals)
mlir.register_lowering(_over_devices, _lower)
batching.primitive_batchers[_over_devices] = _batch
ad.primitive_jvps[_over_devices] = _jvp
