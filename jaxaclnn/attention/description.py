"""Turns attention's arguments into one checked description, which every back end takes."""

import dataclasses
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn.attention import checks
from jaxaclnn.attention.formula.ranges import bounded_reach
from jaxaclnn.attention.problem import Band, Operands, Problem
from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import ArrayInput, Indices
from jaxaclnn.errors import invalid, missing, require

WindowSize: TypeAlias = ArrayInput | None  # (left, right), or one number for both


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
    key_ranges: Any = None,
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
    is_padded_batch: bool = False,
) -> tuple[Problem, Operands]:
    """Checks `varlen_attention`'s arguments. The offsets count the tokens of all `shares`."""
    query, key, value = checks.query_key_value(query, key, value, shares, is_padded_batch)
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
    if key_ranges is not None:
        key_ranges = checks.key_ranges(key_ranges, len(query), query_offsets, key_offsets)
    band, window = checked_band(is_causal, local_window_size, align, cu_seqlens_kv is not None)

    if prefix_lengths is not None:
        usable = is_causal and local_window_size is None
        require(usable, "prefix_lengths", "a value", "None, or is_causal=True and no window")
        prefix_lengths = _prefix(prefix_lengths, sequences)
    if mask is not None:
        dtype = arguments.raw_array("mask", mask).dtype
        expected = "bool, True where visible; an additive mask of 0 and -inf goes in `bias`"
        require(not jnp.issubdtype(dtype, jnp.floating), "mask", f"dtype {dtype}", expected)
        mask = arguments.booleans("mask", mask)
    bias = None if bias is None else arguments.summand("bias", bias)
    is_packed = mask is not None and mask.shape == (len(query), len(key))
    for name, table in (("mask", None if is_packed else mask), ("bias", bias)):
        if table is not None:
            query_offsets, key_offsets = _fit_table(name, table, heads, query_offsets, key_offsets)
    terms = checks.terms(alibi_slopes, sinks, logit_softcap, sequences, heads)
    alibi_slopes, sinks, logit_softcap = terms
    shifted = alibi_slopes is not None and band.bottom_right

    problem = Problem(
        query_offsets,
        key_offsets,
        scale=depth**-0.5 if scale is None else arguments.static_float("scale", scale),
        is_padded_batch=is_padded_batch,
        band=band,
        window=window,
        key_ranges=key_ranges,
        prefix=prefix_lengths,
        mask=mask,
        mask_layout="packed" if is_packed else "padded",
        softcap=logit_softcap,
        alibi_shift=checks.lengths(key_offsets - query_offsets) if shifted else None,
        **_dropout(dropout_rate, dropout_key, head_offset),
    )
    return problem, Operands(query, key, value, bias, alibi_slopes, sinks)


def with_spare_sequences(problem: Problem, operands: Operands) -> tuple[Problem, Operands]:
    """Adds empty ones up to a power of two, or each new count would compile an eager call anew."""
    count, tables = problem.query_offsets.size - 1, (problem.mask, operands.bias)
    if (
        not all(isinstance(x, np.ndarray) for x in (problem.query_offsets, problem.key_offsets))
        or any(x is not None and x.ndim == 4 and len(x) > 1 for x in tables)
        or count & (count - 1) == 0
    ):
        return problem, operands

    def padded(x: Any) -> Any:
        """With its last entry repeated."""
        return x[np.minimum(np.arange(len(x) + 2 ** count.bit_length() - count), len(x) - 1)]

    names = "query_offsets", "key_offsets", "prefix", "alibi_shift"
    changes = {name: padded(x) for name in names if (x := getattr(problem, name)) is not None}
    problem = dataclasses.replace(problem, **changes)
    if operands.slopes is not None and len(operands.slopes) > 1:
        operands = operands._replace(slopes=padded(operands.slopes))
    return problem, operands


def checked_band(
    is_causal: Any, window: Any, align: Any, has_key_offsets: bool
) -> tuple[Band, jax.Array | None]:
    """What is static of the mask, and the window if it is traced."""
    arguments.one_of("align", align, ("top_left", "bottom_right", None))
    before = after = traced = None
    if window is not None:
        is_pair = isinstance(window, tuple | list) or getattr(window, "ndim", 0) == 1
        sides = tuple(window) if is_pair else (window, window)
        require(len(sides) == 2, "local_window_size", window, "an integer or (left, right)")
        if any(isinstance(side, int) and side < 0 for side in sides):
            expected = "sides of at least 0; for no limit, give a side as long as any sequence"
            raise invalid("local_window_size", window, expected)
        if any(isinstance(side, jax.core.Tracer) for side in sides):
            traced = jnp.stack(list(map(_window_side, sides)))
        else:
            before, after = (arguments.static_int("local_window_size", side, 0) for side in sides)
    if arguments.static_bool("is_causal", is_causal):
        after = 0
    if has_key_offsets and (after is not None or window is not None) and align is None:
        raise missing(
            "align",
            '"bottom_right" (the queries are the last tokens, as in decoding) or "top_left", '
            "because cu_seqlens_kv is given with is_causal or a window",
        )
    return Band(before, after, align == "bottom_right"), traced


def _window_side(side: Any) -> jax.Array:
    name = "local_window_size"
    if not isinstance(side, jax.core.Tracer):
        return jnp.int32(bounded_reach(arguments.static_int(name, side, 0)))
    side = arguments.indices(name, side)
    arguments.shape(name, side)
    return jnp.maximum(arguments.expect(name, side, side >= 0, "sides of at least 0"), 0)


def _prefix(prefix_lengths: Any, sequences: int) -> Indices:
    prefix = arguments.whole_indices("prefix_lengths", prefix_lengths, sequences=sequences)
    return arguments.expect("prefix_lengths", prefix, prefix >= 0, "no negative length")


def _fit_table(
    name: str, table: jax.Array, heads: int, query_offsets: Indices, key_offsets: Indices
) -> list[Indices]:
    """Returns the offsets, having checked that `table` covers every sequence."""
    sequences = query_offsets.size - 1
    axes = "[sequences or 1, heads or 1, rows, keys], indexed by position inside each sequence"
    if name == "mask":
        axes += ", or [query's tokens, key's tokens], indexed by packed row"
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
    key = arguments.random_key("dropout_key", key, "because dropout_rate is not 0")
    seed = jax.random.bits(key, (2,), jnp.uint32)
    return {"keep_probability": 1 - rate, "dropout_seed": seed, "head_offset": first_head}
