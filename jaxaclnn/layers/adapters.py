"""Attention on padded batches, with the signatures of `jax.nn` and of Flax."""

import dataclasses
import math
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxaclnn.attention import backends, checks, vjp
from jaxaclnn.attention.description import WindowSize, describe
from jaxaclnn.attention.formula import ranges
from jaxaclnn.attention.options import PaddedOptions
from jaxaclnn.attention.problem import Lengths, Problem, Ranges
from jaxaclnn.core import arguments, sharding
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.core.export import names_symbolic_sizes
from jaxaclnn.dispatch.layouts import Split, checked_split, require_distinct
from jaxaclnn.errors import require

_NAMES = ("query", "key", "value")
_SCORE_OPTIONS = ("scale", "local_window_size", "alibi_slopes", "logit_softcap", "sinks")
_OPTIONS = (*_SCORE_OPTIONS, "segment_ids", "split")  # of `flax_attention`


@overload
def dot_product_attention(
    query: ArrayInput,
    key: ArrayInput,
    value: ArrayInput,
    bias: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[PaddedOptions],
) -> jax.Array: ...
@overload
def dot_product_attention(
    query: ArrayInput,
    key: ArrayInput,
    value: ArrayInput,
    bias: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    *,
    return_residual: Literal[True],
    **options: Unpack[PaddedOptions],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def dot_product_attention(
    query: ArrayInput,
    key: ArrayInput,
    value: ArrayInput,
    bias: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    *,
    return_residual: bool,
    **options: Unpack[PaddedOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
@names_symbolic_sizes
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
    local_window_size: WindowSize = None,
    implementation: backends.Implementation = None,
    return_residual: bool = False,
    segment_ids: ArrayInput | None = None,
    split: Split | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """A drop-in for `jax.nn.dot_product_attention` that spends no time on padding.

    Query is [B, T, N, D] and key and value are [B, S, Nkv, D], or all lack the first axis. `bias`
    and `mask` broadcast to [B, N, T, S] and are never expanded. The lengths and the window may be
    traced; so may `scale`, which is then multiplied into the query. That could leave float16's
    range, so such a call runs in float32, unless it names the GPU kernels.

    It differs from JAX's in that a row with no visible key gives zeros and not the mean of the
    values, padding may hold NaN, the residual has a gradient and is -inf on empty rows, value's
    head size is free, and `implementation` names one of this library's back ends.

    Args:
        segment_ids: integers [B, T], for self-attention on packed rows. Each run of equal ids in a
            row attends only to itself, and a negative id is padding, wherever it is.
        split: `{"batch": mesh axes, "heads": mesh axes}`, for a TPU mesh with automatic axes.
            Everywhere else the call follows its arrays' shardings by itself.

    Examples:
        >>> q, v = jnp.zeros((1, 3, 1, 1)), jnp.array([2.0, 4.0, 9.0]).reshape(1, 3, 1, 1)
        >>> jaxaclnn.dot_product_attention(q, q, v, key_value_seq_lengths=[2]).ravel().tolist()
        [3.0, 3.0, 3.0]
    """
    wanted = arguments.static_bool("return_residual", return_residual)
    out, lse = _attend(
        "dot_product_attention",
        (query, key, value),
        {"bias": bias, "mask": mask},
        (query_seq_lengths, key_value_seq_lengths),
        implementation,
        return_lse=wanted,
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        segment_ids=segment_ids,
        split=split,
    )
    return out if lse is None else (out, lse)


@names_symbolic_sizes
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
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: Any = None,
    is_causal: bool = False,
    *,
    lengths: ArrayInput | None = None,
    implementation: backends.Implementation = None,
    **options: Any,
) -> jax.Array:
    """An `attention_fn` for `flax.nnx.MultiHeadAttention`, on [batch..., length, heads, size].

    The positional arguments are Flax's. Every `precision` is met, since products always run at
    their operands' full precision. Dropout draws other bits than Flax's. `sow_weights` is refused,
    because the weights never exist as one array. Give `is_causal` to the layer's call, since Flax
    overrides one that is bound here. Bind the rest with `functools.partial`:

    Args:
        lengths: [batch...] lengths of right-padded sequences, for queries and keys alike. Unlike
            a mask, they save the padding's time.
        implementation: as in `varlen_attention`.
        **options: its `scale`, `local_window_size`, `alibi_slopes`, `logit_softcap` and `sinks`,
            and `dot_product_attention`'s `segment_ids` and `split`. A window and ALiBi need as
            many queries as keys, which rules out `decode=True`.
    """
    require(module is None, "module", "sow_weights=True", "False: the weights are never stored")
    for name in options:
        require(name in _OPTIONS, name, "an unknown option", f"one of {', '.join(_OPTIONS)}")
    arrays = [
        arguments.raw_array(*named) for named in zip(_NAMES, (query, key, value), strict=True)
    ]
    for name in ("local_window_size", "alibi_slopes"):
        placed = options.get(name) is None or arrays[0].shape[-3:-2] == arrays[1].shape[-3:-2]
        expected = "None, since Flax does not say where the queries lie; pass a mask instead"
        require(placed, name, "a value with a key cache or cross-attention", expected)
    if arguments.static_bool("is_causal", is_causal) and min(x.ndim for x in arrays) >= 3:
        is_causal = _needs_causal_mask(arrays[0].shape[-3], arrays[1].shape[-3], mask is not None)
    dtype = jnp.result_type(*arrays) if dtype is None else dtype
    if mask is not None:  # Flax's masks are floats
        mask = arguments.raw_array("mask", mask).astype(bool)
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


def _needs_causal_mask(queries: int, keys: int, masked: bool) -> bool:
    """Flax counts queries from the first key, which is wrong for those that follow a cache."""
    if queries >= keys or not (masked or queries == 1):
        return True
    got = f"True for {queries} queries and {keys} keys"
    expected = "False and a causal mask, since Flax does not say where in a cache the queries lie"
    require(masked and queries <= 1, "is_causal", got, expected)
    return False  # the newest token sees all that the mask leaves of the cache


def _attend(
    operator: str,
    arrays: tuple[Any, ...],
    tables: dict[str, Any],
    lengths: tuple[Any, Any],
    implementation: Any,
    length_names: tuple[str, str] = ("query_seq_lengths", "key_value_seq_lengths"),
    broadcast_dropout: bool = False,
    return_lse: bool = False,
    segment_ids: Any = None,
    split: Any = None,
    **options: Any,
) -> tuple[jax.Array, jax.Array | None]:
    """The output, and the log-sum-exp if it is wanted, in the query's batch shape."""
    query, key, value = (arguments.array(*named) for named in zip(_NAMES, arrays, strict=True))
    require(query.ndim >= 3, "query", f"shape {query.shape}", "[batch..., length, heads, size]")
    batch = query.shape[:-3]
    for name, x in (("key", key), ("value", value)):
        fits = x.ndim == query.ndim and x.shape[:-2] == (*batch, key.shape[-3])
        require(fits, name, f"shape {x.shape}", f"the batch axes {batch}, then key's length")

    for name, x in zip(_NAMES, (query, key, value), strict=True):
        checks.whole_sequences(name, x)

    count, pairs = math.prod(batch), (query.shape[-3], key.shape[-3])
    rows, keys, values = (sharding.merged(x, len(batch) + 1) for x in (query, key, value))
    named = require_distinct(checked_split(split, query, batch=count, heads=query.shape[-2]))
    request = backends.request(operator, implementation, named)
    if isinstance(options.get("scale"), jax.core.Tracer):  # back ends take a static one
        factor = arguments.factors("scale", options["scale"])
        arguments.shape("scale", factor)
        is_half = all(x.dtype == jnp.float16 for x in (rows, keys, values))
        on_gpu = (request.name or "").startswith(("pallas_gpu", "pallas_ampere"))
        if is_half and not on_gpu:  # those take no float32
            rows, keys, values = (x.astype(jnp.float32) for x in (rows, keys, values))
        rows, options["scale"] = (rows.astype(jnp.float32) * factor).astype(rows.dtype), 1.0
    options |= {name: _table(name, x, batch, pairs) for name, x in tables.items() if x is not None}
    offsets = (np.arange(count + 1) * size for size in pairs)
    problem, operands = describe(
        rows, keys, values, *offsets, align="top_left", is_padded_batch=True, **options
    )
    problem = dataclasses.replace(problem, shared_dropout=broadcast_dropout)
    if any(given is not None for given in lengths):
        expected = f"None with {length_names[0]}; give the padding a negative id instead"
        require(segment_ids is None, "segment_ids", "a value", expected)
        used = (_lengths(*side, batch) for side in zip(length_names, lengths, pairs, strict=True))
        problem = dataclasses.replace(problem, lengths=Lengths(*used))
    elif segment_ids is not None:
        problem = dataclasses.replace(problem, segments=_segments(segment_ids, batch, pairs))

    def padded(x: jax.Array) -> jax.Array:
        return sharding.unmerged(x.astype(query.dtype), query, len(batch) + 1)

    if return_lse:
        result, lse = vjp.attention(request, problem, operands)
        return padded(result.out), padded(lse)
    out = vjp.output(request, problem, operands)
    if operands.sinks is not None:  # which would otherwise learn from the cotangent of padding
        out = jnp.where(sharding.like(out, _is_live(problem, pairs[0]))[:, None, None], out, 0)
    return padded(out), None


def _lengths(name: str, value: Any, longest: int, batch: tuple[int, ...]) -> jax.Array:
    """One for each sequence. Traced ones are clipped to their buffer."""
    if value is None:
        return jnp.full(math.prod(batch), longest, jnp.int32)
    lengths = arguments.indices(name, value)
    if lengths.shape == batch:
        lengths = sharding.merged(lengths, len(batch))
    arguments.shape(name, lengths, sequences=math.prod(batch))
    inside = (lengths >= 0) & (lengths <= longest)
    lengths = arguments.expect(name, lengths, inside, f"lengths from 0 to {longest}")
    return jnp.clip(lengths, 0, longest)


def _segments(value: Any, batch: tuple[int, ...], pairs: tuple[int, int]) -> Ranges:
    ids, shape = arguments.indices("segment_ids", value), (*batch, pairs[0])
    expected = "None, or as many queries as keys"
    require(pairs[0] == pairs[1], "segment_ids", f"a value with {pairs[1]} keys", expected)
    require(ids.shape == shape, "segment_ids", f"shape {ids.shape}", f"shape {shape}")
    *_, tokens = spec = sharding.spec_of(ids)
    expected = "only the batch to be split"
    require(sharding.shards(ids, tokens) == 1, "segment_ids", f"the sharding {spec}", expected)
    rows = sharding.merged(jnp.asarray(ids), len(batch))
    return Ranges(*(sharding.merged(edges, 2) for edges in ranges.of_segments(rows)))


def _is_live(problem: Problem, longest: int) -> jax.Array:
    """For each packed row, whether it is no padding."""
    if problem.segments is not None:
        return problem.segments.stop > problem.segments.start
    if problem.lengths is None:
        return jnp.ones((problem.query_offsets.size - 1) * longest, bool)
    place = jnp.arange(longest, dtype=jnp.int32)[None]
    return sharding.merged(place < problem.lengths.queries[:, None], 2)


def _table(name: str, value: Any, batch: tuple[int, ...], pairs: tuple[int, int]) -> Any:
    """A mask or bias that broadcasts to [batch..., N, T, S], with one batch axis."""
    table = arguments.booleans(name, value) if name == "mask" else arguments.summand(name, value)
    rank, expected = max(len(batch), 1) + 3, f"it to broadcast to {(*batch, 'heads', *pairs)}"
    require(table.ndim <= rank, name, f"shape {table.shape}", expected)
    shape = (1,) * (rank - table.ndim) + table.shape
    sizes = zip((*shape[:-3], *shape[-2:]), (*(batch or (1,)), *pairs), strict=True)
    require(all(got in (1, full) for got, full in sizes), name, f"shape {table.shape}", expected)
    leading = (1,) * len(shape[:-3]) if math.prod(shape[:-3]) == 1 else batch
    spread = jnp.broadcast_to(
        jnp.expand_dims(table, range(rank - table.ndim)), (*leading, *shape[-3:])
    )
    return sharding.merged(spread, len(leading))
