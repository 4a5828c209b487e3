"""Sums rows back into token order, the same way on every run."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.core.numerics import sorting_order
from jaxaclnn.core.ragged import Tile, for_each_span
from jaxaclnn.core.transforms import full
from jaxaclnn.moe.problem import Combine


def terms_by_token(combine: Combine) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The rows sorted by token, and for each token where its rows start there and how many."""
    target = jnp.where(combine.kept(), combine.row_index, combine.num_rows)
    order = sorting_order(target)
    counts = jnp.zeros(combine.num_rows, jnp.int32).at[target].add(1, mode="drop")
    return order, jnp.cumsum(counts, dtype=jnp.int32) - counts, counts


def sum_rows(rows: jax.Array, combine: Combine, tile_size: int) -> jax.Array:
    """Sums `rows` [m, n], which hold their weights already, in float32.

    A GPU's scatter-add sums in any order. Here each output row gathers its terms instead: step r
    adds every row's r-th term, for as many steps as the busiest row of the tile needs.
    """
    total, width = combine.num_rows, rows.shape[1]
    out = full((total, width), 0, jnp.float32, like=(rows, combine))
    if rows.size == 0:
        return out
    order, first, counts = terms_by_token(combine)

    def sum_tile(tile: Tile, out: jax.Array) -> jax.Array:
        terms = tile.read_owned(counts)

        def add_term(number: jax.Array, partial: jax.Array) -> jax.Array:
            source = order.at[tile.read(first) + number].get(mode="clip")
            term = rows[source].astype(jnp.float32)
            return partial + jnp.where((number < terms)[:, None], term, 0)

        zeros = full((tile.size, width), 0, jnp.float32, like=out)
        return tile.write(out, lax.fori_loop(jnp.int32(0), terms.max(), add_term, zeros))

    return for_each_span(0, total, tile_size, total, sum_tile, out)
