"""Makes the GPU interpreter faster, and alike on every CPU, by replacing private names of JAX's.

No change touches what it checks. One is left out if its names are gone.
"""

import functools
import threading

import jax
import numpy as np

from jaxaclnn.core.compat import HAS_INTERPRETERS
from tests import compat

_QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def adapt():
    if HAS_INTERPRETERS:
        _share_compiles()
        _pass_numpy_arrays()
        compat.give_gpu_interpreter_numpy(_NumpyWithoutBlas())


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
