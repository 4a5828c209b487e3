"""Turns `implementation=` into a back end, or into the reason why not."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

import jax

from jaxaclnn.errors import require

Tiles = TypeVar("Tiles")

NAMES = (
    "reference",
    "xla",
    "pallas_tpu",
    "pallas_gpu",
    "pallas_tpu_interpret",
    "pallas_gpu_interpret",
    "ascend",
)

# Part of jit's cache key, so that `explain` also hears from functions that were traced before.
_listener = jax.make_user_context(None)


@dataclass(frozen=True)
class Choice:
    """The back end that one operator call gets, and why."""

    operator: str
    backend: str
    reason: str


def choose(operator: str, implementation: Any, backends: Collection[str]) -> str:
    """The name, among an operator's `backends`, that `implementation` stands for."""
    if implementation is None:
        name, reason = "xla", "the fastest back end that supports this call"
    else:
        name, reason = implementation, "requested"
        expected = f"None, this operator's tile configuration, or one of {', '.join(NAMES)}"
        require(isinstance(name, str) and name in NAMES, "implementation", repr(name), expected)
    if name not in backends:
        raise NotImplementedError(
            f"{operator} has no {name!r} back end; it has {' and '.join(map(repr, backends))}"
        )
    record(Choice(operator, name, reason))
    return name


def choose_tiled(
    operator: str, implementation: Any, backends: Collection[str], default_tiles: Tiles
) -> tuple[str, Tiles]:
    """Like `choose`, where a tile configuration may stand in for the name "xla"."""
    if isinstance(implementation, type(default_tiles)):
        return choose(operator, "xla", backends), implementation
    return choose(operator, implementation, backends), default_tiles


def record(choice: Choice) -> None:
    """Tells a surrounding `explain` about `choice`."""
    log = _listener.value
    if log is not None:
        log.choices.append(choice)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Choice]:
    """Says which back end each operator inside `function(*args, **kwargs)` gets, and why.

    The call is traced, not run. `function` may be an operator itself or a whole jitted model.
    Arguments may be `jax.ShapeDtypeStruct`s. Repeated choices are listed once.

    >>> q = jnp.ones((4, 2, 8))
    >>> [choice.backend for choice in jaxaclnn.explain(jaxaclnn.varlen_attention, q, q, q, [0, 4])]
    ['xla']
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
