"""Rules for `vmap` that come before the gradient rule.

`vmap` of a `custom_vjp` stacks every example's gradient of a shared argument and only then sums
them. `jax.custom_batching` could prevent that, but nothing inside it can be differentiated.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxaclnn.core import sharding

# Takes the function on a flat list of arrays, which of them are batched along their first axis, and
# the arrays. It gives a list of batched results.
Rule = Callable[[Callable[..., Any], Sequence[bool], Sequence[jax.Array]], Sequence[jax.Array]]


class Call(core.Primitive):
    """A primitive that holds programs."""

    multiple_results = True

    def is_high(self, *_: Any, **__: Any) -> bool:
        """Whatever JAX must rewrite in them, it does when they are traced again to be lowered."""
        return False


def inlined(name: str) -> Call:
    """A primitive that runs, and is lowered, as its parameter `program`."""

    def run(*arrays: Any, program: Any, **_: Any) -> Any:
        return core.jaxpr_as_fun(program)(*arrays)

    call = Call(name)
    call.def_impl(run)
    call.def_effectful_abstract_eval(lambda *_, program, **__: (program.out_avals, program.effects))
    mlir.register_lowering(call, mlir.lower_fun(run))
    return call


_batched = inlined("jaxaclnn_batched")


def for_each_example(
    function: Callable[..., Any], batched: Sequence[bool], arrays: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    """`lax.map` over the `batched` arrays. Every example gets the others whole."""

    def example(own: list[Any]) -> Any:
        return function(*(whole if x is None else x for x, whole in zip(own, arrays, strict=True)))

    return lax.map(example, [x if own else None for x, own in zip(arrays, batched, strict=True)])


def one_after_another(
    function: Callable[..., Any], batched: Sequence[bool], arrays: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    """A loop, whose transpose sums the gradients of shared arrays as it goes, in float32."""
    wide = [  # floats of one byte are the scales of quantized weights, which have no gradient
        x.astype(jnp.float32) if not own and _is_float(x) and x.itemsize == 2 else None
        for x, own in zip(arrays, batched, strict=True)
    ]

    def example(*own: jax.Array) -> Any:
        pairs = zip(own, wide, strict=True)
        return function(*(x if y is None else _tangent_from(y, x) for x, y in pairs))

    return for_each_example(example, batched, arrays)


def with_rule(rule: Rule, function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`. `vmap` follows `rule` if its examples share a float array."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*operands)
    leaves = jax.tree.leaves(operands)
    # Any effect but a collective over devices is an interpreter's, or names an axis of `vmap`.
    device_axes = jax.sharding.get_abstract_mesh().manual_axes
    if any(getattr(effect, "name", None) not in device_axes for effect in traced.effects):
        results = core.jaxpr_as_fun(traced)(*leaves)
    else:
        results = _batched.bind(*leaves, program=traced, rule=rule)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def to_front(arrays: Sequence[Any], axes: Sequence[Any]) -> tuple[list[jax.Array], list[bool]]:
    """A batching rule's arrays with their examples along axis 0, and which of them have any."""
    moved = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(arrays, axes, strict=True)]
    return moved, [axis is not None for axis in axes]


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _tangent_from(wide: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, whose gradient goes to its copy `wide`. That copy itself is never computed."""
    return _first(lax.stop_gradient(x), wide)


@jax.custom_jvp
def _first(x: jax.Array, wide: jax.Array) -> jax.Array:
    return x


_first.defjvps(None, lambda tangent, out, *_: tangent.astype(out.dtype))


def _batch(arrays: Any, axes: Any, *, program: Any, rule: Rule) -> Any:
    shares = any(axis is None and _is_float(x) for x, axis in zip(arrays, axes, strict=True))
    moved, batched = to_front(arrays, axes)
    first = moved[batched.index(True)]
    examples, parts = first.shape[0], _parts(first)
    in_axes = tuple(0 if own else None for own in batched)

    def follow_rule(*arrays: jax.Array) -> Any:
        return rule(functools.partial(_batched.bind, program=program, rule=rule), batched, arrays)

    if not shares or (parts > 1 and parts == examples):
        results = jax.vmap(core.jaxpr_as_fun(program), in_axes)(*moved)
    elif parts == 1:
        results = follow_rule(*moved)
    else:  # a loop over a split axis would gather it, so each device gets a loop of its own
        grouped = (
            x.reshape(parts, examples // parts, *x.shape[1:]) if own else x
            for x, own in zip(moved, batched, strict=True)
        )
        results = [
            x.reshape(examples, *x.shape[2:]) for x in jax.vmap(follow_rule, in_axes)(*grouped)
        ]
    return results, [0] * len(results)


def _parts(x: jax.Array) -> int:
    """Into how many parts a mesh splits the first axis, or on automatic axes might."""
    if sharding.is_automatic(x) and isinstance(x.shape[0], int):
        return math.gcd(x.shape[0], sharding.mesh_of(x).size)
    return sharding.shards(x, sharding.spec_of(x)[0])


def _jvp(arrays: Any, tangents: Any, *, program: Any, rule: Rule) -> Any:
    return jvp_by_some(core.jaxpr_as_fun(program), arrays, tangents)


def jvp_by_some(whole: Callable[..., Any], arrays: Any, tangents: Any) -> Any:
    """A primitive's JVP rule from a function that it equals: `jax.jvp`, less the symbolic zeros."""
    moving = [place for place, x in enumerate(tangents) if x is not None and type(x) is not ad.Zero]

    def function(*some: jax.Array) -> Any:
        given = dict(zip(moving, some, strict=True))
        return whole(*(given.get(*each) for each in enumerate(arrays)))

    return jax.jvp(function, [arrays[i] for i in moving], [tangents[i] for i in moving])


batching.primitive_batchers[_batched] = _batch
ad.primitive_jvps[_batched] = _jvp
