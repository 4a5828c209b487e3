"""Timing in turns, and the lines of the report."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

Timer = Callable[[], float]  # runs once and returns the seconds that it took


def machine() -> str:
    """The processor and the software that the figures belong to."""
    device = jax.devices()[0]
    if device.platform != "cpu":
        return f"{device.device_kind}, jax {jax.__version__}"
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    fields = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", info))
    name = fields.get("model name") or platform.processor() or platform.machine()
    details = [f"{key} {fields[key]}" for key in ("cpu family", "model") if key in fields]
    details += [x for x in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16") if f" {x}" in info]
    switches = ("JAXACLNN_CPU_VARIANT", "JAXACLNN_DISABLE")  # they change what is timed
    settings = [f"{key}={os.environ[key]}" for key in switches if os.environ.get(key)]
    hardware = f"{name} ({', '.join(details)}), {os.cpu_count()} cores"
    return ", ".join([hardware, f"jax {jax.__version__}", *settings])


def timer(function: Callable[..., Any], *arrays: Any) -> Timer:
    """Times `jax.jit(function)(*arrays)`, compiled beforehand."""
    compiled = jax.jit(function).lower(*arrays).compile()

    def run() -> float:
        start = time.perf_counter()
        jax.block_until_ready(compiled(*arrays))
        return time.perf_counter() - start

    return run


def compiler(function: Callable[..., Any], *arrays: Any) -> Timer:
    """Times tracing and compiling `function`, from empty caches."""

    def run() -> float:
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(function).lower(*arrays).compile()
        return time.perf_counter() - start

    return run


def race(timers: dict[Any, Timer], rounds: int = 15, patience: float = 4.0) -> dict[Any, float]:
    """Median seconds after a warm-up. Entrants take turns, so that a noisy spell hits them all.

    One that has used `patience` seconds stops after three rounds.
    """
    samples: dict[Any, list[float]] = {name: [] for name in timers}
    for run in timers.values():
        run()
    for _ in range(rounds):
        for name, run in timers.items():
            if len(samples[name]) < 3 or sum(samples[name]) < patience:
                time.sleep(0.02)  # lets the last entrant's threads stop spinning
                samples[name].append(run())
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def heading(text: str) -> None:
    print(f"\n{text}", flush=True)


def line(
    label: str, ratio: float, detail: str, *, least: float | None = None, most: float | None = None
) -> None:
    """Prints a ratio, with its target if it has one."""
    bounds = [f"{sign} {bound:g}" for sign, bound in ((">=", least), ("<=", most)) if bound]
    met = (least or 0) <= ratio <= (most or ratio)
    verdict = f"target {' and '.join(bounds)}: {'met' if met else 'MISSED'}" if bounds else ""
    print(f"  {label:<58}{ratio:7.2f}x  {detail:<28}{verdict}".rstrip(), flush=True)


def speedup(label: str, ours: float, theirs: float, least: float | None = None) -> None:
    line(label, theirs / ours, f"{ours * 1e3:.1f} ms, peer {theirs * 1e3:.1f} ms", least=least)


def slowdown(label: str, seconds: float, base: float, most: float | None = None) -> None:
    line(label, seconds / base, f"{seconds * 1e3:.1f} ms over {base * 1e3:.1f} ms", most=most)
