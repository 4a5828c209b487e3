"""Attention on padded batches, with the signatures of `jax.nn` and of Flax."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn import arguments
from jaxaclnn.arguments import ArrayInput
from jaxaclnn.attention import api, checks, packing, vjp
from jaxaclnn.errors import require


def dot_product_attention(
    query: ArrayInput,
    key: ArrayInput,
    value: ArrayInput,
    bias: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayInput | None = None,
    key_value_seq_lengths: ArrayInput | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: vjp.Implementation = None,
    return_residual: bool = False,
) -> Any:
    """A drop-in for `jax.nn.dot_product_attention` that spends no time on padding.

    Query is [B, T, N, D] and key and value are [B, S, Nkv, D], or all lack the first axis. `bias`
    and `mask` broadcast to [B, N, T, S] and are never expanded. The lengths may be traced;
    so may `scale`, which is then multiplied into the query.

    It differs from JAX's in that a row with no visible key gives zeros and not the mean of the
    values, padding may hold NaN, the residual has a gradient and is -inf on empty rows, value's
    head size is free, and `implementation` names one of this library's back ends.

    >>> q, v = jnp.zeros((1, 3, 1, 1)), jnp.array([2.0, 4.0, 9.0]).reshape(1, 3, 1, 1)
    >>> jaxaclnn.dot_product_attention(q, q, v, key_value_seq_lengths=[2]).ravel().tolist()
    [3.0, 3.0, 3.0]
    """
    out, lse = _attend(
        "dot_product_attention",
        (query, key, value),
        {"bias": bias, "mask": mask},
        (query_seq_lengths, key_value_seq_lengths),
        implementation,
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
    )
    wanted = arguments.static_bool("return_residual", return_residual)
    return (out, lse.astype(out.dtype)) if wanted else out


def flax_attention(
    query: ArrayInput,
    key: ArrayInput,
    value: ArrayInput,
    bias: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    is_causal: bool = False,
    *,
    lengths: ArrayInput | None = None,
    implementation: vjp.Implementation = None,
    **options: Any,
) -> jax.Array:
    """An `attention_fn` for `flax.nnx.MultiHeadAttention`, on [batch..., length, heads, size].

    The positional arguments are Flax's. Every `precision` is met, since products always run at
    their operands' full precision. Dropout draws other bits than Flax's. `sow_weights` is refused,
    because the weights never exist as one array. Bind the rest with `functools.partial`:

    Args:
        lengths: [batch...] lengths of right-padded sequences, for queries and keys alike. Unlike
            a mask, they save the padding's time.
        implementation: as in `varlen_attention`.
        **options: its `scale`, `local_window_size`, `alibi_slopes`, `logit_softcap` and `sinks`.
            A window and ALiBi need as many queries as keys, which rules out `decode=True`.
    """
    require(module is None, "module", "sow_weights=True", "False: the weights are never stored")
    allowed = ("scale", "local_window_size", "alibi_slopes", "logit_softcap", "sinks")
    for name in options:
        require(name in allowed, name, "an unknown option", f"one of {', '.join(allowed)}")
    arrays = [
        arguments.raw_array(*named) for named in zip(_NAMES, (query, key, value), strict=True)
    ]
    for name in ("local_window_size", "alibi_slopes"):
        placed = options.get(name) is None or arrays[0].shape[-3:-2] == arrays[1].shape[-3:-2]
        expected = "None, since Flax does not say where the queries lie; pass a mask instead"
        require(placed, name, "a value with a key cache or cross-attention", expected)
    dtype = jnp.result_type(*arrays) if dtype is None else dtype
    if mask is not None:  # Flax's masks are floats
        mask = arguments.raw_array("mask", mask) != 0
    return _attend(
        "flax_attention",
        tuple(jnp.asarray(x, dtype) for x in arrays),
        {"bias": bias, "mask": mask},
        (lengths, lengths),
        implementation,
        length_names=("lengths", "lengths"),
        broadcast_dropout=arguments.static_bool("broadcast_dropout", broadcast_dropout),
        is_causal=is_causal,
        dropout_rate=0.0 if arguments.static_bool("deterministic", deterministic) else dropout_rate,
        dropout_key=dropout_rng,
        **options,
    )[0]


_NAMES = ("query", "key", "value")


def _attend(
    operator: str,
    arrays: tuple[Any, ...],
    tables: dict[str, Any],
    lengths: tuple[Any, Any],
    implementation: Any,
    length_names: tuple[str, str] = ("query_seq_lengths", "key_value_seq_lengths"),
    broadcast_dropout: bool = False,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    """The output and the log-sum-exp, in the query's batch shape."""
    query, key, value = (arguments.array(*named) for named in zip(_NAMES, arrays, strict=True))
    require(query.ndim >= 3, "query", f"shape {query.shape}", "[batch..., length, heads, size]")
    batch = query.shape[:-3]
    for name, x in (("key", key), ("value", value)):
        fits = x.ndim == query.ndim and x.shape[:-2] == (*batch, key.shape[-3])
        require(fits, name, f"shape {x.shape}", f"the batch axes {batch}, then key's length")

    for name, x in zip(_NAMES, (query, key, value), strict=True):
        checks.split_by_heads_only(name, x)

    rows, query_offsets = _packed(query, length_names[0], lengths[0])
    (keys, key_offsets), (values, _) = (
        _packed(x, length_names[1], lengths[1]) for x in (key, value)
    )
    pairs = query.shape[-3], key.shape[-3]
    if isinstance(options.get("scale"), jax.core.Tracer):  # back ends take a static one
        factor = arguments.factors("scale", options["scale"])
        arguments.shape("scale", factor)
        rows, options["scale"] = (rows.astype(jnp.float32) * factor).astype(rows.dtype), 1.0
    options |= {name: _table(name, x, batch, pairs) for name, x in tables.items() if x is not None}
    problem, operands = api.describe(
        rows, keys, values, query_offsets, key_offsets, align="top_left", **options
    )
    problem = dataclasses.replace(problem, shared_dropout=broadcast_dropout)
    result, lse = vjp.attention(vjp.request(operator, implementation), problem, operands)
    out = result.out
    if lengths[0] is not None:
        live = packing.unpack(jnp.ones((len(rows), 1), bool), query_offsets, pairs[0])
        out, lse = (packing.unpack(x, query_offsets, pairs[0]) for x in (out, lse))
        lse = jnp.where(live, lse, -jnp.inf)
    return out.reshape(*query.shape[:-1], value.shape[-1]), lse.reshape(query.shape[:-1])


def _packed(x: jax.Array, name: str, lengths: Any) -> tuple[jax.Array, Any]:
    count, longest = math.prod(x.shape[:-3]), x.shape[-3]
    if lengths is None:
        return x.reshape(count * longest, *x.shape[-2:]), np.arange(count + 1) * longest
    lengths = arguments.indices(name, lengths)
    lengths = lengths.ravel() if lengths.shape == x.shape[:-3] else lengths
    return packing.pack_named(name, x.reshape(count, *x.shape[-3:]), lengths, count * longest)


def _table(name: str, value: Any, batch: tuple[int, ...], pairs: tuple[int, int]) -> Any:
    """A mask or bias that broadcasts to [batch..., N, T, S], with one batch axis."""
    table = arguments.booleans(name, value) if name == "mask" else arguments.array(name, value)
    rank, expected = max(len(batch), 1) + 3, f"it to broadcast to {(*batch, 'heads', *pairs)}"
    require(table.ndim <= rank, name, f"shape {table.shape}", expected)
    shape = (1,) * (rank - table.ndim) + table.shape
    sizes = zip((*shape[:-3], *shape[-2:]), (*(batch or (1,)), *pairs), strict=True)
    require(all(got in (1, full) for got, full in sizes), name, f"shape {table.shape}", expected)
    leading = (1,) * len(shape[:-3]) if math.prod(shape[:-3]) == 1 else batch
    spread = jnp.broadcast_to(table.reshape(shape), (*leading, *shape[-3:]))
    return spread.reshape(math.prod(leading), *shape[-3:])
