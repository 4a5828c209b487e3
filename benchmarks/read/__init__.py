"""The yardstick for work that memory limits. `jnp.sum` is several times slower than memory."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxaclnn.ffi.cpu.kernels import Call, Comparison, Kernels


def _sum(call: Call, tree: Any) -> jax.Array:
    arrays = {str(number): x for number, x in enumerate(jax.tree.leaves(tree))}
    assert all(x.size * x.dtype.itemsize % 64 == 0 for x in arrays.values())
    return call("read", arrays, {"sum": jax.ShapeDtypeStruct((), np.uint32)}, {})["sum"]


def _comparisons(call: Call) -> Iterator[Comparison]:
    words = np.random.default_rng(0).integers(0, 2**32, (2, 100_000), np.uint32)
    got = jax.jit(functools.partial(_sum, call))(list(words))
    yield Comparison("the sum", got, words.sum(dtype=np.uint32), 0)


_KERNELS = Kernels("read", Path(__file__).parent, _comparisons)


def read(tree: Any) -> jax.Array:
    """The sum of all 32-bit words in the arrays of `tree`, by a native loop."""
    if reason := _KERNELS.refusal():
        raise SystemExit(f"the native loop cannot run: {reason}")
    return _sum(_KERNELS.loaded().call, tree)
