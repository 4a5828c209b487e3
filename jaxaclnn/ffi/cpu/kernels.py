"""An operator's CPU kernels: built on first use, then called through handler.cc."""

import ctypes
import functools
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxaclnn.core.transforms import vary, varying_axes
from jaxaclnn.dispatch import Hardware, chips
from jaxaclnn.ffi import cache, register
from jaxaclnn.ffi.build import Recipe, Unavailable, Unit
from jaxaclnn.ffi.cpu import variants
from jaxaclnn.ffi.cpu.variants import Variant

_SHARED = Path(__file__).parent
# No -ffast-math, which breaks the promises about NaN, and no fusing but where the source asks.
_FLAGS = ("-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", "-pthread")
_loading = threading.Lock()


class Call(Protocol):
    """Runs one pass. The kernel finds arrays and options by name; None is an absent array.

    An output with an input's name updates that input in place.
    """

    def __call__(
        self,
        name: str,
        inputs: Mapping[str, jax.Array | None],
        outputs: Mapping[str, jax.ShapeDtypeStruct],
        options: Mapping[str, float],
    ) -> dict[str, jax.Array]: ...


class Loaded(NamedTuple):
    path: Path
    call: Call


@dataclass(frozen=True)
class Kernels:
    """The C++ in `folder`."""

    name: str
    folder: Path

    @property
    def hardware(self) -> Hardware:
        return Hardware(
            ("cpu",),
            lambda chip: chip.is_cpu,
            self.refusal,
            exportable=False,  # to a process that may never have heard of these handlers
            software=self._software,
            compiles_each_shape=False,
        )

    def _software(self) -> tuple[Any, ...]:
        """JAX calls every processor "cpu". The library's name holds a digest of its bytes."""
        return self.refusal() or self.loaded().path.name, sorted(chips.cpu_features())

    def unit(self, variant: Variant) -> Unit:
        """The kernels without XLA's handler."""
        return Unit(
            (_SHARED / "matrix.cc", *sorted(self.folder.glob("*.cc"))), _FLAGS + variant.flags
        )

    def recipe(self, variant: Variant) -> Recipe:
        units = self.unit(variant), Unit((_SHARED / "handler.cc",), ("-O1",))
        headers = (*sorted(_SHARED.glob("*.h")), *sorted(self.folder.glob("*.h")))
        return Recipe(f"{self.name}-{variant.name}", units, headers, ("-pthread",))

    def refusal(self, *_: Any) -> str | None:
        """Why this process cannot use them. The first call builds and loads them."""
        with _loading:
            outcome = _outcome(self)
        return outcome if isinstance(outcome, str) else None

    def loaded(self) -> Loaded:
        outcome = _outcome(self)
        assert isinstance(outcome, Loaded), outcome
        return outcome


@functools.cache
def _outcome(kernels: Kernels) -> Loaded | str:
    try:
        return _load(kernels)
    except Unavailable as error:
        return str(error)


@functools.cache
def _crew() -> int:
    """The address of call.h's `Crew`. It is never freed, since a helper may outlast Python."""
    allocate = ctypes.CDLL(None).calloc
    allocate.restype = ctypes.c_void_p
    return int(allocate(1, 1024))


def _load(kernels: Kernels) -> Loaded:
    path = cache.library(kernels.recipe(variants.chosen()))
    library = register.load(path)
    handler = getattr(library, "jaxaclnn_handler", None)
    if handler is None:
        raise Unavailable(f"{path} holds no handler")
    ctypes.c_void_p.in_dll(library, "jaxaclnn_crew").value = _crew()
    # Named after the library's bytes, so that no compilation cache mixes two builds up.
    target = f"jaxaclnn_cpu_{kernels.name}_{path.stem[-8:]}"
    register.register(target, ctypes.cast(handler, ctypes.c_void_p).value or 0, "cpu")
    return Loaded(path, functools.partial(_call, target))


def _call(
    target: str,
    name: str,
    inputs: Mapping[str, jax.Array | None],
    outputs: Mapping[str, jax.ShapeDtypeStruct],
    options: Mapping[str, float],
) -> dict[str, jax.Array]:
    present = {key: x for key, x in inputs.items() if x is not None}
    operands = vary(list(present.values()))
    aliases = {list(present).index(key): i for i, key in enumerate(outputs) if key in present}
    results = jax.ffi.ffi_call(target, list(outputs.values()), input_output_aliases=aliases)(
        *operands,
        words="".join(f"{word} " for word in (name, *present, *outputs, *options)),
        options=np.array(list(options.values()), np.float64),
    )
    return dict(zip(outputs, vary(results, varying_axes(operands)), strict=True))
