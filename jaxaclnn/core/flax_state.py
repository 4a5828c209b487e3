"""Lets `flax.serialization` store our types, without importing Flax."""

import sys
from typing import Any

from jaxaclnn.errors import require


class KnownToFlax:
    """A dataclass that registers itself when one is made or unpickled while Flax is loaded."""

    def __post_init__(self) -> None:
        flax = sys.modules.get("flax.serialization")
        if flax and not flax.is_serializable(type(self)):
            flax.register_serialization_state(type(self), _state, _restored)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()


def _state(x: Any) -> dict[str, Any]:
    return {name: _state(v) if isinstance(v, KnownToFlax) else v for name, v in vars(x).items()}


def _restored(target: Any, state: Any) -> Any:
    """Every field comes from the state, so offsets that the target lacks are kept."""
    kind, fields = type(target), sorted(vars(target))
    got = sorted(state) if isinstance(state, dict) else type(state).__name__
    require(got == fields, "state", got, f"{fields}, the fields of the target's {kind.__name__}")
    nested = {name: x for name, x in vars(target).items() if isinstance(x, KnownToFlax)}
    return kind(**state | {name: _restored(x, state[name]) for name, x in nested.items()})
