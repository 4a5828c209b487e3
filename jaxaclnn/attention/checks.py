"""The argument checks that every attention entry point shares."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn import arguments, sharding
from jaxaclnn.arguments import Indices
from jaxaclnn.attention.ranges import MAX_ROWS
from jaxaclnn.errors import require
from jaxaclnn.reporting import report


def query_key_value(
    query: Any, key: Any, value: Any, shares: int = 1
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
    for name, x in (("query", query), ("key", key), ("value", value)):
        split_by_heads_only(name, x)
    return query, key, value


def split_by_heads_only(name: str, x: jax.Array) -> None:
    """Gathering the tokens instead would have every device do all the work, and say nothing."""
    *leading, _, features = sharding.spec_of(x)
    expected = (
        "only the heads to be split; call this inside jax.shard_map to give each device its own "
        "sequences, or ring_attention to split long ones"
    )
    whole = all(sharding.shards(x, axes) == 1 for axes in (*leading, features))
    require(whole, name, f"the sharding {sharding.spec_of(x)}", expected)


def offsets(name: str, value: Any, total: int | None = None, entries: int | None = None) -> Indices:
    """Sequence offsets into `total` rows. Bad traced ones are reported and made harmless."""
    values = arguments.indices(name, value)
    arguments.shape(name, values, sequences_plus_one=entries)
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
