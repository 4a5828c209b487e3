"""The W4A8 grouped matmul with its combine, at k 2048 and n 7168."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxaclnn
from benchmarks import timing
from benchmarks.peers import Ask

K, N, EXPERTS, TOP = 2048, 7168, 16, 8


def draw_weights(experts: int, groups: int = 1) -> jaxaclnn.Int4Weights:
    words = jax.random.bits(jax.random.key(0), (experts, K, N // 8))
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


def main(ask: Ask | None) -> None:
    timing.heading("W4A8 grouped matmul against lax.ragged_dot plus segment_sum, 16 experts")
    weights = draw_weights(EXPERTS)
    unpacked = jax.jit(jaxaclnn.Int4Weights.unpack)(weights), weights.scale
    for rows in (64, 2048):
        arrays = draw_rows(np.full(EXPERTS, rows // EXPERTS))
        timers = {"ours": timing.timer(ours, weights, *arrays)}
        seconds = timing.race(timers | {"ragged": timing.timer(ragged, unpacked, *arrays)})
        timing.speedup(f"{rows} rows", seconds["ours"], seconds["ragged"], least=5)
