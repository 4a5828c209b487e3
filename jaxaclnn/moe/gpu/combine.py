"""Sums weighted rows into their tokens: a block gathers one token's terms, in ascending order.

XLA's loop over the terms would read the sums again at each step, and ask the host whether to go on.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxaclnn.moe.gpu.geometry import COMBINE_UNIT
from jaxaclnn.pallas import gpu

_MOST_COLUMNS = 16 * COMBINE_UNIT


class Terms(NamedTuple):
    """Token t sums the rows `order[first[t] : first[t] + counts[t]]`."""

    order: Any
    first: Any  # or None, if every token has an equal part of `order`
    counts: Any


def sum_rows(rows: jax.Array, terms: Terms, dtype: DTypeLike, interpret: bool) -> jax.Array:
    """`rows` hold their weights already. The sums are taken in float32."""
    out = jax.ShapeDtypeStruct((len(terms.counts), rows.shape[1]), dtype)
    return _launch(rows, terms, [None, None], out, interpret)


def sum_panel(
    rows: jax.Array, terms: Terms, first: jax.Array, next_ref: Any, out_ref: Any, interpret: bool
) -> None:
    """Likewise, into the columns of `out_ref` from `first[0]` on. `next_ref[0]` gets their end."""
    _launch(rows, terms, [first, next_ref, out_ref], (), interpret)


def _launch(rows: jax.Array, terms: Terms, others: list[Any], out: Any, interpret: bool) -> Any:
    n = rows.shape[1]
    width = max(
        size for size in range(COMBINE_UNIT, _MOST_COLUMNS + 1, COMBINE_UNIT) if n % size == 0
    )
    return gpu.launch(
        functools.partial(_kernel, width),
        [rows, terms, *others],
        name="grouped_matmul_combine",
        out_shape=out,
        grid={"part": n // width, "token": len(terms.counts)},
        interpret=interpret,
    )


def _kernel(width: int, rows: Any, terms: Terms, first_column: Any, end: Any, out: Any) -> None:
    token, left = lax.axis_index("token"), lax.axis_index("part") * width
    vector = next(size for size in (4, 2, 1) if width % (size * COMBINE_UNIT) == 0)
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=vector)

    def add(place: jax.Array, total: jax.Array) -> jax.Array:
        return total + rows[terms.order[place], pl.ds(left, width)].astype(jnp.float32)

    each = terms.order.shape[0] // terms.counts.shape[0]
    first = token * each if terms.first is None else gpu.loop_start(terms.first[token])
    zeros = plgpu.layout_cast(jnp.zeros(width, jnp.float32), layout)
    total = lax.fori_loop(first, first + terms.counts[token], add, zeros)
    place = left if first_column is None else pl.multiple_of(left + first_column[0], COMBINE_UNIT)
    out[token, pl.ds(place, width)] = total.astype(out.dtype)
    if first_column is not None:

        @pl.when((token == 0) & (left == 0))
        def _() -> None:
            end[0] = first_column[0] + rows.shape[1]
