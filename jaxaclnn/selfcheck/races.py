"""The calls that the self-check times, each with what JAX itself offers for the job.

Widths are those of production models. A CPU gets fewer tokens and experts.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax

import jaxaclnn
from jaxaclnn.selfcheck.cases import ranks

_TOP = 8


@dataclass(frozen=True)
class Race:
    """Both `run(backend, *arrays)` and `peer(*arrays)` take what `draw()` gives."""

    name: str
    draw: Callable[[], tuple[Any, ...]]
    run: Callable[..., Any]
    peer_name: str
    peer: Callable[..., Any]


def races(platform: str) -> list[Race]:
    """For a device of this platform."""
    sequences, experts, rows = (1, 4, 256) if platform == "cpu" else (16, 32, 16384)
    dense: Any = "cudnn" if platform == "gpu" else "xla"
    return [
        _attention(sequences, dense, "forward", lambda function: function),
        _attention(sequences, dense, "both passes", _both_passes),
        _paged(dense),
        _int4(experts, 64),
        _int4(experts, rows),
        _floats(experts, rows),
        _mx(4 * rows if platform == "cpu" else 4096),
        _exchange(rows // _TOP),
    ]


def _normal(*shapes: tuple[int, ...]) -> tuple[jax.Array, ...]:
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return tuple(jax.random.normal(*pair, jnp.bfloat16) for pair in zip(keys, shapes, strict=True))


def _both_passes(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    def step(*arrays: jax.Array) -> Any:
        out, pull_back = jax.vjp(function, *arrays)
        return out, pull_back(out)

    return step


def _attention(sequences: int, dense: Any, label: str, passes: Callable[..., Any]) -> Race:
    def run(backend: str, *arrays: jax.Array) -> Any:
        offsets = jnp.arange(sequences + 1, dtype=jnp.int32) * 1024
        options: dict[str, Any] = {"is_causal": True, "implementation": backend}
        packed = (x.reshape(-1, *x.shape[2:]) for x in arrays)
        return passes(lambda q, k, v: jaxaclnn.varlen_attention(q, k, v, offsets, **options))(
            *packed
        )

    peer = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation=dense)
    draw = functools.partial(_normal, *((sequences, 1024, heads, 128) for heads in (32, 8, 8)))
    name = f"attention, {sequences} x 1,024, {label}"
    return Race(name, draw, run, f"dot_product_attention, {dense}", passes(peer))


def _paged(dense: Any) -> Race:
    def run(backend: str, query: jax.Array, *caches: jax.Array) -> jax.Array:
        keys, values = (x.reshape(-1, 64, 8, 128) for x in caches)
        table = jnp.arange(len(keys), dtype=jnp.int32).reshape(8, -1)
        paging = table, jnp.arange(9, dtype=jnp.int32), jnp.full(8, 4096, jnp.int32)
        return jaxaclnn.paged_attention(query[:, 0], keys, values, *paging, implementation=backend)

    peer = functools.partial(jax.nn.dot_product_attention, implementation=dense)
    draw = functools.partial(_normal, (8, 1, 32, 128), *[(8, 4096, 8, 128)] * 2)
    return Race("paged attention, 8 x 4,096", draw, run, f"dot_product_attention, {dense}", peer)


def _int4(experts: int, m: int) -> Race:
    def draw() -> tuple[Any, ...]:
        x, weights = _normal((m, 2048), (experts, 2048, 7168))
        index = jax.random.permutation(jax.random.key(0), m) // _TOP
        return jaxaclnn.quantize_int8(x), jaxaclnn.quantize_int4(weights), x, weights, index

    def run(backend: str, rows: Any, weights: Any, *others: jax.Array) -> jax.Array:
        options: dict[str, Any] = {"num_rows": m // _TOP, "x_scale": rows[1]}
        return jaxaclnn.grouped_matmul_finalize_routing(
            rows[0], weights, _even(experts, m), others[-1], implementation=backend, **options
        )

    def peer(_: Any, __: Any, x: jax.Array, weights: jax.Array, index: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(_ragged_dot(x, weights), index, m // _TOP)

    name = f"grouped matmul, int4, {m:,} rows"
    return Race(name, draw, run, "ragged_dot, bfloat16", peer)


def _floats(experts: int, m: int) -> Race:
    def run(backend: str, *arrays: jax.Array) -> Any:
        options: dict[str, Any] = {"group_sizes": _even(experts, m), "implementation": backend}
        return _both_passes(functools.partial(jaxaclnn.grouped_matmul, **options))(*arrays)

    draw = functools.partial(_normal, (m, 2048), (experts, 2048, 2048))
    name = "grouped matmul, bfloat16, both passes"
    return Race(name, draw, run, "ragged_dot", _both_passes(_ragged_dot))


def _even(experts: int, m: int) -> jax.Array:
    return jnp.full(experts, m // experts, jnp.int32)


def _ragged_dot(x: jax.Array, weights: jax.Array) -> jax.Array:
    return lax.ragged_dot(
        x, weights, _even(len(weights), len(x)), preferred_element_type=jnp.float32
    )


def _mx(k: int) -> Race:
    def draw() -> tuple[Any, ...]:
        floats = _normal((k, 2048), (k, 2048))
        return jnp.zeros((2048, 2048), jnp.float32), [*map(jaxaclnn.mx_quantize, floats)], floats

    def run(backend: str, acc: jax.Array, operands: Any, _: Any) -> jax.Array:
        return jaxaclnn.mx_matmul_add(acc, *operands, implementation=backend)

    def peer(acc: jax.Array, _: Any, floats: Any) -> jax.Array:
        return acc + jnp.dot(floats[0].T, floats[1], preferred_element_type=jnp.float32)

    return Race(f"MX matmul, k of {k:,}", draw, run, "dot, bfloat16", peer)


def _exchange(tokens: int) -> Race:
    """Every rank sends its tokens to 8 of 64 experts. The peer sends as many rows, evenly."""
    mesh = ranks()
    on_ranks = jax.shard_map(mesh=mesh, in_specs=P("ranks"), out_specs=P("ranks"))

    def draw() -> tuple[Any, ...]:
        (x,) = _normal((mesh.size * tokens, 7168))
        ids = jax.random.randint(jax.random.key(0), (len(x), _TOP), 0, 64, jnp.int32)
        return jax.device_put((x, ids), jax.NamedSharding(mesh, P("ranks")))

    def run(backend: str, *arrays: jax.Array) -> jax.Array:
        options: dict[str, Any] = {"axis_name": "ranks", "implementation": backend}
        options["num_experts"] = 64
        return on_ranks(lambda x, ids: jaxaclnn.attention_to_ffn(x, ids, **options).rows)(*arrays)

    def peer(x: jax.Array, _: jax.Array) -> jax.Array:
        return lax.all_to_all(jnp.repeat(x, _TOP, 0), "ranks", 0, 0, tiled=True)

    return Race(
        f"exchange, {mesh.size} x {tokens:,} tokens", draw, run, "all_to_all", on_ranks(peer)
    )
