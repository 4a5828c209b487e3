"""Every use that the tests make of a name that is private to JAX.

Each is looked up when it is used, so that a rename fails only the tests that need it, and never
their collection. `patch` is a `pytest.MonkeyPatch`.
"""

import contextlib
import functools
from importlib import import_module


def add_platform(patch, name, client, lowers_for):
    """Lists `client` as the platform `name`, as only a real plugin could do otherwise."""
    mlir = import_module("jax._src.interpreters.mlir")
    patch.setitem(import_module("jax._src.xla_bridge")._backends, name, client)
    patch.setattr(type(client), "_raw_platform", property(lambda _: lowers_for))
    patch.setattr(mlir, "_platforms_with_donation", [*mlir._platforms_with_donation, name])


def forget_platforms():
    """JAX remembers each platform that it has found, even once that is no longer listed."""
    bridge = import_module("jax._src.xla_bridge")
    bridge.get_backend.cache_clear()
    bridge.local_devices.cache_clear()


def export_by_default(patch, platform, targets):
    """Lets `jax.export` take these custom calls, for `platform`, without being given options."""
    export = import_module("jax._src.export._export")
    stable = {*export._CUSTOM_CALL_TARGETS_GUARANTEED_STABLE, *targets}
    patch.setattr(export, "default_export_platform", lambda: platform)
    patch.setattr(export, "_CUSTOM_CALL_TARGETS_GUARANTEED_STABLE", stable)


def offer_handlers_to(patch, platform, hook):
    """Makes `hook` the plugin's function that is given the FFI handlers for `platform`."""
    client = import_module("jaxlib.xla_client")
    patch.setitem(client._custom_callback_handler, platform, hook)
    patch.setattr(client, "_custom_callback", {})


def pretend_cudnn_on_hopper(patch):
    cudnn = import_module("jax._src.cudnn.fused_attention_stablehlo")
    patch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    patch.setattr(cudnn, "check_compute_capability", lambda least: float(least) <= 9)
    patch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda name: name == "9.0")


def bind_gloo_to(address):
    """It would bind to the address of the machine's host name, and JAX has no setting for that."""
    native = import_module("jaxlib._jax")
    make = native.make_gloo_tcp_collectives
    native.make_gloo_tcp_collectives = functools.partial(make, hostname=address)


def forget_failed_effects():
    """Otherwise every later kernel of this process would raise the same error again."""
    import_module("jax._src.dispatch").runtime_tokens.clear()


def reset_gpu_interpreter():
    callbacks = import_module("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks")
    callbacks.reset_gpu_interpret_mode_state()


def wrap_interpreter_threads(run):
    """Replaces the function with which an interpreter's thread runs a kernel, if it is there."""
    _wrap_all_or_none({("jax._src.pallas.mosaic.interpret.thread_map", "_run_jaxpr"): run})


def wrap_gpu_interpreter_callbacks(call, to_int):
    """Replaces how it is called back and how it reads an index, if both are there."""
    _wrap_all_or_none(
        {
            ("jax._src.callback", "io_callback_impl"): call,
            ("jax._src.pallas.mosaic_gpu.interpret.shared_memory", "_to_int"): to_int,
        }
    )


def move_gpu_interpreter_copies(move):
    """A copy's index into global memory becomes `move(indexer, the array's shape)`."""

    def moved(callbacks, usual, side):
        @functools.wraps(usual)
        def copy(**arguments):
            key = arguments[f"{side}_allocation_key_as_array"]
            key = callbacks.HostAllocationKey.from_array(key)
            shape = callbacks._get_shared_memory().buffer_shape_and_dtype(key).shape
            transforms = arguments[f"{side}_transforms"]
            transforms = *(move(x, shape) for x in transforms[:1]), *transforms[1:]
            return usual(**arguments | {f"{side}_transforms": transforms})

        return copy

    with contextlib.suppress(ImportError, AttributeError):
        callbacks = import_module("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks")
        for name, side in (("copy_gmem_to_smem", "src"), ("copy_smem_to_gmem", "dst")):
            setattr(callbacks, name, moved(callbacks, getattr(callbacks, name), side))


def give_gpu_interpreter_numpy(replacement):
    """Replaces the module whose `matmul` stands for the tensor cores, if it is there."""
    with contextlib.suppress(ImportError):
        import_module("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks").np = replacement


def is_gpu_interpreters(callback):
    function = getattr(callback, "callback_func", None)
    return "mosaic_gpu.interpret" in getattr(getattr(function, "func", function), "__module__", "")


def _wrap_all_or_none(wrappers):
    """Each wrapper is called with the usual function, and then with that function's arguments."""
    try:
        usual = {place: getattr(import_module(place[0]), place[1]) for place in wrappers}
    except (ImportError, AttributeError):
        return
    for (module, name), wrapper in wrappers.items():
        setattr(import_module(module), name, functools.partial(wrapper, usual[module, name]))
