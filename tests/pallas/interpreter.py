"""Makes the GPU interpreter several times faster, by replacing private functions of JAX's.

No change touches what it computes or what it checks.
"""

import functools
import threading

import jax
import numpy as np

_QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def speed_up():
    if jax.__version_info__ >= (0, 12):
        _share_compiles()
        _pass_numpy_arrays()


def _share_compiles():
    """It would compile a kernel again for each warpgroup, block and call."""
    from jax._src.pallas.mosaic.interpret import thread_map

    lock = threading.Lock()

    @functools.lru_cache(8)
    def compiled(jaxpr, types):
        function = jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr))
        return function.lower(list(types[0]), *types[1]).compile(_QUICKLY)

    def run(jaxpr, consts, *arguments):
        with lock:
            program = compiled(jaxpr, tuple(tuple(map(jax.typeof, x)) for x in (consts, arguments)))
        jax.block_until_ready(program(list(consts), *arguments))

    thread_map._run_jaxpr = run


def _pass_numpy_arrays():
    """Each memory access is a callback, whose arguments would go to a device and back."""
    from jax._src import callback as callbacks
    from jax._src.pallas.mosaic_gpu.interpret import shared_memory

    usual, to_int = callbacks.io_callback_impl, shared_memory._to_int

    def call(*arguments, callback, **options):
        function = getattr(callback.callback_func, "func", callback.callback_func)
        if "mosaic_gpu.interpret" not in getattr(function, "__module__", ""):
            return usual(*arguments, callback=callback, **options)
        return [np.asarray(x) for x in callback(*map(np.array, arguments))]

    callbacks.io_callback_impl = call
    shared_memory._to_int = lambda x: x.item() if isinstance(x, np.ndarray) else to_int(x)
