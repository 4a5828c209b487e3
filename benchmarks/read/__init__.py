"""The yardstick for work that memory limits. `jnp.sum` is several times slower than memory."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxaclnn.core.threads import outside_the_trace
from jaxaclnn.ffi.cpu.kernels import Call, Kernels


def _sum(call: Call, tree: Any) -> jax.Array:
    arrays = {str(number): x for number, x in enumerate(jax.tree.leaves(tree))}
    assert all(x.size * x.dtype.itemsize % 64 == 0 for x in arrays.values())
    return call("read", arrays, {"sum": jax.ShapeDtypeStruct((), np.uint32)}, {})["sum"]


_KERNELS = Kernels("read", Path(__file__).parent)


@functools.cache
def _checked() -> Call:
    """A loop that skipped words would flatter the memory, and so belittle the kernels."""
    if reason := _KERNELS.refusal():
        raise SystemExit(f"the native loop cannot run: {reason}")
    call = _KERNELS.loaded().call
    words = np.random.default_rng(0).integers(0, 2**32, (2, 100_000), np.uint32)
    total = outside_the_trace(lambda: int(_sum(call, list(words))), jax.devices("cpu")[0])
    assert total == words.sum(dtype=np.uint32)
    return call


def read(tree: Any) -> jax.Array:
    """The sum of all 32-bit words in the arrays of `tree`, by a native loop."""
    return _sum(_checked(), tree)
