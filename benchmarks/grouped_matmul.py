"""The W4A8 grouped matmul with its combine, against peers and against the machine."""

import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxaclnn
from benchmarks import timing
from benchmarks.grouped_matmul_calls import TOP, K, N, draw_rows, draw_weights, group_sizes, ours
from benchmarks.peers import Ask
from benchmarks.read import read
from jaxaclnn.dispatch import chips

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
    weights = draw_weights(EXPERTS)
    unpacked = jax.jit(jaxaclnn.Int4Weights.unpack)(weights), weights.scale
    portable = functools.partial(ours, implementation="xla")
    for rows, routing in itertools.product((64, 2048), ("even", "skewed")):
        sizes = group_sizes(rows, routing, EXPERTS)
        arrays = draw_rows(sizes)
        timers = {
            "ours": timing.timer(ours, weights, *arrays),
            "xla": timing.timer(portable, weights, *arrays),
            "ragged": timing.timer(ragged, unpacked, *arrays),
        }
        if ask is not None:
            timers["torch"] = functools.partial(ask, "int4_matmul", rows=sizes.tolist(), k=K, n=N)
        seconds, label = timing.race(timers), f"{rows} rows, {routing}"
        own = seconds["ours"]
        timing.speedup(f"{label}: ragged_dot plus segment_sum", own, seconds["ragged"], least=8)
        timing.speedup(f"{label}: our XLA path", own, seconds["xla"])
        if ask is not None:
            timing.speedup(f"{label}: torch's int4 matmul", own, seconds["torch"], least=1)


def in_layers(function: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `function` with each layer's weights, one after the other, as a model does."""

    def run(layers: Sequence[Any], x: jax.Array, *arrays: Any) -> Any:
        result = function(layers[0], x, *arrays)
        for weights in layers[1:]:
            entry = jax.lax.optimization_barrier(result).ravel()[0]
            x = x.at[0, 0].set((entry > 0).astype(x.dtype))
            result = function(weights, x, *arrays)
        return result

    return run


def against_limits(k: int, n: int, experts: int, layers: int) -> None:
    """Several `layers` are timed where one would stay in the cache, which a model's never do."""
    timing.heading(f"Against memory and arithmetic: k {k}, n {n}, {layers} x {experts} experts")
    has_vnni = {"avx512_vnni", "avx_vnni"} & chips.cpu_features()

    def int8_dot(weights: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.dot(x, weights, preferred_element_type=jnp.int32)

    def copies(weights: Any) -> list[Any]:
        return [jax.tree.map(jnp.copy, weights) for _ in range(layers)]

    def against_reading(label: str, weights: Any, sizes: np.ndarray, arrays: Any) -> None:
        busy = jax.tree.map(lambda x: x[sizes > 0], weights)
        own = timing.timer(in_layers(ours), copies(weights), *arrays)
        reading = timing.timer(in_layers(lambda *tree: read(tree)), copies(busy), arrays[0])
        timers = {"ours": own, "read": reading}
        if is_int4 := isinstance(weights, jaxaclnn.Int4Weights):
            timers["dense"] = timing.timer(int8_dot, weights.unpack()[0], jnp.ones((2048, k), "i1"))
        seconds = timing.race(timers)
        timing.slowdown(f"{label}: time over reading", seconds["ours"], seconds["read"], most=1.5)
        if is_int4:  # an expert takes as long as its reading or its arithmetic, at the least
            rows = sizes[sizes > 0]
            least = np.maximum(seconds["read"] / len(rows), layers * seconds["dense"] * rows / 2048)
            timing.slowdown(f"{label}: over the slower of both", seconds["ours"], least.sum())

    for routing, groups in itertools.product(("even", "skewed"), (1, k // 128)):
        weights, label = (
            draw_weights(experts, groups, k, n),
            routing + ", groups of 128" * (groups > 1),
        )
        sizes = group_sizes(64, routing, experts)
        against_reading(f"64 rows, {label}", weights, sizes, draw_rows(sizes, k))
        arrays = draw_rows(group_sizes(2048, routing, experts), k)
        own = timing.timer(in_layers(ours), copies(weights), *arrays)
        dense = timing.timer(in_layers(int8_dot), copies(weights.unpack()[0]), arrays[0])
        seconds, least = timing.race({"ours": own, "dense": dense}), 0.9 if has_vnni else 2
        timing.speedup(
            f"2048 rows, {label}: dense int8 dot", seconds["ours"], seconds["dense"], least
        )
    for routing, dtype in itertools.product(("even", "skewed"), ("bfloat16", "float32")):
        sizes = group_sizes(64, routing, experts)
        x, *arrays = draw_rows(sizes, k)
        weights = jnp.repeat(jax.random.normal(jax.random.key(0), (1, k, n), dtype), experts, 0)
        against_reading(f"64 rows, {routing}, {dtype}", weights, sizes, (x.astype(dtype), *arrays))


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
    if chip.is_tpu or chip.is_gpu:  # the kernels have peers and targets of their own
        importlib.import_module(
            f"benchmarks.grouped_matmul_{'tpu' if chip.is_tpu else 'gpu'}"
        ).main()
        return
    against_peers(ask)
    against_limits(K, N, EXPERTS, layers=1)
    for k in (1024, 512):  # Granite 3.1 1B-A400M's two projections
        against_limits(k, 1024, 32, layers=12)
    many_experts()
