"""XLA decodes both operands and takes plain dots. A kernel then adds the extreme blocks, in place.

With ordinary data that kernel ends at once. XLA could skip the work only by asking the host.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxaclnn.core.numerics import ceil_div, padded_to
from jaxaclnn.core.transforms import vary, varying_axes
from jaxaclnn.mx import extremes
from jaxaclnn.mx.ampere.backend import Settings
from jaxaclnn.mx.format import bits_of
from jaxaclnn.mx.hopper.extreme_blocks import Scales, add_extreme_blocks, in_pairs
from jaxaclnn.mx.hopper.tiles import ROWS, STRIP
from jaxaclnn.mx.problem import Problem
from jaxaclnn.mx.xla.passes import dots_on_tensor_cores
from jaxaclnn.pallas import gpu

_COLUMNS = 8 * STRIP  # of a block


def forward(problem: Problem, tiles: Settings) -> jax.Array:
    acc, lhs, rhs = problem
    ordinary = extremes.by_elements(lhs, rhs)
    total = dots_on_tensor_cores(acc, extremes.muted(lhs, ordinary), extremes.muted(rhs, ordinary))
    left, right = padded_to(bits_of(lhs.elements), ROWS), padded_to(bits_of(rhs.elements), STRIP)
    m, n = left.shape[1], right.shape[1]
    operands = Scales.of(~ordinary, lhs, rhs, m, n), in_pairs(left), right

    def kernel(scales: Scales, lhs_pairs: Any, rhs_bits: Any, out: Any) -> None:
        pairs = pl.ds(lax.axis_index("row") * (ROWS // 2), ROWS // 2)
        sides = lhs_pairs, lhs.elements.dtype, rhs_bits, rhs.elements.dtype
        add_extreme_blocks(
            scales, *sides, out, pairs, lax.axis_index("column") * _COLUMNS, _COLUMNS
        )

    def add_to(out: Any) -> None:
        grid = {"row": m // ROWS, "column": ceil_div(n, _COLUMNS)}
        name = "mx_extreme_blocks"
        gpu.launch(kernel, [*operands, out], name=name, grid=grid, interpret=tiles.interpret)

    def with_extremes(x: jax.Array) -> jax.Array:
        return pl.run_state(add_to)(x.reshape(m // 2, 2, n)).reshape(m, n)

    # Pallas refuses to update an array that varies over the axes of a `shard_map`.
    if total.shape == (m, n) and not varying_axes(total):
        return with_extremes(total)
    terms = vary(with_extremes(jnp.zeros((m, n), jnp.float32)), varying_axes(total))
    return total + terms[: total.shape[0], : total.shape[1]]
