"""Tells a user which back end each call gets."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax

# Part of jit's cache key, so that `explain` also hears from functions that were traced before.
_listener = jax.make_user_context(None)
_remarks = jax.make_user_context(())


@dataclass(frozen=True)
class Choice:
    """The back end that one operator call gets, and why."""

    operator: str
    backend: str
    reason: str


def record(choice: Choice) -> None:
    """Tells a surrounding `explain` about `choice`."""
    log = _listener.value
    if log is not None:
        reason = "; ".join([choice.reason, *_remarks.value])
        log.choices.append(Choice(choice.operator, choice.backend, reason))


def is_explaining() -> bool:
    return _listener.value is not None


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

    log = _Log()
    with _listener(log):
        jax.eval_shape(call, traced)
    return list(dict.fromkeys(log.choices))


class _Log:
    def __init__(self) -> None:
        self.choices: list[Choice] = []
