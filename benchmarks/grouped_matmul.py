"""The W4A8 grouped matmul with its combine, at k 2048 and n 7168."""

import functools
import importlib
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxaclnn
from benchmarks import timing
from benchmarks.grouped_matmul_calls import TOP, K, N, draw_rows, draw_weights, group_sizes, ours
from benchmarks.peers import Ask
from jaxaclnn import chips

EXPERTS = 16


def ragged(weights: Any, x: Any, sizes: Any, index: Any, x_scale: Any, routing: Any) -> jax.Array:
    """The peer gets weights that are already unpacked to int8."""
    integers, scale = weights
    products = jax.lax.ragged_dot(x, integers, sizes, preferred_element_type=jnp.int32)
    scales = jnp.repeat(scale[:, 0], sizes, axis=0, total_repeat_length=len(x))
    rows = products * scales * (x_scale * routing)[:, None]
    return jax.ops.segment_sum(rows, index, len(x) // TOP)


def against_peers(ask: Ask | None) -> None:
    timing.heading("W4A8 grouped matmul with its combine, k 2048, n 7168, 16 experts")
    weights, grouped = draw_weights(EXPERTS), draw_weights(EXPERTS, K // 128)
    unpacked = jax.jit(jaxaclnn.Int4Weights.unpack)(weights), weights.scale
    int8_dot = functools.partial(jnp.dot, preferred_element_type=jnp.int32)
    for rows, routing in itertools.product((64, 2048), ("even", "skewed")):
        sizes = group_sizes(rows, routing, EXPERTS)
        arrays = draw_rows(sizes)
        timers = {
            "ours": timing.timer(ours, weights, *arrays),
            "grouped": timing.timer(ours, grouped, *arrays),
            "ragged": timing.timer(ragged, unpacked, *arrays),
        }
        if rows == 2048:
            timers["dense"] = timing.timer(int8_dot, arrays[0], unpacked[0][0])
        else:
            timers["read"] = timing.timer(jnp.sum, weights.packed[sizes > 0])
            if ask is not None:
                timers["torch"] = functools.partial(
                    ask, "int4_matmul", rows=sizes.tolist(), k=K, n=N
                )
        seconds, label = timing.race(timers), f"{rows} rows, {routing}"
        own = seconds["ours"]
        timing.speedup(f"{label}: ragged_dot plus segment_sum", own, seconds["ragged"], least=8)
        if rows == 2048:
            timing.speedup(f"{label}: one dense int8 dot", own, seconds["dense"], least=0.6)
        else:
            timing.slowdown(f"{label}: time over just reading the weights", own, seconds["read"])
            if ask is not None:
                timing.slowdown(f"{label}: time over torch's int4 matmul", own, seconds["torch"])
        timing.slowdown(f"{label}: time with scale groups of 128", seconds["grouped"], own)


def many_experts() -> None:
    timing.heading("The grouped matmul with 256 experts against 8")
    calls = {}
    for experts in (8, 256):
        sizes = np.bincount(np.arange(8) * (experts // 8), minlength=experts)
        calls[experts] = jax.block_until_ready((draw_weights(experts), *draw_rows(sizes)))
    seconds = timing.race({e: timing.timer(ours, *arrays) for e, arrays in calls.items()})
    compiling = timing.race({e: timing.compiler(ours, *arrays) for e, arrays in calls.items()})
    timing.slowdown("time for 8 rows", seconds[256], seconds[8], most=1.5)
    timing.slowdown("compile time", compiling[256], compiling[8])
    for rows in (64, 2048):
        compiled = (
            jax.jit(ours)
            .lower(calls[256][0], *draw_rows(np.bincount([0] * rows, minlength=256)))
            .compile()
        )
        scratch, allowed = compiled.memory_analysis().temp_size_in_bytes, 2 * K * N + 4 * rows * N
        label = f"{rows} rows: scratch over two experts plus the products"
        timing.line(label, scratch / allowed, f"{scratch / 1e6:.0f} MB", most=1)


def main(ask: Ask | None) -> None:
    chip = chips.traced_for()
    if chip.tpu or chip.is_hopper:  # the kernels have peers and targets of their own
        importlib.import_module(f"benchmarks.grouped_matmul_{'tpu' if chip.tpu else 'gpu'}").main()
        return
    against_peers(ask)
    many_experts()
