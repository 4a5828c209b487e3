"""Makes the GPU interpreter faster and more like a GPU, by replacing private names of JAX's.

No change weakens what it checks. One is left out if its names are gone.
"""

import dataclasses
import functools
import threading

import jax
import numpy as np
from jax.experimental import pallas as pl

from jaxaclnn.core.compat import HAS_INTERPRETERS
from tests import compat

_QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


@functools.cache
def adapt():
    if HAS_INTERPRETERS:
        _share_compiles()
        _pass_numpy_arrays()
        compat.give_gpu_interpreter_numpy(_NumpyWithoutBlas())
        compat.move_gpu_interpreter_copies(_back_onto_axes_of_one_tile)


def _back_onto_axes_of_one_tile(indexer, shape):
    """Mosaic GPU drops an axis of one tile from a copy, so a window past its end lands on it."""
    indices = (
        pl.ds(0, size)
        if isinstance(index, pl.Slice) and index.size == size <= index.start
        else index
        for index, size in zip(indexer.indices, shape, strict=True)
    )
    return dataclasses.replace(indexer, indices=tuple(indices))


class _NumpyWithoutBlas:
    """On AVX2, BLAS rounds a dot product by its place in the matrix, which tensor cores do not."""

    def __getattr__(self, name):
        return getattr(np, name)

    def matmul(self, a, b, dtype):
        return np.einsum("ik,kj->ij", *(np.ascontiguousarray(x, dtype) for x in (a, b)))


def _share_compiles():
    """It would compile a kernel again for each warpgroup, block and call."""
    lock = threading.Lock()

    @functools.lru_cache(8)
    def compiled(jaxpr, types):
        function = jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr))
        return function.lower(list(types[0]), *types[1]).compile(_QUICKLY)

    def run(_, jaxpr, consts, *arguments):
        with lock:
            program = compiled(jaxpr, tuple(tuple(map(jax.typeof, x)) for x in (consts, arguments)))
        jax.block_until_ready(program(list(consts), *arguments))

    compat.wrap_interpreter_threads(run)


def _pass_numpy_arrays():
    """Each memory access is a callback, whose arguments would go to a device and back."""

    def call(usual, *arguments, callback, **options):
        if not compat.is_gpu_interpreters(callback):
            return usual(*arguments, callback=callback, **options)
        return [np.asarray(x) for x in callback(*map(np.array, arguments))]

    def to_int(usual, x):
        return x.item() if isinstance(x, np.ndarray) else usual(x)

    compat.wrap_gpu_interpreter_callbacks(call, to_int)
