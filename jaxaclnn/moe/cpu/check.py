"""Calls on which a new build must agree with the XLA path before it is trusted."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn.ffi.cpu.kernels import Call, Comparison
from jaxaclnn.moe.cpu import passes
from jaxaclnn.moe.problem import Combine, Problem
from jaxaclnn.moe.weights import Int4Weights, Int8Weights
from jaxaclnn.moe.xla import passes as xla_passes
from jaxaclnn.moe.xla.tiles import GroupedMatmulTiles

# The experts have rows for every height of tile, and no other size fits a tile.
_COUNTS, _M, _K, _N = (1, 0, 2, 3, 4, 5, 17), 33, 278, 200
_TILES = GroupedMatmulTiles((8,))


def comparisons(call: Call) -> Iterator[Comparison]:
    rng, experts = np.random.default_rng(0), len(_COUNTS)

    def floats(*shape: int, dtype: Any = np.float32) -> Any:
        return rng.standard_normal(shape).astype(dtype)

    def integers(*shape: int, dtype: Any) -> Any:
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    offsets: Any = np.cumsum([0, *_COUNTS], dtype=np.int32)
    tokens: Any = rng.integers(-1, 9, _M, np.int32)
    x, combine = integers(_M, _K, dtype=np.int8), Combine(tokens, floats(_M), 9)
    int4 = Int4Weights(integers(experts, _K, _N // 8, dtype=np.int32), *floats(2, experts, 2, _N))
    int8 = Int8Weights(integers(experts, _K, _N, dtype=np.int8), floats(experts, 1, _N))
    low = Problem(
        floats(_M, _K, dtype=jnp.bfloat16), floats(experts, _K, _N, dtype=jnp.bfloat16), offsets
    )
    mixed = floats(_M, _K, dtype=np.float16), floats(experts, _N, _K)
    problems = {
        "int4": Problem(x, int4, offsets, floats(_M), combine, floats(experts, _N)),
        "int8": Problem(x, int8, offsets),
        "bfloat16": low,
        "transposed": Problem(*mixed, offsets, transposed=True),
    }
    own = functools.partial(passes.forward, call, tiles=None)
    portable = functools.partial(xla_passes.forward, tiles=_TILES)
    for name, problem in problems.items():
        results = (jax.jit(forward)(problem) for forward in (own, portable))
        yield Comparison(f"the product with {name} weights", next(results), next(results), 1e-5)

    d_rows = floats(_M, _N, dtype=jnp.bfloat16)
    got = jax.jit(functools.partial(passes.weight_gradient, call, tiles=None))(low, d_rows)
    wanted = jax.jit(functools.partial(xla_passes.weight_gradient, tiles=_TILES))(low, d_rows)
    yield Comparison("the weights' gradient", got, wanted, 2**-8)
