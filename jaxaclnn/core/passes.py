"""Runs a pass of an operator, whose loops have traced trip counts, under any transformation.

Batching such a loop makes every step select over its whole carry, which is quadratic when the
carry is the output, and none can be transposed. `jax.custom_batching` would see to the first, but
it fails under `jax.hessian`.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
from jax.extend import core
from jax.interpreters import ad, batching

from jaxaclnn.core.batching import for_each_example, inlined, jvp_by_some, to_front

Tree = TypeVar("Tree")

_mapped = inlined("jaxaclnn_mapped")


def map_under_vmap(function: Callable[..., Tree], *operands: Any) -> Tree:
    """Calls `function`, which `vmap` will run once for each example."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*operands)
    leaves = jax.tree.leaves(operands)
    if any(isinstance(x, jax.core.Tracer) for x in traced.consts):
        leaves, traced = [*traced.consts, *leaves], _opened(traced)
    results = _mapped.bind(*leaves, program=traced)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _opened(traced: Any) -> Any:
    """The same program, with what it closes over as its first arguments."""
    count, constants = len(traced.consts), map(jax.typeof, traced.consts)
    return jax.make_jaxpr(lambda *xs: jax.core.eval_jaxpr(traced.jaxpr, xs[:count], *xs[count:]))(
        *constants, *traced.in_avals
    )


def _batch(arrays: Any, axes: Any, *, program: Any) -> Any:
    moved, batched = to_front(arrays, axes)
    results = for_each_example(functools.partial(_mapped.bind, program=program), batched, moved)
    return results, [0] * len(results)


def _jvp(arrays: Any, tangents: Any, *, program: Any) -> Any:
    """The tangents get a pass of their own, which reverse mode then tries to transpose."""
    moving = [None if type(x) is ad.Zero else x for x in tangents]

    def push(arrays: Any, moving: Any) -> Any:
        return jvp_by_some(core.jaxpr_as_fun(program), arrays, moving)[1]

    return _mapped.bind(*arrays, program=program), map_under_vmap(push, arrays, moving)


def _transpose(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "jaxaclnn's operators have no reverse-mode derivative of their gradients: take the second "
        "derivative in forward mode, with jax.jvp or jax.hessian"
    )


batching.primitive_batchers[_mapped] = _batch
ad.primitive_jvps[_mapped] = _jvp
ad.primitive_transposes[_mapped] = _transpose
