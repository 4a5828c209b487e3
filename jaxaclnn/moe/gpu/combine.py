"""Sums weighted rows into their tokens: a block gathers one token's terms, in ascending order.

XLA's loop over the terms would read the sums again at each step, and ask the host whether to go on.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.moe.combine import terms_by_token
from jaxaclnn.moe.problem import Combine
from jaxaclnn.pallas import gpu

_THREADS = 128
_MOST_COLUMNS = 16 * _THREADS


def sum_rows(rows: jax.Array, combine: Combine, interpret: bool) -> jax.Array:
    """`rows` hold their weights already, and their width is a multiple of 128."""
    n = rows.shape[1]
    width = max(size for size in range(_THREADS, _MOST_COLUMNS + 1, _THREADS) if n % size == 0)
    vector = next(size for size in (4, 2, 1) if width % (size * _THREADS) == 0)
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=vector)

    def kernel(rows_ref: Any, order_ref: Any, first_ref: Any, counts_ref: Any, out: Any) -> None:
        token, columns = lax.axis_index("token"), pl.ds(lax.axis_index("part") * width, width)

        def add(place: jax.Array, total: jax.Array) -> jax.Array:
            return total + rows_ref[order_ref[place], columns]

        zeros, first = plgpu.layout_cast(jnp.zeros(width, jnp.float32), layout), first_ref[token]
        out[token, columns] = lax.fori_loop(first, first + counts_ref[token], add, zeros)

    return gpu.launch(
        kernel,
        [rows, *terms_by_token(combine)],
        name="grouped_matmul_combine",
        out_shape=jax.ShapeDtypeStruct((combine.num_rows, n), jnp.float32),
        grid={"part": n // width, "token": combine.num_rows},
        interpret=interpret,
    )
