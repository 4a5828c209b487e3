"""The one run of keys that each query row may see: packing, causality, windows and prefixes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.attention.problem import Band, Problem, Ranges, extent
from jaxaclnn.core.numerics import segment_of_rows

# Entry points refuse more rows than this, so no sum of a position and a band can wrap in int32.
MAX_ROWS = 2**28


def key_range(problem: Problem, sequence: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Row `i` of `sequence` sees keys start <= j < stop, counted inside the sequence."""
    sizes = extent(problem, sequence)
    surplus, keys, row = sizes.keys - sizes.queries, sizes.keys, sizes.first_query + i
    if problem.lengths is not None:
        rows, keys = (x[sequence] for x in problem.lengths)
        unused, i = i >= rows, jnp.minimum(i, rows - 1)
    if problem.origins is not None:
        first_row, first_key, surplus = (x[sequence] for x in problem.origins)
        i += first_row - first_key
    start, stop = _band_range(problem.band, problem.window, surplus, i)
    if problem.cut_band is not None:
        is_cut = sequence == problem.cut_sequence
        cut_start, cut_stop = _band_range(problem.cut_band, None, surplus, i)
        start, stop = jnp.where(is_cut, cut_start, start), jnp.where(is_cut, cut_stop, stop)
    if problem.prefix is not None:
        stop = jnp.maximum(stop, problem.prefix[sequence])
    for given in (problem.key_ranges, problem.segments):
        if given is not None:
            first, end = (x.at[row].get(mode="clip", wrap_negative_indices=False) for x in given)
            start, stop = jnp.maximum(start, first), jnp.minimum(stop, end)
    start, stop = jnp.maximum(start, 0), jnp.minimum(stop, keys)
    if problem.lengths is not None:  # empty, where the last row in use stopped
        start = jnp.where(unused, jnp.maximum(start, stop), start)
    return start, stop


def of_segments(ids: jax.Array) -> Ranges:
    """For ids [B, T], the run of equal ones that each token is in, as [B, T].

    A negative id's run is empty, and lies where the last real one stopped.
    """
    place = jnp.arange(ids.shape[1], dtype=jnp.int32)[None]
    differs = ids[:, 1:] != ids[:, :-1]
    begins, ends = (jnp.pad(differs, ((0, 0), x), constant_values=True) for x in ((1, 0), (0, 1)))
    start = lax.cummax(jnp.where(begins, place, 0), 1)
    stop = lax.cummin(jnp.where(ends, place + 1, ids.shape[1]), 1, reverse=True)
    stop = lax.cummax(jnp.where(ids < 0, 0, stop), 1)
    return Ranges(jnp.where(ids < 0, stop, start), stop)


def positions(offsets: jax.Array, total: int) -> tuple[jax.Array, jax.Array]:
    """Each entry's sequence and its position there. Padding continues the last sequence."""
    sequence = jnp.minimum(segment_of_rows(offsets, total), offsets.size - 2)
    return sequence, jnp.arange(total, dtype=jnp.int32) - offsets[sequence]


def key_ranges(problem: Problem, total: int) -> Ranges:
    """The keys of each of `total` rows, which may be more than the query has."""
    sequence, i = positions(problem.query_offsets, total)
    first, end = problem.key_offsets[sequence], problem.key_offsets[sequence + 1]
    start, stop = key_range(problem, sequence, i)
    live = jnp.arange(total, dtype=jnp.int32) < problem.query_offsets[-1]
    start = jnp.where(live, jnp.minimum(first + start, end), end)
    return Ranges(start, jnp.clip(first + stop, start, end))


def transposed(ranges: Ranges, total: int) -> Ranges:
    """The rows that see each of `total` keys."""

    def reached(edges: jax.Array) -> jax.Array:
        counts = jnp.zeros(total, jnp.int32).at[edges].add(1, mode="drop", indices_are_sorted=True)
        return jnp.cumsum(counts, dtype=jnp.int32)

    return Ranges(reached(ranges.stop), reached(ranges.start))


def _band_range(
    band: Band, window: jax.Array | None, surplus: jax.Array, i: jax.Array
) -> tuple[jax.Array, jax.Array]:
    diagonal = i + surplus if band.bottom_right else i
    before, after = reaches(band, window)
    return diagonal - before, diagonal + after + 1


def reaches(band: Band, window: jax.Array | None) -> tuple[Any, Any]:
    """How many keys a row sees before its diagonal and after it."""
    before, after = bounded_reach(band.before), bounded_reach(band.after)
    if window is None:
        return before, after
    return jnp.minimum(window[0], before), jnp.minimum(window[1], after)


def bounded_reach(keys: int | None) -> int:
    """A side of a band, cut to a size that hides the same keys and is safe in int32."""
    unbounded = 2 * MAX_ROWS
    return unbounded if keys is None else max(-unbounded, min(keys, unbounded))
