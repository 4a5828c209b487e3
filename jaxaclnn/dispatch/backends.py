"""What a back end declares about itself: where it runs, what it takes, and why it refuses."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jax

from jaxaclnn.core.compat import setting
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.dispatch.trials.samples import Sampler, TileSize

Pass = TypeVar("Pass", covariant=True)  # an operator's `Protocol` for one of its passes
Other = TypeVar("Other")
INTERPRET = "_interpret"


def _nothing(*_: Any) -> None:
    return None


@dataclass(frozen=True)
class Hardware:
    """The chips that a back end serves, and the platforms that JAX lowers for on them."""

    platforms: tuple[str, ...]
    serves: Callable[[Chip], bool]
    refusal: Callable[[Chip], str | None] = _nothing  # why no call can be traced for this chip
    interpreted_as: Chip | None = None
    exportable: bool = True  # if not, an exported program holds the portable back end instead
    # Why no call can be compiled for this chip here, which does not matter to an interpreter.
    compiler_refusal: Callable[[Chip], str | None] = _nothing
    # What a verdict depends on, besides the chip, jax and this package's Python.
    software: Callable[[], Any] = _nothing
    compiles_each_shape: bool = True  # if so, a call's own sizes can make a kernel fail
    sample_tiles: Callable[[Any], Any] = lambda tiles: tiles  # from a call's, those of its sample

    def device(self, chip: Chip) -> Any:
        """One of this process's of that kind, or None. The default device comes first."""
        default = setting("jax_default_device")
        for platform in self.platforms:
            with contextlib.suppress(RuntimeError):
                present = [
                    x for x in jax.local_devices(backend=platform) if x.device_kind == chip.kind
                ]
                if present:
                    return default if default in present else present[0]
        return None


@dataclass(frozen=True, eq=False)
class Backend(Generic[Pass]):
    """One way to run one pass of an operator.

    Attributes:
        load: gives the pass. Kernels are imported here, because Mosaic GPU is slow to load.
        honours: the fields of the description that it reads. A call that uses another is refused.
        hardware: None if it runs anywhere.
        tiles: a class whose instances may stand in for the name.
        default_tiles: takes the chip and then the described call, as the refusals do.
        refusal: why it does not cover the call, if it does not.
        default_refusal: why `None` must not pick it, though a name may.
        tile_refusal: why the chip cannot hold some tiles, which come before the chip.
        exported_only_if_named: whether `None` keeps it out of an exported program, for a call that
            has always been exported without a kernel, and so without disabling a safety check.
        tile_size: from its tiles, how large a sample must be to span several.
        rounding: the relative error of a rounding that it makes beyond those of the pass.
    """

    name: str
    load: Callable[[], Pass]
    honours: frozenset[str] = frozenset()
    hardware: Hardware | None = None
    tiles: type | None = None
    default_tiles: Callable[..., Any] = _nothing
    refusal: Callable[..., str | None] = _nothing
    default_refusal: Callable[..., str | None] = _nothing
    tile_refusal: Callable[..., str | None] = _nothing
    exported_only_if_named: Callable[..., bool | None] = _nothing
    tile_size: Callable[[Any], TileSize] = lambda _: TileSize()
    rounding: float = 0.0

    @property
    def names(self) -> tuple[str, ...]:
        interpreted = self.hardware is not None and self.hardware.interpreted_as is not None
        return (self.name, self.name + INTERPRET) if interpreted else (self.name,)

    def for_pass(self, load: Callable[[], Other], **changes: Any) -> "Backend[Other]":
        """The same back end, for another pass."""
        fields: dict[str, Any] = vars(self) | changes | {"load": load}
        return Backend(**fields)

    def any_refusal(self, chip: Chip, *call: Any) -> str | None:
        """The first reason why it cannot run `call`, even if it is asked for by name."""
        if self.hardware is not None and (reason := self.hardware.refusal(chip)):
            return reason
        if reason := self.refusal(chip, *call):
            return reason
        for description in call:
            for name, words in _fields_in_use(description):
                if name not in self.honours:
                    return f"it takes no {words}"
        try:
            self.load()
        except (ImportError, AttributeError) as error:  # kernels rest on JAX's experimental parts
            return f"it does not import with this jax: {error}"
        return None


@dataclass(frozen=True, eq=False)
class Registry(Generic[Pass]):
    """The back ends of one pass, from the most preferred.

    Attributes:
        name: of the pass, for messages and stored verdicts.
        sampler: for the trial that each back end with `hardware` must pass.
    """

    name: str
    backends: tuple[Backend[Pass], ...]
    sampler: Sampler | None = None

    @property
    def portable(self) -> Backend[Pass]:
        """The first that runs anywhere, which `None` falls back on and trials compare with."""
        return next(backend for backend in self.backends if backend.hardware is None)

    def named(self, name: str | None) -> Backend[Pass] | None:
        return next((backend for backend in self.backends if name in backend.names), None)


def called(words: str) -> dict[str, str]:
    """Field metadata: what a refusal calls the field, where its name would tell a user little."""
    return {"words": words}


def _fields_in_use(description: Any) -> Iterator[tuple[str, str]]:
    """The fields of a dataclass or a named tuple that are not at their defaults."""
    if not dataclasses.is_dataclass(description):
        yield from ((name, name) for name, x in description._asdict().items() if x is not None)
        return
    for field in dataclasses.fields(description):
        value, unset = getattr(description, field.name), (None, dataclasses.MISSING)
        if value is not None and (field.default in unset or value != field.default):
            yield field.name, field.metadata.get("words", field.name)
