"""The calls that the self-check compares: small, ragged, and with NaN in their padding."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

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
        Case(
            "paged attention, bfloat16", functools.partial(_draw_paged, jnp.bfloat16), _paged, 2e-2
        ),
        Case(
            "paged attention, FP8", functools.partial(_draw_paged, jnp.float8_e4m3fn), _paged, 2e-2
        ),
        # Ascend rounds the partial products to float16.
        Case("grouped matmul, int4", functools.partial(_draw_int4, 512, 1024), _int4, 2e-3),
        Case("grouped matmul, CANN's size", functools.partial(_draw_int4, 2048, 7168), _int4, 2e-3),
        *(
            Case(f"grouped matmul, {name}", functools.partial(_draw_floats, name), _floats, limit)
            for name, limit in (("float32", 1e-4), ("bfloat16", 2e-2), ("float16", 4e-3))
        ),
        *(
            Case(
                f"grouped matmul, {name}, bfloat16 rows",
                functools.partial(_draw_decoded, quantize),
                _decoded,
                2e-2,
            )
            for name, quantize in (
                ("MXFP4", jaxaclnn.quantize_mxfp4),
                ("NVFP4", jaxaclnn.quantize_nvfp4),
                ("FP8", jaxaclnn.quantize_fp8),
                ("int4", functools.partial(jaxaclnn.quantize_int4, group_size=32)),
            )
        ),
        # A hidden value that is nearly halfway between two integers may round either way.
        Case("expert layer, int4", _draw_layer, _layer, 1e-2),
        Case("MX matmul", _draw_mx, _mx, 1e-4),
        Case("MX linear layer", _draw_linear, _linear, 1e-4),
        Case("exchange", _draw_exchange, _exchange, 1e-5),
    ]


def ranks() -> jax.sharding.Mesh:
    """8, 4, 2 or 1 of this process's devices, of the default one's kind."""
    default = jax.config.values["jax_default_device"]
    devices = jax.local_devices(backend=getattr(default, "platform", default))
    return jax.sharding.Mesh(devices[: min(8, 1 << len(devices).bit_length() - 1)], ("ranks",))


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


def _draw_paged(cache: Any, rng: np.random.Generator) -> tuple[Any, ...]:
    """A token with a long context, a chunk of a prompt, and a sequence with nothing to do."""
    lengths, table = np.array([1001, 150, 7], np.int32), rng.permutation(192).astype(np.int32)
    pools = rng.standard_normal((2, 192, 16, 4, 128), np.float32)
    unused = np.arange(1024) >= lengths[:, None]
    pools[:, table] += np.where(unused, np.nan, 0).reshape(192, 16, 1, 1)
    query = rng.standard_normal((80, 8, 128))
    query[71:] = np.nan
    offsets = np.array([0, 1, 71, 71], np.int32)
    return query.astype(jnp.bfloat16), *pools.astype(cache), table.reshape(3, 64), offsets, lengths


def _paged(backend: str, *arrays: Any) -> tuple[Any, None]:
    return jaxaclnn.paged_attention(*arrays, return_lse=True, implementation=backend), None


def _draw_routing(m: int, rng: np.random.Generator) -> tuple[Any, ...]:
    routing_weights = rng.random(m, np.float32)
    routing_weights[-5:] = np.nan
    return np.array([5, 0, m - 10], np.int32), rng.integers(0, 20, m, np.int32), routing_weights


def _finalize(backend: str, sizes: Any, index: Any, factors: Any, x: Any, weights: Any) -> Any:
    return jaxaclnn.grouped_matmul_finalize_routing(
        x, weights, sizes, index, num_rows=20, routing_weights=factors, implementation=backend
    )


def _draw_int4(k: int, n: int, rng: np.random.Generator) -> tuple[Any, ...]:
    return *_draw_routing(48, rng), rng.integers(-128, 128, (48, k), np.int8), _matrices(k, n, rng)


def _matrices(k: int, n: int, rng: np.random.Generator) -> jaxaclnn.Int4Weights:
    words: Any = rng.integers(-(2**31), 2**31, (3, k, n // 8), np.int32)
    scale: Any = rng.random((3, 1, n), np.float32) / 64
    return jaxaclnn.Int4Weights(words, scale)


def _int4(backend: str, *arrays: Any) -> tuple[Any, None]:
    return _finalize(backend, *arrays), None


def _draw_choices(width: int, experts: int, rng: np.random.Generator) -> tuple[Any, ...]:
    """Eight tokens, of which the last is padding."""
    x, weights = rng.standard_normal((8, width), np.float32), rng.random((8, 2), np.float32)
    ids = rng.integers(0, experts, (8, 2), np.int32)
    x[-1], weights[-1], ids[-1] = np.nan, np.nan, -1
    return x, ids, weights


def _draw_layer(rng: np.random.Generator) -> tuple[Any, ...]:
    return *_draw_choices(512, 3, rng), _matrices(512, 1024, rng), _matrices(512, 512, rng)


def _layer(backend: str, *arrays: Any) -> tuple[Any, None]:
    return jaxaclnn.expert_layer(*arrays, implementation=backend), None


def _draw_floats(dtype: str, rng: np.random.Generator, k: int = 72) -> tuple[Any, ...]:
    """One expert's rows fill a kernel's tile, and are more than two of its steps."""
    x, weights = (rng.standard_normal(s).astype(jnp.dtype(dtype)) for s in ((160, k), (3, k, 136)))
    routing, d_out = _draw_routing(160, rng), rng.standard_normal((20, 136), np.float32)
    return *routing, x, weights, d_out


def _floats(backend: str, *arrays: Any) -> tuple[Any, Any]:
    *routing, x, weights, d_out = arrays
    out, pull_back = jax.vjp(functools.partial(_finalize, backend, *routing), x, weights)
    return out, pull_back(d_out)


def _draw_decoded(quantize: Callable[..., Any], rng: np.random.Generator) -> tuple[Any, ...]:
    *routing, x, weights, d_out = _draw_floats("bfloat16", rng, k=288)
    return *routing, x, jax.device_get(quantize(weights)), d_out


def _decoded(backend: str, *arrays: Any) -> tuple[Any, Any]:
    sizes, index, factors, x, weights, d_out = arrays
    out, pull_back = jax.vjp(lambda x: _finalize(backend, sizes, index, factors, x, weights), x)
    return out, pull_back(d_out)


def _draw_mx(rng: np.random.Generator) -> tuple[Any, ...]:
    def operand(columns: int, dtype: Any, extreme: int) -> jaxaclnn.MXArray:
        elements: Any = rng.standard_normal((150, columns)).astype(dtype)
        codes: Any = rng.integers(120, 130, (5, columns), np.uint8)
        codes[3] = extreme  # with the other operand's, an ordinary product
        return jaxaclnn.MXArray(elements, codes)

    acc = rng.standard_normal((140, 260), np.float32)
    return acc, operand(140, jnp.float8_e4m3fn, 2), operand(260, jnp.float8_e5m2, 252)


def _mx(backend: str, *arrays: Any) -> tuple[Any, None]:
    return jaxaclnn.mx_matmul_add(*arrays, implementation=backend), None


def _draw_linear(rng: np.random.Generator) -> tuple[Any, ...]:
    return tuple(rng.standard_normal((128, 128), np.float32) for _ in range(3))


def _linear(backend: str, x: Any, weight: Any, d_out: Any) -> tuple[Any, Any]:
    linear = functools.partial(jaxaclnn.mx_linear, implementation=backend)
    out, pull_back = jax.vjp(linear, x, weight)
    return out, pull_back(d_out)


def _draw_exchange(rng: np.random.Generator) -> tuple[Any, ...]:
    factors, d_out = rng.random(16, np.float32), rng.standard_normal((8, 24), np.float32)
    return *_draw_choices(24, 16, rng), factors, d_out


def _exchange(backend: str, x: Any, ids: Any, weights: Any, factors: Any, d_out: Any) -> Any:
    """There and back. Each expert multiplies by a number, so any mesh gives the same result."""
    options: dict[str, Any] = {"axis_name": "ranks", "implementation": backend}

    @jax.shard_map(mesh=ranks(), in_specs=P("ranks"), out_specs=P("ranks"))
    def round_trip(x: Any, ids: Any, weights: Any, own: Any) -> jax.Array:
        batch = jaxaclnn.attention_to_ffn(x, ids, num_experts=len(factors), **options)
        by_row = jnp.repeat(own, batch.group_sizes, total_repeat_length=len(batch.rows))
        window = jaxaclnn.ffn_to_attention(
            batch.rows * by_row[:, None],
            batch.ranks,
            batch.slots,
            window_shape=ids.shape,
            **options,
        )
        return jaxaclnn.combine_slots(window.data, window.filled, weights)

    out, pull_back = jax.vjp(lambda x: round_trip(x, ids, weights, factors), x)
    return out, pull_back(d_out)
