"""A checkpoint's config.json, read as transformers reads it, and what a family says of it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jaxaclnn.models.files import FETCH_AGAIN, ModelError
from jaxaclnn.models.model import Config

_EACH_EXPERT = tuple(f"mlp.experts.{{}}.{x}_proj" for x in ("gate", "up", "down"))


@dataclass(frozen=True)
class Settings:
    """The entries of a file, each checked as it is read."""

    path: Path
    entries: dict[str, Any]

    def get(self, name: str) -> Any:
        return self.entries.get(name)

    def size(self, name: str, least: int = 1, most: int = 2**31 - 1) -> int:
        self.require(type(self.get(name)) is int and least <= self.get(name) <= most, name)
        return self.get(name)

    def number(self, name: str) -> float:
        """Positive, and well within float32."""
        value = self.get(name)
        self.require(type(value) in (int, float) and 1e-30 < value < 1e30, name)
        return float(value)

    def flag(self, name: str) -> bool:
        self.require(isinstance(self.get(name), bool | None), name)
        return bool(self.get(name))

    def size_or(self, name: str, otherwise: int) -> int:
        return otherwise if self.get(name) is None else self.size(name)

    def number_or(self, name: str, otherwise: Any) -> Any:
        return otherwise if self.get(name) is None else self.number(name)

    def count_of_experts(self, alias: str, name: str) -> int:
        """transformers takes it under either name."""
        return self.size(alias if alias in self.entries else name)

    def integers(self, name: str) -> frozenset[int]:
        """None, one or a list."""
        value = self.get(name)
        listed = [] if value is None else value if isinstance(value, list) else [value]
        self.require(all(type(x) is int for x in listed), name)
        return frozenset(listed)

    def only(self, name: str, *supported: Any) -> None:
        """Refuses a setting that changes transformers' model and not ours."""
        if (value := self.get(name)) not in supported:
            shown = name if isinstance(value, dict | list) else f"{name} {value!r}"
            known = " or ".join(repr(x) for x in supported if x is not None) or "none"
            raise ModelError(f"{self.path} has {shown}, and jaxaclnn takes {known}")

    def require(self, holds: object, name: str) -> None:
        if not holds:
            raise ModelError(f"{self.path} has no valid {name}: {FETCH_AGAIN}")


class Family(NamedTuple):
    """How to read a `model_type`. Of a module's names, the first is that in transformers' model.

    `config` takes the settings and the fields of `Config` that all families read alike.
    """

    defaults: dict[str, Any]  # transformers'; other sizes must be in the file
    config: Callable[[Settings, dict[str, Any]], Config]
    router: tuple[str, ...] = ("mlp.gate",)
    up: tuple[str, ...] = ("mlp.experts.gate_up_proj",)  # all the experts in one tensor
    down: tuple[str, ...] = ("mlp.experts.down_proj",)
    each_expert: tuple[str, ...] = _EACH_EXPERT
    inputs_first: bool = False  # float experts are stored as [e, k, n]
