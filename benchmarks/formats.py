"""Each format of quantized weights: decoding against memory, and many rows against floats."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxaclnn
from benchmarks import timing
from benchmarks.peers import Ask
from benchmarks.read import read


def _int4(w: jax.Array, size: int, zero_points: bool = False) -> jaxaclnn.Int4Weights:
    weights = jaxaclnn.quantize_int4(w, group_size=math.gcd(size, w.shape[1]))
    return jaxaclnn.Int4Weights(
        weights.packed, weights.scale, -weights.scale if zero_points else None
    )


FORMATS: dict[str, Callable[[jax.Array], Any]] = {
    "int4 by 128": lambda w: _int4(w, 128),
    "int4 by 128, zero points": lambda w: _int4(w, 128, zero_points=True),
    "int4 by 32": lambda w: _int4(w, 32),
    "int8": jaxaclnn.quantize_int8_weights,
    "MXFP4": jaxaclnn.quantize_mxfp4,
    "NVFP4": jaxaclnn.quantize_nvfp4,
    "block FP8": jaxaclnn.quantize_fp8,
}
FLOATS = "float32", "bfloat16"
SHAPES = {"Qwen3-30B-A3B": (2048, 1536), "gpt-oss": (2880, 2880)}
DECODED_BYTES = 200e6  # several times the last cache


def drawn(*shape: int, dtype: str = "float32") -> jax.Array:
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    return jnp.asarray(values * (40 if dtype == "int8" else 1)).astype(dtype)


def repeated(weights: Any, experts: int) -> Any:
    return jax.tree.map(lambda part: jnp.repeat(part, experts, 0), weights)


def decoding(model: str) -> None:
    k, n = SHAPES[model]
    timing.heading(f"One row an expert, at {model}'s k {k} and n {n}: time over reading")
    for name, quantize in FORMATS.items():
        one = quantize(drawn(1, k, n))
        experts = int(DECODED_BYTES / sum(part.nbytes for part in jax.tree.leaves(one)))
        weights, sizes = repeated(one, experts), jnp.ones(experts, jnp.int32)
        types = FLOATS if isinstance(one, jaxaclnn.Fp8Weights) else ("int8", *FLOATS)
        timers = {
            dtype: timing.timer(
                jaxaclnn.grouped_matmul, drawn(experts, k, dtype=dtype), weights, sizes
            )
            for dtype in types
        }
        seconds = timing.race({**timers, "read": timing.timer(read, weights)})
        for dtype in types:
            most = 1.5 if dtype == "int8" else 2.5
            timing.slowdown(f"{name}, {dtype} rows", seconds[dtype], seconds["read"], most)


def transposed(d_out: jax.Array, weights: Any, sizes: jax.Array, x: jax.Array) -> jax.Array:
    """XLA drops the forward product, which this gradient does not need."""
    return jax.vjp(lambda x: jaxaclnn.grouped_matmul(x, weights, sizes), x)[1](d_out)[0]


def many_rows(model: str, experts: int = 8, rows: int = 128) -> None:
    (k, n), sizes = SHAPES[model], jnp.full(experts, rows, jnp.int32)
    timing.heading(f"{rows} rows an expert, at {model}'s sizes: speed over float weights'")
    matrix, d_out = drawn(1, k, n), drawn(experts * rows, n)
    quantized = {name: repeated(quantize(matrix), experts) for name, quantize in FORMATS.items()}
    for dtype, direction in itertools.product(FLOATS, ("forward", "transposed")):
        x, floats = drawn(experts * rows, k, dtype=dtype), repeated(matrix.astype(dtype), experts)
        timers = {
            name: timing.timer(jaxaclnn.grouped_matmul, x, weights, sizes)
            if direction == "forward"
            else timing.timer(transposed, d_out, weights, sizes, x)
            for name, weights in {"floats": floats, **quantized}.items()
        }
        seconds = timing.race(timers, rounds=9)
        for name in FORMATS:
            label = f"{name}, {dtype} rows, {direction}"
            timing.speedup(label, seconds[name], seconds["floats"], least=0.85)


def scratch(experts: int = 128, top: int = 8, tokens: int = 256) -> None:
    width, inner = 2048, 768
    timing.heading("A layer of Qwen3-30B-A3B's sizes, 256 tokens, both passes: scratch over 200 MB")

    def both_passes(x: jax.Array, routing: jax.Array, ids: jax.Array, up: Any, down: Any) -> Any:
        def layer(x: jax.Array, routing: jax.Array) -> jax.Array:
            return jaxaclnn.expert_layer(x, ids, routing, up, down, quantize_activations=False)

        out, pull_back = jax.vjp(layer, x, routing)
        return out, pull_back(out)

    shape = jax.ShapeDtypeStruct
    choices = shape((tokens, top), jnp.float32), shape((tokens, top), jnp.int32)
    for name, quantize in FORMATS.items():
        matrices = (
            jax.eval_shape(quantize, shape((experts, *sizes), jnp.float32))
            for sizes in ((width, 2 * inner), (inner, width))
        )
        lowered = jax.jit(both_passes).lower(
            shape((tokens, width), jnp.float32), *choices, *matrices
        )
        megabytes = lowered.compile().memory_analysis().temp_size_in_bytes / 1e6
        timing.line(name, megabytes / 200, f"{megabytes:.0f} MB", most=1)


def main(ask: Ask | None) -> None:
    for model in SHAPES:
        if jax.default_backend() == "cpu":  # where the native loop reads
            decoding(model)
        many_rows(model)
    scratch()
