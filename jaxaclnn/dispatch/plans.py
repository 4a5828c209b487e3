"""Chooses a back end for each pass of a call, and runs it."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxaclnn.core.transforms import forbid_tangents
from jaxaclnn.dispatch import chips, lowering
from jaxaclnn.dispatch.backends import INTERPRET, Backend, Registry
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.dispatch.explanation import Choice, record
from jaxaclnn.dispatch.layouts import NamedAxes
from jaxaclnn.dispatch.trials.admission import Pending
from jaxaclnn.errors import require, unfit_tiles

# An operator that lacks one of these says so, where any other unknown name is a mistake.
_PALLAS_NAMES = ("pallas_tpu", "pallas_gpu", "pallas_ampere")
_KERNEL_NAMES = ("cpu", *_PALLAS_NAMES, "ascend")
_OTHER_NAMES = (*(name + INTERPRET for name in _PALLAS_NAMES), "xla", "reference")
_DISABLE = "JAXACLNN_DISABLE"
_APART = "the forward pass does not run on it"


@dataclass(frozen=True)
class Request:
    """A checked `implementation=`."""

    operator: str
    name: str | None
    tiles: Any = None
    chip: Chip | None = None  # set by the first pass, since later ones may be traced elsewhere
    disabled: frozenset[str] = frozenset()  # what `None` must not pick
    split: NamedAxes | None = None  # a checked `split=`
    earlier: str | None = None  # the back end of a pass whose roundings this one has to repeat

    @property
    def is_interpreted(self) -> bool:
        return self.name is not None and self.name.endswith(INTERPRET)

    def pinned(self, *call: Any) -> "Request":
        """With the chip that `call` is being traced for."""
        return dataclasses.replace(self, chip=self.chip or chips.traced_for(call))


@dataclass(frozen=True)
class Plan:
    """The back end that one pass gets, with its tiles."""

    request: Request  # from which to plan the other passes
    backend: Backend[Any]
    tiles: Any
    portable: "Plan | None" = None  # for a program that turns out unable to hold the back end
    exportable: bool = True  # if not, an exported program is one of those

    def run(self, *arrays: Any, **options: Any) -> Any:
        """Calls the pass with `arrays`, the static `options` and the tiles."""
        own = self._bound(options)
        if (hardware := self.backend.hardware) is None:
            return own(*arrays)
        refusal = self.request.name and str(_refused(self.request, self.request.name, ""))
        if self.portable is None:  # Pallas would take a cast of bits for a constant
            return own(*forbid_tangents(f"{refusal}{lowering.NO_TANGENT}", arrays))
        hardware = hardware if self.exportable else dataclasses.replace(hardware, exportable=False)
        paths = lowering.Paths(hardware, self.portable._bound(options), refusal)
        return lowering.where_possible(paths, own, *arrays)

    def _bound(self, options: dict[str, Any]) -> Callable[..., Any]:
        return functools.partial(self.backend.load(), **options, tiles=self.tiles)


def request(operator: str, implementation: Any, registry: Registry[Any]) -> Request:
    """Checks `implementation` against the back ends of an operator's first pass."""
    backends = registry.backends
    if implementation is None:
        return Request(operator, None, disabled=_disabled(backends))
    for backend in backends:
        if backend.tiles is not None and isinstance(implementation, backend.tiles):
            name = backend.name + INTERPRET * _interprets(implementation)
            return Request(operator, name, implementation)
    names = dict.fromkeys([*_KERNEL_NAMES, *_OTHER_NAMES, *(n for x in backends for n in x.names)])
    classes = [backend.tiles.__name__ for backend in backends if backend.tiles]
    known = isinstance(implementation, str) and implementation in names
    expected = f"None or one of {', '.join([*map(repr, names), *classes])}"
    require(known, "implementation", repr(implementation), expected)
    checked = Request(operator, implementation)
    _named(checked, registry)
    return checked


def choose(
    request: Request, registry: Registry[Any], *call: Any, more: Sequence[Any] = (), **options: Any
) -> Plan:
    """The plan for one pass of `call`, on the chip that it is being traced for.

    `more` are the arrays that the pass takes after the description, and `options` its static ones.
    """
    chip = request.chip or chips.traced_for(call)
    request = dataclasses.replace(request, chip=chip)
    if request.name == "pallas_gpu" and request.tiles is None and chip.is_gpu:
        request = request if chip.is_hopper else dataclasses.replace(request, name="pallas_ampere")
    if request.name is None:
        plan, reason = _fastest(request, call, Pending(registry, chip, (*call, *more), options))
    else:
        plan, reason = _requested(request, registry, chip, call), "requested"
    record(Choice(request.operator, request.name or plan.backend.name, reason))
    return plan


def _disabled(backends: Sequence[Backend[Any]]) -> frozenset[str]:
    setting = os.environ.get(_DISABLE, "")
    listed = frozenset(setting.replace(",", " ").split())
    known = dict.fromkeys([*_KERNEL_NAMES, *(x.name for x in backends if x.hardware)])
    expected = f"some of {', '.join(known)}, with commas between them"
    require(listed <= set(known), _DISABLE, repr(setting), expected)
    return listed | {"pallas_ampere"} if "pallas_gpu" in listed else listed


def _named(request: Request, registry: Registry[Any]) -> Backend[Any]:
    if backend := registry.named(request.name):
        return backend
    present = ", ".join(repr(backend.name) for backend in registry.backends)
    raise NotImplementedError(
        f"{request.operator} has no {request.name!r} back end; it has {present}"
    )


def _requested(
    request: Request, registry: Registry[Any], chip: Chip, call: tuple[Any, ...]
) -> Plan:
    backend = _named(request, registry)
    hardware, interpret = backend.hardware, request.name != backend.name
    if interpret and hardware is not None and not hardware.serves(chip):
        chip = hardware.interpreted_as or chip
    reason = backend.any_refusal(chip, *call)
    if reason := reason or (hardware and not interpret and hardware.compiler_refusal(chip)) or None:
        raise _refused(request, backend.name + INTERPRET * interpret, reason)
    tiles = request.tiles or backend.default_tiles(chip, *call)
    if reason := backend.tile_refusal(tiles, chip, *call):
        raise unfit_tiles(tiles, reason)
    if hardware is not None and not hardware.exportable:
        return Plan(request, backend, tiles, _portable(request, registry, chip, call))
    return Plan(
        request, backend, dataclasses.replace(tiles, interpret=True) if interpret else tiles
    )


def _fastest(request: Request, call: tuple[Any, ...], pending: Pending) -> tuple[Plan, str]:
    registry, chip = pending.registry, pending.chip
    portable, refusals = _portable(request, registry, chip, call), []
    for backend in registry.backends:
        if backend.hardware is not None and backend.hardware.serves(chip):
            reason = (
                (backend.name in request.disabled and f"{_DISABLE} lists it")
                or lowering.refusal(call)
                or backend.any_refusal(chip, *call)  # which may compile a library
                or backend.hardware.compiler_refusal(chip)
                or backend.default_refusal(chip, *call)
                or (None if request.earlier in (None, backend.name) else _APART)
            )
            tiles = None if reason else backend.default_tiles(chip, *call)
            is_admitted, reason = pending.admits(backend, tiles, reason)
            if is_admitted:
                exportable = not backend.exported_only_if_named(chip, *call)
                plan = Plan(request, backend, tiles, portable, exportable)
                return plan, f"the kernel for {chip.kind}, {reason}"
            refusals.append(f"not {backend.name}: {reason}")
    return portable, "; ".join(refusals) or f"there is no kernel for {chip.kind}"


def _portable(request: Request, registry: Registry[Any], chip: Chip, call: tuple[Any, ...]) -> Plan:
    backend = registry.portable
    if reason := backend.any_refusal(chip, *call):
        raise _refused(request, backend.name, reason)
    return Plan(request, backend, backend.default_tiles(chip, *call))


def _refused(request: Request, name: str, reason: str) -> NotImplementedError:
    return NotImplementedError(f"{request.operator} cannot run on {name!r}: {reason}")


def _interprets(tiles: Any) -> bool:
    return bool(getattr(tiles, "interpret", False))
