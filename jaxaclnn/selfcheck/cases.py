"""The calls that the self-check compares: small, ragged, and with NaN in their padding."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxaclnn


@dataclass(frozen=True)
class Case:
    """`run(backend, *draw(rng))` gives the forward results, and the gradients if there are any."""

    name: str
    draw: Callable[[np.random.Generator], tuple[Any, ...]]
    run: Callable[..., tuple[Any, Any]]
    tolerance: float  # as a share of the reference's largest magnitude


def cases() -> list[Case]:
    def attend(name: str, dtype: Any, tolerance: float, **options: Any) -> Case:
        draw = functools.partial(_draw_attention, dtype)
        run = functools.partial(_attention, options)
        return Case(f"attention, {name}", draw, run, tolerance)

    causal = {"is_causal": True, "align": "bottom_right"}
    terms = {
        "alibi_slopes": np.array([0.5, 0.03], np.float32),
        "sinks": np.array([1, -1], np.float32),
    }
    window = {"local_window_size": (70, 9), "align": "top_left"}
    capped = {"logit_softcap": 3.0, "dropout_rate": 0.2}
    return [
        attend("causal, bfloat16", jnp.bfloat16, 2e-2, **causal),
        attend("prefix, float32", jnp.float32, 1e-4, **causal, prefix_lengths=[90, 0, 0, 5]),
        attend("window, ALiBi, sinks, float16", jnp.float16, 4e-3, **window, **terms),
        attend("soft cap, dropout, bfloat16", jnp.bfloat16, 2e-2, **capped),
        # Ascend rounds the partial products to float16.
        Case("grouped matmul, int4", functools.partial(_draw_int4, 512, 1024), _int4, 2e-3),
        Case("grouped matmul, CANN's size", functools.partial(_draw_int4, 2048, 7168), _int4, 2e-3),
        Case("grouped matmul, float32", _draw_floats, _floats, 1e-4),
        Case("MX matmul", _draw_mx, _mx, 1e-4),
        Case("MX linear layer", _draw_linear, _linear, 1e-4),
    ]


def _draw_attention(dtype: Any, rng: np.random.Generator) -> tuple[Any, ...]:
    def rows(total: int, used: int, heads: int) -> np.ndarray:
        x = rng.standard_normal((total, heads, 128))
        x[used:] = np.nan
        return x.astype(dtype)

    arrays = rows(256, 241, 2), rows(320, 300, 1), rows(320, 300, 1), rows(256, 241, 2)
    return (
        *arrays,
        np.array([0, 150, 150, 151, 241], np.int32),
        np.array([0, 200, 203, 240, 300], np.int32),
    )


def _attention(options: dict[str, Any], backend: str, *arrays: Any) -> tuple[Any, Any]:
    query, key, value, d_out, *offsets = arrays
    if "dropout_rate" in options:
        options = options | {"dropout_key": jax.random.key(0)}

    def attend(query: Any, key: Any, value: Any) -> Any:
        return jaxaclnn.varlen_attention(
            query, key, value, *offsets, return_lse=True, implementation=backend, **options
        )

    out, pull_back, lse = jax.vjp(attend, query, key, value, has_aux=True)
    return (out, lse), pull_back(d_out)


def _draw_routing(rng: np.random.Generator) -> tuple[Any, ...]:
    routing_weights = rng.random(48, np.float32)
    routing_weights[43:] = np.nan
    return np.array([5, 0, 38], np.int32), rng.integers(0, 20, 48, np.int32), routing_weights


def _finalize(backend: str, sizes: Any, index: Any, factors: Any, x: Any, weights: Any) -> Any:
    return jaxaclnn.grouped_matmul_finalize_routing(
        x, weights, sizes, index, num_rows=20, routing_weights=factors, implementation=backend
    )


def _draw_int4(k: int, n: int, rng: np.random.Generator) -> tuple[Any, ...]:
    words = rng.integers(-(2**31), 2**31, (3, k, n // 8), np.int32)
    scale = rng.random((3, 1, n), np.float32) / 64
    return *_draw_routing(rng), rng.integers(-128, 128, (48, k), np.int8), words, scale


def _int4(backend: str, *arrays: Any) -> tuple[Any, None]:
    sizes, index, factors, x, words, scale = arrays
    weights = jaxaclnn.Int4Weights.from_packed(words, scale)
    return _finalize(backend, sizes, index, factors, x, weights), None


def _draw_floats(rng: np.random.Generator) -> tuple[Any, ...]:
    shapes = (48, 64), (3, 64, 72), (20, 72)
    return *_draw_routing(rng), *(rng.standard_normal(shape, np.float32) for shape in shapes)


def _floats(backend: str, *arrays: Any) -> tuple[Any, Any]:
    *routing, x, weights, d_out = arrays
    out, pull_back = jax.vjp(functools.partial(_finalize, backend, *routing), x, weights)
    return out, pull_back(d_out)


def _draw_mx(rng: np.random.Generator) -> tuple[Any, ...]:
    def operand(columns: int, dtype: Any) -> jaxaclnn.MXArray:
        elements: Any = rng.standard_normal((150, columns)).astype(dtype)
        codes: Any = rng.integers(120, 130, (5, columns), np.uint8)
        return jaxaclnn.MXArray(elements, codes)

    acc = rng.standard_normal((140, 260), np.float32)
    return acc, operand(140, jnp.float8_e4m3fn), operand(260, jnp.float8_e5m2)


def _mx(backend: str, *arrays: Any) -> tuple[Any, None]:
    return jaxaclnn.mx_matmul_add(*arrays, implementation=backend), None


def _draw_linear(rng: np.random.Generator) -> tuple[Any, ...]:
    return tuple(rng.standard_normal((128, 128), np.float32) for _ in range(3))


def _linear(backend: str, x: Any, weight: Any, d_out: Any) -> tuple[Any, Any]:
    linear = functools.partial(jaxaclnn.mx_linear, implementation=backend)
    out, pull_back = jax.vjp(linear, x, weight)
    return out, pull_back(d_out)
