"""A MoE transformer's training step on 8 devices, as (data, model) and as (data, expert)."""

import functools
import time
from typing import Any

import jax
from jax.sharding import AxisType

from benchmarks import moe_transformer as model
from benchmarks import timing
from benchmarks.peers import Ask

DEVICES = 8
SIZES = model.Sizes()


def compare(second: str) -> None:
    timing.heading(f"A MoE transformer's training step on a 2 x 4 mesh of (data, {second})")
    axes = model.AXES[second]
    ours = {
        "explicit axes": (model.library(), AxisType.Explicit),
        "automatic axes with split=": (model.library(axes), AxisType.Auto),
    }
    if axes.experts is None:  # split experts would be gathered
        ours["automatic axes"] = model.library(), AxisType.Auto
    entrants = {
        **ours,
        "plain": (model.PLAIN, AxisType.Auto),
        "by hand": (model.hand_written(axes, SIZES), AxisType.Auto),
    }
    scratch = {}

    def compile_once(name: str, operators: model.Operators, kind: Any) -> float:
        mesh = jax.make_mesh((2, 4), ("data", second), (kind, kind))
        jax.clear_caches()
        start = time.perf_counter()
        compiled = model.traced(operators, SIZES, mesh).lower().compile()
        scratch[name] = compiled.memory_analysis().temp_size_in_bytes
        return time.perf_counter() - start

    timers = {name: functools.partial(compile_once, name, *x) for name, x in entrants.items()}
    seconds = timing.race(timers, rounds=5, patience=30)
    for name in ours:
        detail = f"{scratch[name] / 1e6:.0f} MB over {scratch['by hand'] / 1e6:.0f} MB"
        ratio = scratch[name] / scratch["by hand"]
        timing.line(f"{name}: scratch over shard_map's", ratio, detail, most=1.2)
        label = f"{name}: compiling over plain JAX's"
        timing.slowdown(label, seconds[name], seconds["plain"], most=2)


def main(ask: Ask | None) -> None:
    if jax.device_count() < DEVICES:
        timing.heading(f"Sharding is not measured: it needs {DEVICES} devices, real or simulated")
        return
    for second in model.AXES:
        compare(second)
