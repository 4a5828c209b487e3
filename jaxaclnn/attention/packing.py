"""Conversions among the ways to describe a packed batch, and to and from padded batches.

Everything here is jittable. Sizes of results are static arguments; all else may be traced.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn.attention import checks
from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import INT32_MAX, ArrayInput, Indices
from jaxaclnn.core.export import names_symbolic_sizes
from jaxaclnn.core.numerics import offsets_of, segment_of_rows, take_rows
from jaxaclnn.dispatch.partitioning import moved_along_rows
from jaxaclnn.errors import require


@names_symbolic_sizes
def lengths_to_offsets(lengths: ArrayInput) -> jax.Array:
    """[B] lengths as int32 [B + 1] offsets. A negative traced length counts as 0.

    Examples:
        >>> jaxaclnn.lengths_to_offsets([2, 0, 3]).tolist()
        [0, 2, 2, 5]
    """
    return _offsets("lengths", lengths, INT32_MAX, INT32_MAX)


def offsets_to_lengths(offsets: ArrayInput) -> jax.Array:
    """[B + 1] offsets as int32 [B] lengths.

    Examples:
        >>> jaxaclnn.offsets_to_lengths([0, 2, 2, 5]).tolist()
        [2, 0, 3]
    """
    return jnp.asarray(checks.lengths(checks.offsets("offsets", offsets)))


def offsets_to_segment_ids(offsets: ArrayInput, num_tokens: int) -> jax.Array:
    """Each token's sequence, as int32 [num_tokens]; -1 on padding. `num_tokens` is static.

    Examples:
        >>> jaxaclnn.offsets_to_segment_ids([0, 2, 2, 3], 4).tolist()
        [0, 0, 2, -1]
    """
    num_tokens = arguments.static_int("num_tokens", num_tokens, 0)
    return _coordinates(checks.offsets("offsets", offsets, num_tokens), num_tokens)[0]


def offsets_to_positions(offsets: ArrayInput, num_tokens: int) -> jax.Array:
    """Each token's position inside its sequence, as int32 [num_tokens]; -1 on padding.

    `num_tokens` is static.

    Examples:
        >>> jaxaclnn.offsets_to_positions([0, 2, 2, 3], 4).tolist()
        [0, 1, 0, -1]
    """
    num_tokens = arguments.static_int("num_tokens", num_tokens, 0)
    return _coordinates(checks.offsets("offsets", offsets, num_tokens), num_tokens)[1]


@names_symbolic_sizes
def segment_ids_to_offsets(segment_ids: ArrayInput, num_sequences: int) -> jax.Array:
    """Offsets [num_sequences + 1] from ascending ids that count from 0, then negative padding.

    If your ids count from 1 and pad with 0, subtract 1. The result is int32, and `num_sequences` is
    static. With bad traced ids, each run of equal ids is a sequence, as is padding between two
    runs, and those beyond `num_sequences` are padding.

    Examples:
        >>> jaxaclnn.segment_ids_to_offsets([0, 0, 2, -1], 3).tolist()
        [0, 2, 2, 3]
    """
    count = arguments.static_int("num_sequences", num_sequences, 0)
    ids = _padded_at_the_end("segment_ids", segment_ids)
    rising = (ids[1:] >= ids[:-1]) | (ids[1:] < 0)
    ids = arguments.expect("segment_ids", ids, rising, "ascending ids, then negative padding")
    ids = arguments.expect("segment_ids", ids, ids < count, f"ids below num_sequences = {count}")
    return _from_ids(ids, count)


@names_symbolic_sizes
def positions_to_offsets(positions: ArrayInput, num_sequences: int) -> jax.Array:
    """Offsets [num_sequences + 1]: a sequence starts wherever the position does not rise.

    Negative positions pad. Unused slots are empty. The result is int32, and `num_sequences` is
    static. If traced, surplus sequences are padding, and padding between two is one of its own.

    Examples:
        >>> jaxaclnn.positions_to_offsets([0, 1, 0, -1], 3).tolist()
        [0, 2, 3, 3]
    """
    count = arguments.static_int("num_sequences", num_sequences, 0)
    places = _padded_at_the_end("positions", positions)
    xp, live = arguments.namespace(places), places >= 0
    later = (live[1:] != live[:-1]) | (live[1:] & (places[1:] <= places[:-1]))
    starts = xp.concatenate([xp.ones_like(live[:1]), later])
    room = f"at most num_sequences = {count} sequences"
    places = arguments.expect("positions", places, (starts & live).sum() <= count, room)
    return _from_starts(starts, places, count)


@names_symbolic_sizes
def pack(
    padded: ArrayInput, lengths: ArrayInput, num_tokens: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """A right-padded batch [B, S, ...] as packed rows [num_tokens, ...], and their offsets.

    `num_tokens` is static, B * S by default, and spare rows are zeros. Traced lengths that do not
    fit are cut short.

    Examples:
        >>> rows, offsets = jaxaclnn.pack([[1, 2, 9], [3, 9, 9]], [2, 1], 4)
        >>> rows.tolist(), offsets.tolist()
        ([1, 2, 3, 0], [0, 2, 3])
    """
    padded = arguments.data("padded", padded)
    require(padded.ndim > 1, "padded", f"shape {padded.shape}", "[batch, length, ...]")
    batch, longest = padded.shape[:2]
    total = batch * longest if num_tokens is None else num_tokens
    total = arguments.static_int("num_tokens", total, 0)
    offsets = _offsets("lengths", lengths, longest, total, batch)
    return _pack(padded, offsets, total), offsets


@names_symbolic_sizes
def unpack(packed: ArrayInput, offsets: ArrayInput, max_length: int) -> jax.Array:
    """Packed rows [T, ...] as a batch [B, max_length, ...], padded on the right with zeros.

    `max_length` is static.

    Examples:
        >>> jaxaclnn.unpack([1, 2, 3, 9], [0, 2, 3], 2).tolist()
        [[1, 2], [3, 0]]
    """
    packed = arguments.data("packed", packed)
    require(packed.ndim > 0, "packed", "a scalar", "[tokens, ...]")
    longest = arguments.static_int("max_length", max_length, 0)
    bounds = checks.offsets("offsets", offsets, len(packed))
    return _unpack(packed, checks.covered("max_length", bounds, longest, "rows"), longest)


def _offsets(name: str, value: Any, longest: int, total: int, count: int | None = None) -> Any:
    lengths = arguments.whole_indices(name, value, sequences=count)
    inside = (lengths >= 0) & (lengths <= longest)
    lengths = arguments.expect(name, lengths, inside, f"lengths from 0 to {longest}")
    # An int32 sum that wraps turns negative on the way.
    totals = lengths.cumsum(dtype=jnp.int32)
    fits = (totals >= 0) & (totals <= total)
    lengths = arguments.expect(name, lengths, fits, f"a total of at most {total}")
    return _running_totals(jnp.minimum(lengths, longest), total)


_running_totals = jax.jit(offsets_of, static_argnums=1)


def _padded_at_the_end(name: str, value: Any) -> Indices:
    values = arguments.whole_indices(name, value, tokens=None)
    last = (values[:-1] >= 0) | (values[1:] < 0)
    return arguments.expect(name, values, last, "padding, which is negative, only at the end")


@jax.jit(static_argnums=1)
def _from_ids(ids: jax.Array, sequences: int) -> jax.Array:
    # Counting is right only for ids in order, but it alone finds the empty sequences.
    ordered = jnp.where(ids < 0, sequences, ids)
    valid = (ordered[1:] >= ordered[:-1]).all() & (ids < sequences).all()
    starts = jnp.concatenate([jnp.ones_like(ids[:1], bool), ids[1:] != ids[:-1]])
    return jnp.where(valid, _count(ids, sequences), _from_starts(starts, ids, sequences))


@jax.jit(static_argnums=2)
def _from_starts(starts: jax.Array, values: jax.Array, sequences: int) -> jax.Array:
    """A sequence for each start, up to the last of `values` that is not negative."""
    row = jnp.arange(len(starts), dtype=jnp.int32)
    last = jnp.where(values < 0, -1, row).max(initial=-1)
    return _count(jnp.where(row > last, -1, jnp.cumsum(starts, dtype=jnp.int32) - 1), sequences)


def _count(ids: jax.Array, sequences: int) -> jax.Array:
    zeros = jnp.zeros(sequences, jnp.int32)
    return offsets_of(zeros.at[ids].add(1, mode="drop", wrap_negative_indices=False), len(ids))


@jax.jit(static_argnums=1)
def _coordinates(offsets: jax.Array, tokens: int) -> tuple[jax.Array, jax.Array]:
    row, sequence = jnp.arange(tokens, dtype=jnp.int32), segment_of_rows(offsets, tokens)
    live = row < offsets[-1]
    return jnp.where(live, sequence, -1), jnp.where(live, row - offsets[sequence], -1)


@jax.jit(static_argnums=2)
def _pack(padded: jax.Array, offsets: jax.Array, tokens: int) -> jax.Array:
    batch, longest = padded.shape[:2]
    sequence, position = _coordinates(offsets, tokens)

    def take(x: jax.Array, index: jax.Array) -> jax.Array:
        return take_rows(x.reshape(batch * longest, *x.shape[2:]), index)

    return moved_along_rows(take, padded, sequence * longest + position, (tokens,), leading=2)


@jax.jit(static_argnums=2)
def _unpack(packed: jax.Array, offsets: jax.Array, longest: int) -> jax.Array:
    row = offsets[:-1, None] + jnp.arange(longest, dtype=jnp.int32)[None]

    def take(x: jax.Array, index: jax.Array) -> jax.Array:
        return take_rows(x, index.ravel()).reshape(*index.shape, *x.shape[1:])

    return moved_along_rows(take, packed, jnp.where(row < offsets[1:, None], row, -1), row.shape)
