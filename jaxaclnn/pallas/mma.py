"""A block's products by `mma`, which every GPU since sm_80 has, and how their results leave it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.pallas import inline
from jaxaclnn.pallas.inline import Window

_DEPTH = 16  # of one instruction on 16-bit floats


def sums_layout(row_warps: int = 4) -> Any:
    """With so many of the four warps along the rows. With all, it is the layout of wgmma."""
    return plgpu.Layout.MMA_ACC(jnp.bfloat16, m_warps=row_warps)


def zeros(shape: tuple[int, int], dtype: Any = jnp.float32, row_warps: int = 4) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(shape, dtype), sums_layout(row_warps))


def left(ref: Any, row_warps: int = 4) -> jax.Array:
    """A left operand, from shared memory."""
    return plgpu.load(ref, layout=plgpu.Layout.MMA_LHS(ref.dtype, m_warps=row_warps))


def right(ref: Any, row_warps: int = 4) -> jax.Array:
    return plgpu.load(ref, layout=plgpu.Layout.MMA_RHS(ref.dtype, m_warps=row_warps))


def add_product(
    total: jax.Array,
    lhs: jax.Array,
    rhs: jax.Array,
    interpret: bool,
    *,
    row_warps: int = 4,
    lhs_layout: Any = None,
) -> jax.Array:
    """`total + lhs @ rhs`. `lhs` is from `left`, or else in `lhs_layout`, one of wgmma's.

    The interpreter lacks the instruction, and takes a plain dot.
    """
    if interpret:
        return total + jnp.dot(lhs, rhs, preferred_element_type=total.dtype)
    return inline.mma(total, lhs, rhs, row_warps, lhs_layout)


def add_dots(
    total: jax.Array,
    lhs: Any,
    rhs: Any,
    swizzle: int,
    interpret: bool,
    between: Callable[[], None] = lambda: None,
) -> jax.Array:
    """`total + lhs @ rhs.T`, from shared memory. In pieces, or `ptxas` would spill registers."""
    piece = swizzle // lhs.dtype.itemsize
    for first in range(0, lhs.shape[1], piece):
        if first:
            between()
        own = np.s_[:, first : first + piece]
        total = add_product(total, left(lhs.at[own]), right(rhs.at[own].T), interpret)
    return total


def add_weighted_rows(
    total: jax.Array, weights: jax.Array, rows: Any, interpret: bool
) -> jax.Array:
    """`total + weights @ rows`, likewise, with `weights` in the layout of the sums."""
    weights, layout = weights.astype(rows.dtype), plgpu.Layout.WGMMA
    for top in range(0, rows.shape[0], _DEPTH):
        lhs, rhs = weights[:, top : top + _DEPTH], right(rows.at[top : top + _DEPTH])
        total = add_product(total, lhs, rhs, interpret, lhs_layout=layout)
    return total


def store(target: Window, values: jax.Array, layout: Any, interpret: bool) -> None:
    """Writes the part of `values` that the window wants. Its columns come in eights.

    Pallas cannot mask a store, so the interpreter writes runs of 1, 2, 4, ... rows.
    """
    if not interpret:
        inline.store(target, values, layout)
        return
    matrix, top, first_column, rows, columns = target

    def runs(count: Any, most: int, least: int) -> Any:
        """(first, size, whether it is used) for each power of two."""
        if count is None or isinstance(count, int):
            return [(0, most if count is None else min(count, most), True)]
        count = jnp.clip(count, 0, most)
        sizes = (1 << bit for bit in range(most.bit_length()) if 1 << bit >= least)
        return [(count & -2 * size, size, count & size != 0) for size in sizes]

    def write(row: Any, height: int, column: Any, width: int) -> None:
        part = lax.dynamic_slice(values, (row, column), (height, width))
        matrix[pl.ds(top + row, height), pl.ds(first_column + column, width)] = part

    for row, height, has_rows in runs(rows, min(len(values), matrix.shape[0]), 1):
        for column, width, has_columns in runs(columns, min(values.shape[1], matrix.shape[1]), 8):
            pl.when(has_rows & has_columns)(functools.partial(write, row, height, column, width))
