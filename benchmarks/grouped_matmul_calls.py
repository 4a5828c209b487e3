"""The calls and the inputs that the grouped matmul's benchmarks share."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxaclnn
from benchmarks import timing

K, N, TOP = 2048, 7168, 8
QUEUED_CALLS = 10


class Sizes(NamedTuple):
    """What the kernels are measured at."""

    k: int
    n: int
    experts: int
    prefill_rows: int
    decode_rows: int

    def __str__(self) -> str:
        return f"k {self.k}, n {self.n}, {self.experts} experts"


PRODUCTION = Sizes(K, N, experts=32, prefill_rows=16384, decode_rows=128)


def draw_weights(experts: int, groups: int = 1, k: int = K, n: int = N) -> jaxaclnn.Int4Weights:
    words = np.random.default_rng(0).integers(0, 2**32, (experts, k, n // 8), np.uint32)
    return jaxaclnn.Int4Weights.from_packed(words, jnp.full((experts, groups, n), 0.01))


def draw_rows(sizes: np.ndarray, k: int = K) -> tuple[jax.Array, ...]:
    """x, group sizes, row index, x_scale and routing weights; every token has TOP rows."""
    rng, rows = np.random.default_rng(0), sizes.sum()
    x = rng.integers(-127, 128, (rows, k), np.int8)
    return tuple(map(jnp.asarray, (x, sizes, rng.permutation(rows) // TOP, *rng.random((2, rows)))))


def group_sizes(rows: int, routing: str, experts: int) -> np.ndarray:
    """Even, or skewed by Zipf's law: expert r is chosen in proportion to 1 / r."""
    if routing == "even":
        return np.full(experts, rows // experts)
    popularity = 1 / np.arange(1, experts + 1)
    return np.random.default_rng(0).multinomial(rows, popularity / popularity.sum())


def draw(sizes: Sizes, rows: int, routing: str, groups: int = 1) -> tuple[Any, ...]:
    """The arguments of `ours` and `plain`."""
    weights = draw_weights(sizes.experts, groups, sizes.k, sizes.n)
    return weights, *draw_rows(group_sizes(rows, routing, sizes.experts), sizes.k)


def shapes(sizes: Sizes, rows: int, groups: int = 1) -> tuple[Any, ...]:
    """The shapes and types of what `draw` gives."""
    e, shape = sizes.experts, jax.ShapeDtypeStruct
    weights: Any = shape((e, sizes.k, sizes.n // 8), "i4"), shape((e, groups, sizes.n), "f4")
    by_row = (shape((rows,), dtype) for dtype in ("i4", "f4", "f4"))
    return jaxaclnn.Int4Weights(*weights), shape((rows, sizes.k), "i1"), shape((e,), "i4"), *by_row


def draw_floats(sizes: Sizes, rows: int) -> tuple[jax.Array, jax.Array]:
    """x and weights in bfloat16, for the peers."""
    keys = jax.random.split(jax.random.key(0))
    x = jax.random.normal(keys[0], (rows, sizes.k), jnp.bfloat16)
    matrix = jax.random.normal(keys[1], (1, sizes.k, sizes.n), jnp.bfloat16)
    return x, jnp.repeat(matrix, sizes.experts, 0)


def ours(
    weights: Any, x: Any, sizes: Any, index: Any, x_scale: Any, routing: Any, **options: Any
) -> jax.Array:
    options |= {"num_rows": len(x) // TOP, "x_scale": x_scale, "routing_weights": routing}
    return jaxaclnn.grouped_matmul_finalize_routing(x, weights, sizes, index, **options)


def plain(
    weights: Any, x: Any, sizes: Any, index: Any, x_scale: Any, routing: Any, **options: Any
) -> jax.Array:
    """`ours` without the combine."""
    return jaxaclnn.grouped_matmul(x, weights, sizes, x_scale=x_scale, **options)


def queued_timer(function: Callable[..., Any], *arrays: Any) -> timing.Timer:
    """Times several calls in a row, since waiting for a device takes as long as a short kernel."""
    compiled = jax.jit(function).lower(*arrays).compile()

    def run() -> float:
        start = time.perf_counter()
        jax.block_until_ready([compiled(*arrays) for _ in range(QUEUED_CALLS)])
        return (time.perf_counter() - start) / QUEUED_CALLS

    return run
