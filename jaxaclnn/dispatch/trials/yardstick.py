"""Compares a kernel's results with XLA's, entry by entry."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn.core.compat import setting

_FLOAT32_SUMS = 2.0**-17  # both sides round them, each in an order of its own
_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    # The dots are library calls, so LLVM's optimizer would take longer than it saves.
    "cpu": {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True},
    # Or it would wait for the job's other hosts, which may have their verdicts already.
    "gpu": {"xla_gpu_shard_autotuning": False},
}


def compiler_options(*platforms: str) -> dict[str, Any]:
    """For the thread's default device, if it is of one of these platforms."""
    platform = setting("jax_default_device").platform
    return _COMPILER_OPTIONS[platform] if platform in platforms else {}


def on_xla(function: Callable[..., Any], arrays: Any, **options: Any) -> Any:
    """The results of an XLA pass, as NumPy arrays. Equal calls share one program."""
    jitted = jax.jit(
        function, static_argnames=tuple(options), compiler_options=compiler_options("cpu", "gpu")
    )
    return jax.device_get(jitted(*arrays, **options))


def widened(tree: Any) -> Any:
    """With float32 in place of 16-bit floats."""
    halves = jnp.float16, jnp.bfloat16
    return jax.tree.map(lambda x: x.astype(np.float32) if x.dtype in halves else x, tree)


def difference(
    got: Any, exact: Any, plain: Callable[[], Any], rounding: float, times: int
) -> str | None:
    """Where `got` is too far from `exact`, which is XLA's result in float32.

    It may be off by so many `times` the error of `plain()`, which is XLA's result in the call's own
    types, or by as many roundings of the largest entry. The latter mostly settles it.
    """
    ours, theirs = _by_name(got), functools.cache(lambda: _by_name(plain()))
    for name, wanted in _by_name(exact).items():
        if name not in ours or ours[name].shape != wanted.shape:
            return f"{name} does not have the shape {wanted.shape}"
        errors = _errors(ours[name], wanted)
        largest = np.abs(wanted).max(initial=0, where=np.isfinite(wanted))
        allowed = times * max(rounding, _FLOAT32_SUMS) * largest
        if errors.max() > allowed:
            own = _errors(theirs()[name], wanted)
            allowed = max(allowed, times * own.max(initial=0, where=np.isfinite(own)))
        if errors.max() > allowed:
            place = np.unravel_index(errors.argmax(), errors.shape)
            return (
                f"{name} has {ours[name][place]:.6g} at {list(map(int, place))} of "
                f"{list(wanted.shape)}, where XLA has {wanted[place]:.6g} ± {allowed:.2g}"
            )
    return None


def _by_name(results: Any) -> Mapping[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(results)
    return {f"result{jax.tree_util.keystr(path)}": x.astype(np.float32) for path, x in leaves}


def _errors(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Infinite where only one side has NaN or an infinity."""
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(got - wanted)
    errors[np.isnan(errors)] = np.inf
    errors[(got == wanted) | (np.isnan(got) & np.isnan(wanted))] = 0
    return errors
