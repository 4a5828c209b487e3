"""The W4A8 grouped matmul with its combine, at k 2048 and n 7168."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxaclnn
from benchmarks import timing
from benchmarks.peers import Ask

K, N, EXPERTS, TOP = 2048, 7168, 16, 8


def draw_weights(experts: int, groups: int = 1) -> jaxaclnn.Int4Weights:
    words = np.random.default_rng(0).integers(0, 2**32, (experts, K, N // 8), np.uint32)
    return jaxaclnn.Int4Weights.from_packed(words, jnp.full((experts, groups, N), 0.01))


def draw_rows(sizes: np.ndarray) -> tuple[jax.Array, ...]:
    """x, group sizes, row index, x_scale and routing weights; every token has TOP rows."""
    rng, rows = np.random.default_rng(0), sizes.sum()
    x = rng.integers(-127, 128, (rows, K), np.int8)
    return tuple(map(jnp.asarray, (x, sizes, rng.permutation(rows) // TOP, *rng.random((2, rows)))))


def ours(weights: Any, x: Any, sizes: Any, index: Any, x_scale: Any, routing: Any) -> jax.Array:
    return jaxaclnn.grouped_matmul_finalize_routing(
        x, weights, sizes, index, num_rows=len(x) // TOP, x_scale=x_scale, routing_weights=routing
    )


def ragged(weights: Any, x: Any, sizes: Any, index: Any, x_scale: Any, routing: Any) -> jax.Array:
    """The peer gets weights that are already unpacked to int8."""
    integers, scale = weights
    products = jax.lax.ragged_dot(x, integers, sizes, preferred_element_type=jnp.int32)
    scales = jnp.repeat(scale[:, 0], sizes, axis=0, total_repeat_length=len(x))
    rows = products * scales * (x_scale * routing)[:, None]
    return jax.ops.segment_sum(rows, index, len(x) // TOP)


def group_sizes(rows: int, routing: str) -> np.ndarray:
    """Even, or skewed by Zipf's law: expert r is chosen in proportion to 1 / r."""
    if routing == "even":
        return np.full(EXPERTS, rows // EXPERTS)
    popularity = 1 / np.arange(1, EXPERTS + 1)
    return np.random.default_rng(0).multinomial(rows, popularity / popularity.sum())


def against_peers(ask: Ask | None) -> None:
    timing.heading("W4A8 grouped matmul with its combine, k 2048, n 7168, 16 experts")
    weights, grouped = draw_weights(EXPERTS), draw_weights(EXPERTS, K // 128)
    unpacked = jax.jit(jaxaclnn.Int4Weights.unpack)(weights), weights.scale
    int8_dot = functools.partial(jnp.dot, preferred_element_type=jnp.int32)
    for rows, routing in itertools.product((64, 2048), ("even", "skewed")):
        sizes = group_sizes(rows, routing)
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
    against_peers(ask)
    many_experts()
