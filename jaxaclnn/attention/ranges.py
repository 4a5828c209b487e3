"""The one run of keys that each query row may see: packing, causality, windows and prefixes."""

import jax
import jax.numpy as jnp

from jaxaclnn.attention.problem import Band, Problem, extent

# Entry points refuse more rows than this, so no sum of a position and a band can wrap in int32.
MAX_ROWS = 2**28


def key_range(problem: Problem, sequence: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Row `i` of `sequence` sees keys start <= j < stop, counted inside the sequence."""
    sizes = extent(problem, sequence)
    surplus = sizes.keys - sizes.queries
    if problem.origins is not None:
        first_row, first_key, surplus = (x[sequence] for x in problem.origins)
        i += first_row - first_key
    start, stop = _band_range(problem.band, surplus, i)
    if problem.cut_band is not None:
        is_cut = sequence == problem.cut_sequence
        cut_start, cut_stop = _band_range(problem.cut_band, surplus, i)
        start, stop = jnp.where(is_cut, cut_start, start), jnp.where(is_cut, cut_stop, stop)
    if problem.prefix is not None:
        stop = jnp.maximum(stop, problem.prefix[sequence])
    return jnp.maximum(start, 0), jnp.minimum(stop, sizes.keys)


def _band_range(band: Band, surplus: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
    diagonal = i + surplus if band.bottom_right else i
    return diagonal - bounded_reach(band.before), diagonal + bounded_reach(band.after) + 1


def bounded_reach(keys: int | None) -> int:
    """A side of a band, cut to a size that hides the same keys and is safe in int32."""
    unbounded = 2 * MAX_ROWS
    return unbounded if keys is None else max(-unbounded, min(keys, unbounded))
