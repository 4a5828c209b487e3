"""The argument checks that every attention entry point shares."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn.attention.formula.ranges import MAX_ROWS
from jaxaclnn.attention.problem import Ranges
from jaxaclnn.core import arguments, sharding
from jaxaclnn.core.arguments import Indices
from jaxaclnn.core.reporting import report
from jaxaclnn.errors import require


def query_key_value(
    query: Any, key: Any, value: Any, shares: int = 1, is_padded_batch: bool = False
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Packed [tokens, heads, head size] arrays of one type, with heads that divide evenly."""
    query = arguments.array("query", query)
    key = arguments.array("key", key, (query.dtype,))
    value = arguments.array("value", value, (query.dtype,))
    arguments.shape("query", query, tokens=None, heads=None, head_size=None)
    _, heads, depth = query.shape
    require(heads and depth, "query", f"shape {query.shape}", "at least one head and one feature")
    arguments.shape("key", key, tokens=None, heads=None, head_size=depth)
    keys, key_heads, _ = key.shape
    divides = key_heads and heads % key_heads == 0
    require(divides, "key", f"{key_heads} heads", f"a divisor of query's {heads} (on axis 1)")
    arguments.shape("value", value, tokens=keys, heads=key_heads, head_size=None)
    require(value.shape[2], "value", f"shape {value.shape}", "at least one feature")
    for name, x in (("query", query), ("key", key)):
        require(
            shares * len(x) <= MAX_ROWS, name, f"{shares * len(x)} tokens", f"at most {MAX_ROWS}"
        )
    for name, x in () if is_padded_batch else (("query", query), ("key", key), ("value", value)):
        whole_sequences(name, x)
    return query, key, value


def whole_sequences(name: str, x: jax.Array) -> None:
    """Gathering the tokens instead would have every device do all the work, and say nothing."""
    *_, tokens, _, features = sharding.spec_of(x)
    expected = (
        "only a batch axis or the heads to be split; dot_product_attention takes a batch with "
        "segment_ids, and ring_attention splits long sequences"
    )
    whole = all(sharding.shards(x, axes) == 1 for axes in (tokens, features))
    require(whole, name, f"the sharding {sharding.spec_of(x)}", expected)


def offsets(name: str, value: Any, total: int | None = None, entries: int | None = None) -> Indices:
    """Sequence offsets into `total` rows. Bad traced ones are reported and made harmless."""
    values = arguments.whole_indices(name, value, sequences_plus_one=entries)
    start = "offsets that start with 0, such as [0, 3, 8] for lengths 3 and 5"
    require(values.size, name, "no entries", start)
    values = arguments.expect(name, values, values[0] == 0, start)
    rising = "running totals of the lengths, which never decrease"
    values = arguments.expect(name, values, values[1:] >= values[:-1], rising)
    if total is not None:
        inside = f"a last entry of at most {total}, the size of axis 0 of [tokens, heads, size]"
        values = arguments.expect(name, values, values[-1] <= total, inside)
    if arguments.known(values) is not None:
        return values
    return jax.lax.cummax(jnp.clip(values, 0, total).at[0].set(0))


def lengths(offsets: Indices) -> Indices:
    return offsets[1:] - offsets[:-1]


def key_ranges(value: Any, rows: int, query_offsets: Indices, key_offsets: Indices) -> Ranges:
    """Each row's first key and end. A traced one that falls is reported, and held where it was."""
    name = "key_ranges"
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    require(is_pair, name, type(value).__name__, "a pair (start, stop)")
    edges = [arguments.whole_indices(name, edge, tokens=rows) for edge in value]
    if rows == 0 or query_offsets.size < 2:
        return Ranges(*edges)
    xp, later = arguments.namespace(query_offsets), np.arange(1, rows, dtype=np.int32)
    next_offset = query_offsets[xp.searchsorted(query_offsets[:-1], later)]
    may_fall = (next_offset == later) | (later >= query_offsets[-1])
    # In NumPy where it can be, so that no program depends on the number of sequences.
    sequence = xp.searchsorted(query_offsets[1:-1], np.arange(rows, dtype=np.int32), side="right")
    first, keys = (
        arguments.namespace(x, sequence).asarray(x)[sequence]
        for x in (key_offsets, lengths(key_offsets))
    )

    def rising(edge: Indices) -> jax.Array:
        expected = "starts and stops that never fall within a sequence"
        edge = arguments.expect(name, edge, may_fall | (edge[1:] >= edge[:-1]), expected)
        return jax.lax.cummax(first + jnp.clip(edge, 0, keys)) - first

    return Ranges(*map(rising, edges))


def covered(name: str, offsets: Indices, size: int, what: str) -> Indices:
    """Returns `offsets`, whose sequences must fit the `size` rows or keys of table `name`."""
    if arguments.known(offsets) is None:
        return report(offsets, lengths(offsets) <= size, f"{name}: too few {what} for a sequence")
    longest = lengths(offsets).max(initial=0)
    require(longest <= size, name, f"{size} {what}", f"at least {longest}, the longest sequence's")
    return offsets


def slopes(name: str, value: jax.Array, sequences: int, heads: int) -> jax.Array:
    """ALiBi slopes [N] or [B, N], as [1 or B, N]."""
    fits = value.shape in ((heads,), (1, heads), (sequences, heads))
    require(fits, name, f"shape {value.shape}", f"[heads={heads}] or [{sequences}, {heads}]")
    return value.reshape(-1, heads)


def terms(
    alibi_slopes: Any, sinks: Any, softcap: Any, sequences: int, heads: int
) -> tuple[jax.Array | None, jax.Array | None, float | None]:
    """The native functions' `alibi_slopes`, `sinks` and `logit_softcap`."""
    if alibi_slopes is not None:
        alibi_slopes = arguments.factors("alibi_slopes", alibi_slopes)
        alibi_slopes = slopes("alibi_slopes", alibi_slopes, sequences, heads)
    if sinks is not None:
        sinks = arguments.factors("sinks", sinks)
        arguments.shape("sinks", sinks, heads=heads)
    if softcap is not None:
        softcap = arguments.static_float("logit_softcap", softcap)
        require(softcap > 0, "logit_softcap", softcap, "a positive number or None")
    return alibi_slopes, sinks, softcap
