"""Lets `flax.serialization` store our types, without importing Flax."""

import sys
from typing import Any

from jaxaclnn.errors import require


class KnownToFlax:
    """A dataclass that registers itself when one is made or unpickled while Flax is loaded."""

    def __post_init__(self) -> None:
        flax = sys.modules.get("flax.serialization")
        if flax and not flax.is_serializable(type(self)):
            flax.register_serialization_state(type(self), lambda x: dict(vars(x)), _restored)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()


def _restored(target: Any, state: Any) -> Any:
    """Every field comes from the state, so offsets that the target lacks are kept."""
    kind, fields = type(target), sorted(vars(target))
    got = sorted(state) if isinstance(state, dict) else type(state).__name__
    require(got == fields, "state", got, f"{fields}, the fields of the target's {kind.__name__}")
    return kind(**state)
