"""`varlen_attention`: checks the arguments, describes the call and hands it on."""

from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxaclnn import arguments
from jaxaclnn.arguments import ArrayInput, Indices
from jaxaclnn.attention import checks, vjp
from jaxaclnn.attention.problem import Band, Operands, Problem
from jaxaclnn.errors import invalid, missing, require


def varlen_attention(
    query: ArrayInput,
    key: ArrayInput,
    value: ArrayInput,
    cu_seqlens_q: ArrayInput,
    cu_seqlens_kv: ArrayInput | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    local_window_size: int | tuple[int, int] | None = None,
    align: Literal["top_left", "bottom_right"] | None = None,
    prefix_lengths: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    bias: ArrayInput | None = None,
    alibi_slopes: ArrayInput | None = None,
    logit_softcap: float | None = None,
    sinks: ArrayInput | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    head_offset: ArrayInput = 0,
    return_lse: bool = False,
    implementation: vjp.Implementation = None,
) -> Any:
    """Attention over sequences packed end to end, in memory linear in the number of tokens.

    For each sequence and head, with i and j counted inside the sequence:

        s[i, j] = cap(scale * query[i] . key[j]) + bias[i, j] - slope * |i + d - j|
        out[i]  = sum over visible j of dropout(softmax(s[i]))[j] * value[j]

    d is the key count less the query count under `align="bottom_right"`, and otherwise 0.
    Rows past the last sequence, and rows that see no key, give zeros, in gradients too. Arrays,
    offsets and `head_offset` may be traced; the other options are static. Query, key, value,
    bias, slopes and sinks are differentiable in reverse mode.

    Args:
        query: [Tq, N, D] in float16, bfloat16 or float32.
        key: [Tkv, Nkv, D] of the same type. Query head n uses key head n // (N / Nkv).
        value: [Tkv, Nkv, Dv] of the same type.
        cu_seqlens_q: [B + 1] offsets: 0, then the running totals of the lengths.
        cu_seqlens_kv: the same for keys and values; by default `cu_seqlens_q`.
        scale: by default 1 / sqrt(D).
        is_causal: row i sees keys up to i + d.
        local_window_size: (left, right), or one number for both: row i sees keys from
            i + d - left to i + d + right.
        align: "top_left" or "bottom_right". Required when `cu_seqlens_kv` is given together
            with `is_causal` or a window, since libraries disagree on the default.
        prefix_lengths: [B], with `is_causal`: these first keys are visible to every row.
        mask: [B or 1, N or 1, Sq, Skv], bool or uint8, True where visible, indexed by position
            inside the sequence. Sq and Skv cover the longest sequence, or are 1 to broadcast.
        bias: floats shaped like `mask`.
        alibi_slopes: [N] or [B, N], positive for the usual penalty.
        logit_softcap: c in cap(x) = c * tanh(x / c).
        sinks: [N], one more logit in each row's softmax, which has no value.
        dropout_rate: the chance that a weight is dropped, in [0, 1).
        dropout_key: a JAX random key; required if the rate is not 0.
        head_offset: this shard's first head, so that dropout equals that of one device.
        return_lse: also return each row's log-sum-exp.
        implementation: None for the fastest back end, a back end's name, or tile sizes for one:
            `AttentionTiles`, `TpuAttentionTiles` or `GpuAttentionTiles`.

    Returns:
        out [Tq, N, Dv] in query's type. With `return_lse`, (out, lse), where lse is float32
        [Tq, N], a natural logarithm, differentiable, and -inf on rows with an empty softmax.

    Raises:
        AclnnError: for a bad argument that is known while tracing.

    Unlike CANN's operator, True means visible, offsets start with 0, and the scale is not 1.

    >>> q = jnp.zeros((5, 1, 1))
    >>> v = jnp.arange(5.0).reshape(5, 1, 1)
    >>> jaxaclnn.varlen_attention(q, q, v, [0, 2, 5], is_causal=True).ravel().tolist()
    [0.0, 0.5, 2.0, 2.5, 3.0]
    """
    problem, operands = describe(
        query,
        key,
        value,
        cu_seqlens_q,
        cu_seqlens_kv,
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        align=align,
        prefix_lengths=prefix_lengths,
        mask=mask,
        bias=bias,
        alibi_slopes=alibi_slopes,
        logit_softcap=logit_softcap,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        head_offset=head_offset,
    )
    return_lse = arguments.static_bool("return_lse", return_lse)
    result, lse = vjp.attention(vjp.request("varlen_attention", implementation), problem, operands)
    return (result.out, lse) if return_lse else result.out


def describe(
    query: Any,
    key: Any,
    value: Any,
    cu_seqlens_q: Any,
    cu_seqlens_kv: Any,
    *,
    scale: Any = None,
    is_causal: Any = False,
    local_window_size: Any = None,
    align: Any = None,
    prefix_lengths: Any = None,
    mask: Any = None,
    bias: Any = None,
    alibi_slopes: Any = None,
    logit_softcap: Any = None,
    sinks: Any = None,
    dropout_rate: Any = 0.0,
    dropout_key: Any = None,
    head_offset: Any = 0,
    shares: int = 1,
) -> tuple[Problem, Operands]:
    """Checks `varlen_attention`'s arguments. The offsets count the tokens of all `shares`."""
    query, key, value = checks.query_key_value(query, key, value, shares)
    _, heads, depth = query.shape
    query_offsets = checks.offsets("cu_seqlens_q", cu_seqlens_q, shares * len(query))
    sequences = query_offsets.size - 1
    if cu_seqlens_kv is None:
        same = f"query's {len(query)}, or cu_seqlens_kv to say where its sequences lie"
        require(len(key) == len(query), "key", f"{len(key)} tokens", same)
        key_offsets = query_offsets
    else:
        key_offsets = checks.offsets(
            "cu_seqlens_kv", cu_seqlens_kv, shares * len(key), sequences + 1
        )
    band = _band(is_causal, local_window_size, align, cu_seqlens_kv is not None)

    if prefix_lengths is not None:
        usable = is_causal and local_window_size is None
        require(usable, "prefix_lengths", "a value", "None, or is_causal=True and no window")
        prefix_lengths = _prefix(prefix_lengths, sequences)
    if mask is not None:
        dtype = arguments.raw_array("mask", mask).dtype
        expected = "bool, True where visible; an additive mask of 0 and -inf goes in `bias`"
        require(not jnp.issubdtype(dtype, jnp.floating), "mask", f"dtype {dtype}", expected)
        mask = arguments.booleans("mask", mask)
    bias = None if bias is None else arguments.array("bias", bias)
    for name, table in (("mask", mask), ("bias", bias)):
        if table is not None:
            query_offsets, key_offsets = _fit_table(name, table, heads, query_offsets, key_offsets)
    if alibi_slopes is not None:
        alibi_slopes = arguments.factors("alibi_slopes", alibi_slopes)
        alibi_slopes = checks.slopes("alibi_slopes", alibi_slopes, sequences, heads)
    if sinks is not None:
        sinks = arguments.factors("sinks", sinks)
        arguments.shape("sinks", sinks, heads=heads)
    if logit_softcap is not None:
        logit_softcap = arguments.static_float("logit_softcap", logit_softcap)
        require(logit_softcap > 0, "logit_softcap", logit_softcap, "a positive number or None")
    shifted = alibi_slopes is not None and band.bottom_right

    problem = Problem(
        query_offsets,
        key_offsets,
        scale=depth**-0.5 if scale is None else arguments.static_float("scale", scale),
        band=band,
        prefix=prefix_lengths,
        mask=mask,
        softcap=logit_softcap,
        alibi_shift=checks.lengths(key_offsets - query_offsets) if shifted else None,
        **_dropout(dropout_rate, dropout_key, head_offset),
    )
    return problem, Operands(query, key, value, bias, alibi_slopes, sinks)


def _band(is_causal: Any, window: Any, align: Any, has_key_offsets: bool) -> Band:
    arguments.one_of("align", align, ("top_left", "bottom_right", None))
    before = after = None
    if window is not None:
        sides = window if isinstance(window, tuple | list) else (window, window)
        require(len(sides) == 2, "local_window_size", window, "an integer or (left, right)")
        if any(isinstance(side, int) and side < 0 for side in sides):
            expected = "sides of at least 0; for no limit, give a side as long as any sequence"
            raise invalid("local_window_size", window, expected)
        before, after = (arguments.static_int("local_window_size", side, 0) for side in sides)
    if arguments.static_bool("is_causal", is_causal):
        after = 0
    if has_key_offsets and after is not None and align is None:
        raise missing(
            "align",
            '"bottom_right" (the queries are the last tokens, as in decoding) or "top_left", '
            "because cu_seqlens_kv is given with is_causal or a window",
        )
    return Band(before, after, align == "bottom_right")


def _prefix(prefix_lengths: Any, sequences: int) -> Indices:
    prefix = arguments.indices("prefix_lengths", prefix_lengths)
    arguments.shape("prefix_lengths", prefix, sequences=sequences)
    return arguments.expect("prefix_lengths", prefix, prefix >= 0, "no negative length")


def _fit_table(
    name: str, table: jax.Array, heads: int, query_offsets: Indices, key_offsets: Indices
) -> list[Indices]:
    """Returns the offsets, having checked that `table` covers every sequence."""
    sequences = query_offsets.size - 1
    axes = "[sequences or 1, heads or 1, rows, keys]; add the missing axes, as in x[None, None]"
    require(table.ndim >= 4, name, f"shape {table.shape}", axes)
    arguments.shape(name, table, sequences=(sequences, 1), heads=(heads, 1), rows=None, keys=None)
    return [
        checks.covered(name, offsets, size, what) if size != 1 else offsets
        for offsets, size, what in (
            (query_offsets, table.shape[2], "rows"),
            (key_offsets, table.shape[3], "keys"),
        )
    ]


def _dropout(rate: Any, key: Any, head_offset: Any) -> dict[str, Any]:
    rate = arguments.static_float("dropout_rate", rate)
    require(0 <= rate < 1, "dropout_rate", rate, "a number in [0, 1)")
    first_head = arguments.indices("head_offset", head_offset)
    arguments.shape("head_offset", first_head)
    first_head = arguments.expect("head_offset", first_head, first_head >= 0, "0 or more")
    if rate == 0:
        return {}
    expected = "one key from jax.random.key, because dropout_rate is not 0"
    if key is None:
        raise missing("dropout_key", expected)
    try:
        seed = jax.random.bits(key, (2,), jnp.uint32)
    except (TypeError, ValueError):
        raise invalid("dropout_key", repr(key), expected) from None
    return {"keep_probability": 1 - rate, "dropout_seed": seed, "head_offset": first_head}
