"""Finds out, once and only when there is an Ascend device, whether each operator can run on it."""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxaclnn import chips
from jaxaclnn.ascend import build
from jaxaclnn.ascend.build import Unavailable

# The handlers' targets, and the operator of CANN's that each calls.
ATTENTION, ATTENTION_GRAD = "jaxaclnn_attention", "jaxaclnn_attention_grad"
GROUPED_MATMUL, MX_MATMUL = "jaxaclnn_grouped_matmul", "jaxaclnn_mx_matmul"
OPERATORS = {
    ATTENTION: "aclnnFlashAttentionVarLenScoreV2",
    ATTENTION_GRAD: "aclnnFlashAttentionUnpaddingScoreGradV2",
    GROUPED_MATMUL: "aclnnGroupedMatmulFinalizeRouting",
    MX_MATMUL: "aclnnQuantBatchMatmulInplaceAdd",
}
FP8_TYPES = {"float8_e5m2": np.int64(35), "float8_e4m3fn": np.int64(36)}  # as `aclDataType`


class _Target(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("on_device", ctypes.c_void_p),
        ("on_host", ctypes.c_void_p),
    )


def obstacles() -> dict[str, str | None]:
    """For each of CANN's operators, why this process cannot call it, or None if it can.

    With an Ascend device, this builds, registers and probes the handlers. Call it before running
    an exported program, which needs them but does not pass through this library.
    """
    return {name: obstacle(target) for target, name in OPERATORS.items()}


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts the handlers' custom calls."""
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in OPERATORS]


def obstacle(target: str) -> str | None:
    """The first missing piece between this process and `target`'s operator."""
    device = chips.ascend_device()
    if device is None:
        return "JAX has no Ascend device; that takes an Ascend PJRT plugin"
    path, why_not = _load()
    if path is None:
        return why_not
    # A plugin that refuses the handlers may have them compiled in, so the probe decides.
    refusal, failure = _register(path, device.platform), _probe_failure(target, device)
    return f"{refusal}, and {failure}" if refusal and failure else failure


@functools.cache
def _load() -> tuple[str | None, str | None]:
    """The path of the handlers, which have now looked for CANN; or else the reason."""
    directory = os.environ.get("JAXACLNN_CANN_LIBRARY_DIR", "")
    if not directory and (home := os.environ.get("ASCEND_TOOLKIT_HOME")):
        directory = os.path.join(home, "lib64")
    try:
        path = str(build.library())
        ctypes.CDLL(path).jaxaclnn_open_cann(os.fsencode(directory))
    except Unavailable as error:
        return None, str(error)
    except OSError as error:
        return None, f"the handlers do not load: {error}"
    return path, None


@functools.cache
def _register(path: str, platform: str) -> str | None:
    """Offers the handlers to `platform`, and returns its objection if it has one."""
    targets, on_host = ctypes.CDLL(path).jaxaclnn_targets, platform == "cpu"
    targets.restype = ctypes.POINTER(_Target)
    for target in itertools.takewhile(lambda x: x.name, targets()):
        address = target.on_host if on_host else target.on_device
        capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(address))
        # JAX queues a target in silence unless the plugin's hook has the very same spelling.
        for spelling in (platform,) if on_host else chips.ASCEND_PLATFORMS:
            try:
                jax.ffi.register_ffi_target(target.name.decode(), capsule, platform=spelling)
            except Exception as error:  # the hook is the plugin's code
                return f"the plugin refuses outside handlers ({error!r})"
    return None


@functools.cache
def _probe_failure(target: str, device: Any) -> str | None:
    """A registration that returns proves nothing, so this runs a call."""
    try:
        # On a thread of its own, because the caller is in the middle of a trace.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(_probe, target, device).result()
    except Exception as error:  # a plugin may raise anything
        return f"the probe failed: {str(error).strip() or repr(error)}"
    return None


def _probe(target: str, device: Any) -> None:
    def run(call: Callable[..., Any], *operands: np.ndarray, **attributes: Any) -> np.ndarray:
        function = jax.jit(lambda *arrays: call(*arrays, **attributes))
        return np.asarray(function(*jax.device_put(operands, device)))

    sent = np.arange(1, 9, dtype=np.int32)
    echo = jax.ffi.ffi_call("jaxaclnn_probe", jax.ShapeDtypeStruct(sent.shape, sent.dtype))
    if (run(echo, sent, name=OPERATORS[target]) != sent).any():
        raise Unavailable("it gave back other numbers than it was sent")
    if target == MX_MATMUL:  # only the Ascend 950 has this kernel, whatever the library exports
        x, scale = np.zeros((64, 1), np.uint8), np.zeros((1, 1, 2), np.uint8)
        y, fp8 = np.zeros((1, 1), np.float32), FP8_TYPES["float8_e4m3fn"]
        shape = jax.ShapeDtypeStruct(y.shape, y.dtype)
        product = jax.ffi.ffi_call(target, shape, input_output_aliases={4: 0})
        run(product, x, x, scale, scale, y, x1_type=fp8, x2_type=fp8)
