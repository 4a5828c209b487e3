"""The layout in which the kernels for int8 rows take their operands."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxaclnn.core.numerics import round_up
from jaxaclnn.moe.gpu import registers
from jaxaclnn.moe.gpu.geometry import STRIP, Geometry
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Problem


class Operands(NamedTuple):
    """A call in global memory. Rows and columns are padded to whole tiles."""

    x: Any  # int8 [m, k] in register order; the last strip is eights
    halfwords: Any  # int16 [e, k, n / planes]
    scale: Any  # [e, G, n]
    offset: Any  # [e, G, n] or None
    bias: Any  # [e, n] or None
    factors: Any  # [m]
    x_sums: Any  # float32 [G, m], only with an offset


def padded_shape(geometry: Geometry, m: int) -> tuple[int, int]:
    """Of the `m` rows of x, as the kernel takes them."""
    return round_up(m, STRIP) + STRIP + geometry.tile_rows, geometry.steps * geometry.depth


def laid_out(problem: Problem, geometry: Geometry) -> Operands:
    m = len(problem.x)
    rows, k = padded_shape(geometry, m)
    # XLA moves pairs of bytes at the speed of memory, and single ones at little over half of it.
    pairs = jnp.pad(problem.x, ((0, 0), (0, k - geometry.k))).view(jnp.int16)
    pairs = registers.in_register_order(pairs, pair=1)
    x = jnp.pad(pairs, ((0, rows - m), (0, 0)), constant_values=0x0808).view(jnp.int8)
    return with_rows(problem, geometry, x, jnp.pad(problem.row_factors(), (0, rows - m)))


def with_rows(problem: Problem, geometry: Geometry, x: jax.Array, factors: jax.Array) -> Operands:
    """Likewise, given rows that are padded and in register order."""
    weights = problem.weights
    assert isinstance(weights, Packed)
    x_sums = None
    if weights.offset is not None:  # the register order stays within 16 of k, and so in a group
        groups = x[:, : round_up(geometry.k, 16)].reshape(len(x), geometry.groups, -1)
        sums = groups.sum(-1, dtype=jnp.int32)
        spare_groups = max(x.shape[1] // geometry.size - geometry.groups, 0)
        x_sums = jnp.pad(sums.T.astype(jnp.float32), ((0, spare_groups), (0, 0)))
    scale, offset, bias = jax.tree.map(
        lambda array: problem.padded(array, geometry.tile_columns),
        (weights.scale, weights.offset, problem.bias),
    )
    return Operands(x, halfwords_of(problem), scale, offset, bias, factors, x_sums)


def halfwords_of(problem: Problem) -> jax.Array:
    """The same bytes, unless a row has to be padded to the 16 that a copy steps by."""
    weights = problem.weights
    assert isinstance(weights, Packed)
    return problem.padded(weights.elements, 4 if weights.has_nibbles else 16).view(jnp.int16)
