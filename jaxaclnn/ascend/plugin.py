"""Finds out, once and only when there is an Ascend device, whether each operator can run on it."""

import ctypes
import functools
import itertools
import os
from pathlib import Path
from typing import Any

import jax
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
_DRIVER = Path("/usr/local/Ascend/driver/version.info")
_SEARCH_PATHS = "ASCEND_CUSTOM_OPP_PATH", "ASCEND_OPP_PATH", "LD_LIBRARY_PATH"
# A call that names it can be traced anywhere, so as to be exported; lowering has the last word.
HARDWARE = Hardware(
    chips.ASCEND_PLATFORMS,
    lambda chip: chip.is_ascend,
    software=lambda: _software(),
    compiles_each_shape=False,
)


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


def _cann_directory() -> str:
    """Empty for the loader's path."""
    home = os.environ.get("ASCEND_TOOLKIT_HOME")
    return os.environ.get("JAXACLNN_CANN_LIBRARY_DIR") or (f"{home}/lib64" if home else "")


def _software() -> tuple[Any, ...]:
    """The handlers, CANN's operators and the driver, as far as files tell them apart."""
    files = [*sorted(Path(_cann_directory()).glob("lib*opapi*.so")), _DRIVER]
    found = [(x.resolve(), x.stat().st_size, x.stat().st_mtime) for x in files if x.exists()]
    return _load(), found, *map(os.environ.get, _SEARCH_PATHS)


@functools.cache
def _load() -> tuple[str | None, str | None]:
    """The path of the handlers, which have now looked for CANN; or else the reason."""
    try:
        path = build.library()
        register.load(path).jaxaclnn_open_cann(os.fsencode(_cann_directory()))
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
    """An echo, which fails if the operator's symbols are missing."""
    sent = np.arange(1, 9, dtype=np.int32)
    call = jax.ffi.ffi_call("jaxaclnn_probe", [jax.ShapeDtypeStruct(sent.shape, sent.dtype)])
    (echo,) = jax.jit(lambda x: call(x, name=OPERATORS[target]))(jax.device_put(sent, device))
    if (np.asarray(echo) != sent).any():
        raise Unavailable("the plugin did not run a custom call, which gave back other numbers")
