"""Turns `implementation=` into a back end, or into the reason why not."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from jaxaclnn import chips, partitioning
from jaxaclnn.chips import Chip
from jaxaclnn.errors import require
from jaxaclnn.explanation import Choice, record

NAMES = (
    "reference",
    "xla",
    "pallas_tpu",
    "pallas_gpu",
    "pallas_tpu_interpret",
    "pallas_gpu_interpret",
    "ascend",
)
KERNELS_NEED_JAX = (0, 11, 2)
_INTERPRET = "_interpret"

if jax.__version_info__ >= KERNELS_NEED_JAX:
    # This import adds an entry to jit's cache key. Left to the first kernel, it would happen in the
    # middle of a trace, and the caller's second step would compile all over again.
    importlib.import_module("jax.experimental.pallas.tpu")


def _nothing(*_: Any) -> None:
    return None


@dataclass(frozen=True)
class Backend:
    """One way to run an operator. The functions take the chip, then the described call."""

    module: str  # imported on first use, because Mosaic GPU is slow to load
    tiles: type | None = None  # an instance may stand in for the back end's name
    default_tiles: Callable[..., Any] = _nothing
    refusal: Callable[..., str | None] = _nothing  # why the call is not covered, if it is not
    veto: Callable[..., str | None] = _nothing  # why `None` must not pick it, though a name may


Backends = Mapping[str, Backend]


@dataclass(frozen=True)
class Request:
    """A checked `implementation=`."""

    operator: str
    name: str | None
    tiles: Any = None


@dataclass(frozen=True)
class Plan:
    """The back end that a call gets, with its tiles."""

    name: str
    module: str
    tiles: Any
    elsewhere: "Plan | None" = None  # for a program that ends up lowered for another platform


@dataclass(frozen=True)
class _Hardware:
    platforms: tuple[str, ...]
    description: str
    serves: Callable[[Chip], Any]
    interpreted_as: Chip | None = None  # for Pallas kernels


_HARDWARE = {
    "pallas_tpu": _Hardware(("tpu",), "a TPU v5e, v5p, v6e or 7x", lambda c: c.tpu, chips.V5E),
    "pallas_gpu": _Hardware(("cuda",), "a Hopper GPU", lambda c: c.is_hopper, chips.H100),
    "ascend": _Hardware(chips.ASCEND_PLATFORMS, "an Ascend device", lambda c: c.is_ascend),
}


def request(operator: str, implementation: Any, backends: Backends) -> Request:
    """Checks `implementation` against an operator's `backends`."""
    for name, backend in backends.items():
        if backend.tiles is not None and isinstance(implementation, backend.tiles):
            suffix = _INTERPRET if getattr(implementation, "interpret", False) else ""
            return Request(operator, name + suffix, implementation)
    if implementation is not None:
        known = isinstance(implementation, str) and implementation in NAMES
        classes = [backend.tiles.__name__ for backend in backends.values() if backend.tiles]
        expected = f"None or one of {', '.join([*map(repr, NAMES), *classes])}"
        require(known, "implementation", repr(implementation), expected)
        if implementation.removesuffix(_INTERPRET) not in backends:
            present = ", ".join(map(repr, backends))
            raise NotImplementedError(
                f"{operator} has no {implementation!r} back end; it has {present}"
            )
    return Request(operator, implementation)


def choose(wish: Request, backends: Backends, *call: Any) -> Plan:
    """The plan for `call` on the chip that it is being traced for."""
    chip = chips.traced_for(call)
    if wish.name is None:
        plan, reason = _fastest(backends, chip, call)
    else:
        name, interpret = wish.name.removesuffix(_INTERPRET), wish.name.endswith(_INTERPRET)
        if interpret and not _HARDWARE[name].serves(chip):
            chip = _HARDWARE[name].interpreted_as or chip
        if why_not := _obstacle(name, backends[name], chip, call):
            raise NotImplementedError(f"{wish.operator} cannot run on {wish.name!r}: {why_not}")
        tiles = wish.tiles or backends[name].default_tiles(chip, *call)
        tiles = dataclasses.replace(tiles, interpret=True) if interpret else tiles
        plan, reason = Plan(wish.name, backends[name].module, tiles), "requested"
    record(Choice(wish.operator, plan.name, reason))
    return plan


def run(plan: Plan, function: str, *arrays: Any, **options: Any) -> Any:
    """Calls the planned back end's `function`, which also gets `tiles=` if the plan has any."""

    def bound(plan: Plan) -> Callable[..., Any]:
        module = importlib.import_module(plan.module)
        tiles = {} if plan.tiles is None else {"tiles": plan.tiles}
        return functools.partial(getattr(module, function), **options, **tiles)

    if plan.elsewhere is None:
        return bound(plan)(*arrays)
    portable = jax.jit(bound(plan.elsewhere))  # so that it is traced once
    kernel = functools.partial(partitioning.unless_partitioned, bound(plan), portable)
    own = dict.fromkeys(_HARDWARE[plan.name].platforms, kernel)
    return lax.platform_dependent(*arrays, **own, default=portable)


def _fastest(backends: Backends, chip: Chip, call: tuple[Any, ...]) -> tuple[Plan, str]:
    def plan(name: str, elsewhere: Plan | None = None) -> Plan:
        backend = backends[name]
        return Plan(name, backend.module, backend.default_tiles(chip, *call), elsewhere)

    portable = plan("xla")
    for name, hardware in _HARDWARE.items():
        if name in backends and hardware.serves(chip):
            why_not = _obstacle(name, backends[name], chip, call) or partitioning.refusal(call)
            if why_not := why_not or backends[name].veto(chip, *call):
                return portable, f"not {name}: {why_not}"
            return plan(name, portable), f"the kernel for {chip.kind}"
    return portable, f"there is no kernel for {chip.kind}"


def _obstacle(name: str, backend: Backend, chip: Chip, call: tuple[Any, ...]) -> str | None:
    return kernel_obstacle(name, chip) or backend.refusal(chip, *call)


def kernel_obstacle(name: str, chip: Chip) -> str | None:
    """Why no call can be traced for Pallas back end `name`. Others can be traced anywhere."""
    if name in _HARDWARE and _HARDWARE[name].interpreted_as is not None:
        if jax.__version_info__ < KERNELS_NEED_JAX:
            needed = ".".join(map(str, KERNELS_NEED_JAX))
            return f"it needs jax {needed} or newer, and this is {jax.__version__}"
        if not _HARDWARE[name].serves(chip):
            return (
                f"it needs {_HARDWARE[name].description}, and the call is being traced for "
                f"{chip.kind}; {name + _INTERPRET!r} runs the same kernel anywhere, slowly"
            )
    return None
