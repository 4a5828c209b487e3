"""Tells a user which back end each call gets.

A choice is an operation without effect in the traced program, so `jit`'s caches keep it too.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from jaxaclnn.core import compat

# Part of jit's cache key, so that only `explain` gets programs that hold their choices.
_explaining = jax.make_user_context(False)
_remarks = jax.make_user_context(())
_chosen = core.Primitive("jaxaclnn_chosen")
_chosen.multiple_results = True


@dataclass(frozen=True)
class Choice:
    """The back end that one operator call gets, and why."""

    operator: str
    backend: str
    reason: str


def record(choice: Choice) -> None:
    """Tells a surrounding `explain` about `choice`."""
    if is_explaining():
        reason = "; ".join([choice.reason, *_remarks.value])
        _chosen.bind(choice=Choice(choice.operator, choice.backend, reason))


def is_explaining() -> bool:
    return _explaining.value


def remarked(remark: str) -> AbstractContextManager[Any]:
    """Adds `remark`, unless it is empty, to the reason of each choice that is made inside."""
    heard = remark and is_explaining() and remark not in _remarks.value
    return _remarks((*_remarks.value, remark)) if heard else nullcontext()


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Choice]:
    """Says which back end each operator inside `function(*args, **kwargs)` gets, and why.

    The call is traced, not run. `function` may be an operator itself or a whole jitted model.
    Arguments may be `jax.ShapeDtypeStruct`s. Repeated choices are listed once.

    Examples:
        >>> q = jnp.ones((4, 2, 8))
        >>> jaxaclnn.explain(jaxaclnn.varlen_attention, q, q, q, [0, 4], implementation="xla")
        [Choice(operator='varlen_attention', backend='xla', reason='requested')]
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    traced = {
        place: leaf
        for place, leaf in enumerate(leaves)
        if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
    }

    def call(arrays: dict[int, Any]) -> None:
        merged = [arrays.get(place, leaf) for place, leaf in enumerate(leaves)]
        positional, named = jax.tree.unflatten(tree, merged)
        function(*positional, **named)

    compat.keep_though_unused(_chosen)
    with _explaining(True):
        program = jax.make_jaxpr(call)(traced)
    return list(dict.fromkeys(_choices_in(program, set())))


def _choices_in(program: Any, visited: set[int]) -> Iterator[Choice]:
    if id(program) in visited:
        return
    visited.add(id(program))
    for equation in program.eqns:
        for value in equation.params.values():
            for part in value if isinstance(value, tuple | list) else (value,):
                if isinstance(part, Choice):
                    yield part
                elif hasattr(part, "eqns"):
                    yield from _choices_in(part, visited)


_chosen.def_impl(lambda choice: [])
_chosen.def_abstract_eval(lambda choice: [])
mlir.register_lowering(_chosen, lambda context, choice: [])
