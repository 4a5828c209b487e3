"""Reads experts one at a time and stacks them, in little more memory than the result takes."""

import contextlib
import math
import mmap
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxaclnn.errors import AclnnError, invalid, missing, require
from jaxaclnn.moe.checkpoints.tensors import Tensors
from jaxaclnn.moe.weights import NEUTRAL, QuantizedWeights, common_type

_EXPERTS = "a list or an iterator with a mapping of tensors for each expert"


class Expert(NamedTuple):
    """One expert's share of each field of a `kind` of weights. Optional fields may be absent."""

    kind: type[QuantizedWeights]
    parts: dict[str, np.ndarray]

    def layout(self) -> str:
        needed = (f"{name} {x.shape}" for name, x in self.parts.items() if name not in NEUTRAL)
        return f"{self.kind.__name__} with {' and '.join(needed)}"


def stacked(experts: Any, read: Callable[[Tensors], Expert]) -> Any:
    if experts is None:
        raise missing("experts", _EXPERTS)
    is_list = isinstance(experts, Iterable) and not isinstance(experts, Mapping)
    require(is_list, "experts", type(experts).__name__, _EXPERTS)
    done: list[Expert] = []
    # Through map, so that no name holds an expert's tensors while the next one's are loaded.
    for expert in map(lambda given: _read(given, read, len(done)), experts):
        done.append(expert)
        if expert.layout() != done[0].layout():
            got = f"{expert.layout()} in expert {len(done) - 1}"
            raise invalid("experts", got, f"one format and one shape: {done[0].layout()}")
    require(done, "experts", "no expert", _EXPERTS)
    fields = {name for expert in done for name in expert.parts}
    return done[0].kind(**{name: jax.device_put(_moved(name, done)) for name in sorted(fields)})


def _read(given: Any, read: Callable[[Tensors], Expert], number: int) -> Expert:
    require(isinstance(given, Mapping), "experts", f"a {type(given).__name__} in it", _EXPERTS)
    try:
        tensors = Tensors(given)
        kind, parts = read(tensors)
        tensors.require_all_read()
    except AclnnError as error:
        error.add_note(f"in expert {number}")
        raise
    kept = {name: in_own_pages(x.shape, x.dtype) for name, x in parts.items()}
    for name, part in parts.items():
        kept[name][...] = part
    return Expert(kind, kept)


def _moved(field: str, experts: list[Expert]) -> np.ndarray:
    """Frees each expert's part as the stack's pages fill."""
    present = [expert.parts[field] for expert in experts if field in expert.parts]
    stack = in_own_pages((len(experts), *present[0].shape), common_type(present))
    del present
    for place, expert in zip(stack, experts, strict=True):
        place[...] = expert.parts.pop(field) if field in expert.parts else NEUTRAL[field]
    return stack


def in_own_pages(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Unlike malloc's, they always go back to the system, and JAX on a CPU takes them uncopied."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # only some Linux systems have large pages
        pages.madvise(mmap.MADV_HUGEPAGE)  # they are quicker to fill, and to read
    return np.ndarray(shape, dtype, pages)
