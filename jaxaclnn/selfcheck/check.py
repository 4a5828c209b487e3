"""Finds the back ends that can run here, and compares their results with the reference's."""

import collections
import functools
import importlib.metadata
import platform
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxaclnn import ascend, precompile
from jaxaclnn.dispatch import chips
from jaxaclnn.pallas import hardware
from jaxaclnn.selfcheck.cases import Case

# Distributions worth naming in a bug report: jax, its plugins, and ours.
_RELEVANT = re.compile(
    r"(?i)jax|jaxlib|jaxaclnn|jax[-_].*(pjrt|plugin)|libtpu.*|ml[-_]dtypes|numpy"
)
_REFUSAL = re.compile(r"cannot run on '\w+': (.*)|(\w+ has no '\w+' back end)")


class Row(NamedTuple):
    """One case on one back end. The errors are shares of the reference's largest magnitude."""

    case: Case
    backend: str
    verdict: str  # "ok", "refused", "MISMATCH" or "ERROR"
    forward: float | None = None
    backward: float | None = None
    detail: str = ""

    @property
    def failed(self) -> bool:
        return self.verdict not in ("ok", "refused")


def versions() -> dict[str, str]:
    installed = {x.name: x.version for x in importlib.metadata.distributions() if x.name}
    relevant = {name: installed[name] for name in sorted(installed) if _RELEVANT.fullmatch(name)}
    return {"Python": platform.python_version(), **relevant, "system": platform.platform()}


def devices() -> list[str]:
    kinds = collections.Counter((x.device_kind, x.platform) for x in jax.local_devices())
    return [f"{count} x {kind} ({name})" for (kind, name), count in kinds.items()]


def backends(interpret: bool) -> dict[str, str | None]:
    """Each back end, with the reason if it cannot run on the default device."""
    chip = chips.traced_for()
    found: dict[str, str | None] = {
        "xla": None,
        "cpu": _cpu_refusal(chip),
        "pallas_tpu": hardware.TPU.refusal(chip),
        "pallas_gpu": hardware.HOPPER.refusal(chip),
        "pallas_ampere": hardware.AMPERE.refusal(chip),
    }
    if hardware.AMPERE.serves(chip):
        found["pallas_gpu"] = f"on {chip.kind} it is another name for pallas_ampere"
    if interpret:
        found["pallas_tpu_interpret"] = hardware.TPU.refusal(chips.V5E)
        found["pallas_gpu_interpret"] = hardware.HOPPER.refusal(chips.H100)
        found["pallas_ampere_interpret"] = hardware.AMPERE.refusal(chips.A100)
    # With some operators present, a case that needs another is refused with its own reason.
    reasons = list(ascend.obstacles().values())
    found["ascend"] = reasons[0] if all(reasons) else None
    if found["ascend"] is None and not chip.is_ascend:
        found["ascend"] = f"the default device is {chip.kind}"
    return found


def _cpu_refusal(chip: chips.Chip) -> str | None:
    if not chip.is_cpu:
        return f"the default device is {chip.kind}"
    reasons = list(precompile.load().values())
    return reasons[0] if all(reasons) else None


def compare(case: Case, names: Sequence[str]) -> Iterator[Row]:
    arrays = case.draw(np.random.default_rng(0))

    def results(backend: str) -> Any:
        return jax.device_get(jax.jit(functools.partial(case.run, backend))(*arrays))

    try:
        with jax.default_device(_reference_device()):
            wanted = results("reference")
    except Exception as error:
        yield Row(case, "reference", "ERROR", detail=_summary(error))
        return
    for name in names:
        try:
            got = results(name)
        except Exception as error:  # a fault in one back end must not hide the others' results
            verdict, detail = verdict_on(error)
            yield Row(case, name, verdict, detail=detail)
            continue
        errors = [None if b is None else _error(a, b) for a, b in zip(got, wanted, strict=True)]
        close = all(x is None or x <= case.tolerance for x in errors)
        yield Row(case, name, "ok" if close else "MISMATCH", errors[0], errors[1])


def verdict_on(error: Exception) -> tuple[str, str]:
    """With its reason. A compiler raises NotImplementedError too, and that is a fault."""
    refusal = _REFUSAL.search(str(error))
    if refusal and isinstance(error, NotImplementedError):
        return "refused", refusal[1] or refusal[2]
    return "ERROR", _summary(error)


def _reference_device() -> Any:
    """The CPU if JAX has it, so that the reference does not share an accelerator's faults."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def _error(got: Any, wanted: Any) -> float:
    """The largest in any array; infinite if NaN or an infinity is in another place."""
    worst = 0.0
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        a, b = (np.asarray(x, np.float64) for x in pair)
        finite = np.isfinite(b)
        if not np.array_equal(a[~finite], b[~finite], True) or not np.isfinite(a[finite]).all():
            return np.inf
        worst = max(worst, np.abs(a[finite] - b[finite]).max() / np.abs(b[finite]).max())
    return worst


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
