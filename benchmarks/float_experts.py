"""The three products of training float experts, with 128 rows each, on a CPU."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxaclnn
from benchmarks import timing
from benchmarks.peers import Ask

EXPERTS, ROWS = 32, 128
SHAPES = (2048, 1536), (768, 2048)  # k and n of Qwen3-30B-A3B's two projections
DENSE = 2048


def _result(x: Any, weights: Any) -> jax.Array:
    return jaxaclnn.grouped_matmul(x, weights, [ROWS] * EXPERTS)


def _gradient(of: int, x: Any, weights: Any, d_out: Any) -> jax.Array:
    return jax.vjp(_result, x, weights)[1](d_out.astype(jnp.float32))[of]


PRODUCTS = {
    "forward": lambda x, weights, d_out: _result(x, weights),
    "d_x": functools.partial(_gradient, 0),
    "d_weights": functools.partial(_gradient, 1),
}


def _in_place(function: Callable[..., jax.Array], *arrays: Any) -> timing.Timer:
    """Each result takes the last one's memory, so the system has no fresh pages to zero."""
    again = jax.jit(lambda _, *xs: function(*xs), donate_argnums=0, keep_unused=True)
    results = [jax.jit(function)(*arrays)]

    def run() -> float:
        start = time.perf_counter()
        results.append(again(results.pop(), *arrays).block_until_ready())
        return time.perf_counter() - start

    return run


def compare(k: int, n: int, dtype: str, ask: Ask | None) -> None:
    shapes = (EXPERTS * ROWS, k), (1, k, n), (EXPERTS * ROWS, n)
    x, one, d_out = (jax.random.normal(jax.random.key(0), shape, dtype) for shape in shapes)
    arrays, square = (x, one.repeat(EXPERTS, 0), d_out), jnp.ones((DENSE, DENSE), dtype)
    dense = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
    timers: dict[Any, timing.Timer] = {"dense": timing.timer(dense, square, square)}
    for name, product in PRODUCTS.items():
        timers[name] = timing.timer(product, *arrays)
        timers["in place", name] = _in_place(product, *arrays)
        if ask is not None:
            cell = {"shape": [EXPERTS, ROWS, k, n], "dtype": dtype, "product": name}
            timers["torch", name] = functools.partial(ask, "grouped_matmul", **cell)
    seconds = timing.race(timers, rounds=9)
    peak = 2 * DENSE**3 / seconds["dense"]
    for name in PRODUCTS:
        label, rate = f"k {k}, n {n}, {dtype}, {name}", 2 * len(x) * k * n / seconds[name]
        detail = f"{rate / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s"
        timing.line(f"{label}: share of the dense rate", rate / peak, detail, least=0.8)
        reused = rate / peak * seconds[name] / seconds["in place", name]
        timing.line(f"{label}: that, in reused memory", reused, "")
        if ask is not None:
            timing.speedup(f"{label}: torch", seconds[name], seconds["torch", name], least=1.25)


def main(ask: Ask | None) -> None:
    timing.heading(f"Float experts, {EXPERTS} of {ROWS} rows each; torch's is grouped_mm")
    for k, n in SHAPES:
        for dtype in ("float32", "bfloat16"):
            compare(k, n, dtype, ask)
