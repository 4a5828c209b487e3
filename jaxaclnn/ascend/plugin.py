"""Finds out, once and only when there is an Ascend device, whether each operator can run on it."""

import ctypes
import functools
import itertools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn.ascend import build
from jaxaclnn.dispatch import Hardware, chips
from jaxaclnn.ffi import probe, register
from jaxaclnn.ffi.build import Unavailable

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
# A call that names it can be traced anywhere, so as to be exported; lowering has the last word.
HARDWARE = Hardware(chips.ASCEND_PLATFORMS, lambda chip: chip.is_ascend)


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
    return {name: refusal(target) for target, name in OPERATORS.items()}


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts the handlers' custom calls."""
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in OPERATORS]


def refusal(target: str) -> str | None:
    """The first missing piece between this process and `target`'s operator."""
    device = chips.ascend_device()
    if device is None:
        return "JAX has no Ascend device; that takes an Ascend PJRT plugin"
    path, reason = _load()
    if path is None:
        return reason
    # A plugin that refuses the handlers may have them compiled in, so the probe decides.
    objection, failure = _register(path, device.platform), _probe_failure(target, device)
    return f"{objection}, and {failure}" if objection and failure else failure


@functools.cache
def _load() -> tuple[str | None, str | None]:
    """The path of the handlers, which have now looked for CANN; or else the reason."""
    directory = os.environ.get("JAXACLNN_CANN_LIBRARY_DIR", "")
    if not directory and (home := os.environ.get("ASCEND_TOOLKIT_HOME")):
        directory = os.path.join(home, "lib64")
    try:
        path = build.library()
        register.load(path).jaxaclnn_open_cann(os.fsencode(directory))
    except Unavailable as error:
        return None, str(error)
    return str(path), None


@functools.cache
def _register(path: str, platform: str) -> str | None:
    """Offers the handlers to `platform`, and returns its objection if it has one."""
    targets, on_host = ctypes.CDLL(path).jaxaclnn_targets, platform == "cpu"
    targets.restype = ctypes.POINTER(_Target)
    for target in itertools.takewhile(lambda x: x.name, targets()):
        address = target.on_host if on_host else target.on_device
        # JAX queues a target in silence unless the plugin's hook has the very same spelling.
        for spelling in (platform,) if on_host else (platform.lower(), platform.upper()):
            try:
                register.register(target.name.decode(), address, spelling)
            except Exception as error:  # the hook is the plugin's code
                return f"the plugin refuses outside handlers ({error!r})"
    return None


@functools.cache
def _probe_failure(target: str, device: Any) -> str | None:
    failure = probe.failure(lambda: _probe(target, device), device)
    return failure and f"the probe failed: {failure}"


def _probe(target: str, device: Any) -> None:
    """An echo, and then a small call, since a library exports operators that its chip lacks."""

    def run(
        called: str, operands: Any, results: Any, aliases: Any = None, **attributes: Any
    ) -> Any:
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
        call = jax.ffi.ffi_call(called, shapes, input_output_aliases=aliases)
        function = jax.jit(lambda *arrays: call(*arrays, **attributes))
        return jax.device_get(function(*jax.device_put(operands, device)))

    sent = np.arange(1, 9, dtype=np.int32)
    if (run("jaxaclnn_probe", [sent], [sent], name=OPERATORS[target])[0] != sent).any():
        raise Unavailable("the plugin did not run a custom call, which gave back other numbers")
    operands, results, options = _small_call(target)
    run(target, operands, results, **options)


def _small_call(target: str) -> tuple[list[Any], list[Any], dict[str, Any]]:
    """Operands and results as in calls.py, and the call's options."""
    if target == MX_MATMUL:
        x, scale = np.zeros((64, 1), np.uint8), np.zeros((1, 1, 2), np.uint8)
        y, fp8 = np.zeros((1, 1), np.float32), FP8_TYPES["float8_e4m3fn"]
        return [x, x, scale, scale, y], [y], {"aliases": {4: 0}, "x1_type": fp8, "x2_type": fp8}
    if target == GROUPED_MATMUL:
        k, n = 2048, 7168
        x, w = np.zeros((1, k), np.int8), np.zeros((1, k, n // 8), np.int32)
        y, one, count = (
            np.zeros((1, n), np.float32),
            np.ones(1, np.float32),
            np.array([[1, 0]], "u4"),
        )
        scale, shared = np.zeros((1, 1, n, 2), np.uint32), y.astype(jnp.bfloat16)
        return [x, w, scale, y, one, count, shared, one, 0 * count], [y, x], {"aliases": {0: 1}}
    x, statistic = np.zeros((16, 1, 64), np.float16), np.ones((16, 1, 8), np.float32)
    absent, piece = np.zeros(0, np.uint8), np.array([[0, 16, 0, 16, 16, 16, 0, 0]], np.int32)
    operands = [x, x, x, absent, absent, absent, piece]
    options: dict[str, Any] = {"scale": np.float64(1), "keep_prob": np.float64(1)}
    options |= {"sparse_mode": np.int64(0), "pse_type": np.int64(1), "inner_precise": np.int64(0)}
    if target == ATTENTION:
        return operands, [statistic, statistic, x], options
    return [*operands, x, statistic, statistic, x], [x, x, x], options
