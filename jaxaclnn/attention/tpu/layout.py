"""How the TPU kernels hold their arrays, and the steps that both take on a block."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaclnn.attention.formula.scores import Rows
from jaxaclnn.attention.kernels.vectors import describe_rows
from jaxaclnn.attention.problem import Operands, Problem, Ranges
from jaxaclnn.core.numerics import finite_or, round_up
from jaxaclnn.dispatch.chips import LANES

_LOWEST = np.int32(-(2**31))


class Window(NamedTuple):
    """A row's range, shifted to the bottom of int32 so that keys before it wrap to the top.

    One comparison then tests both ends. The chip has few mask registers, and spills the rest.
    """

    lead: Any
    end: Any

    def sees(self, key: jax.Array) -> jax.Array:
        return key + self.lead < self.end

    def is_empty(self) -> jax.Array:
        return self.end == _LOWEST


def row_vectors(problem: Problem, operands: Operands, ranges: Ranges) -> tuple[Window, Rows]:
    rows = describe_rows(problem, operands, ranges)
    window = Window(_LOWEST - rows.start, _LOWEST + (rows.stop - rows.start))
    return window, rows._replace(start=None, stop=None)


def by_head(x: jax.Array, tokens: int) -> jax.Array:
    """[T, N, D] as [N, `tokens`, D], with D padded to whole lanes."""
    padding = (0, 0), (0, tokens - len(x)), (0, round_up(x.shape[2], LANES) - x.shape[2])
    return jnp.pad(x.swapaxes(0, 1), padding)


def finite_by_head(x: jax.Array, tokens: int) -> jax.Array:
    return finite_or(by_head(x, tokens), 0)  # in this order XLA makes one pass of the two


def from_heads(x: jax.Array, like: jax.Array) -> jax.Array:
    """Undoes `by_head` for an array of the size of `like`."""
    return x[:, : len(like), : like.shape[2]].swapaxes(0, 1)


def as_column(vector: jax.Array) -> jax.Array:
    """[1, n] as [n, 128], each entry repeated across the lanes."""
    return jnp.broadcast_to(vector, (LANES, vector.shape[1])).T


def widened(column: jax.Array, width: int) -> jax.Array:
    """[n, 128] repeated to [n, `width`], which costs nothing."""
    return jnp.tile(column, (1, width // LANES))


def matmul(lhs: jax.Array, rhs: jax.Array, *, rhs_axis: int = 0) -> jax.Array:
    """Sums over the last axis of `lhs` and that axis of `rhs`, in float32."""
    precision = lax.Precision.HIGHEST if lhs.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot_general(lhs, rhs, (((1,), (rhs_axis,)), ((), ())), precision, jnp.float32)
