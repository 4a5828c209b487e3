"""How the TPU kernels hold their arrays.

A block of scores is [keys, rows], with the rows along the lanes. A row's statistics are then
dense vectors, its maximum and sum need no shuffles across lanes, and a head size below the matrix
unit's width wastes nothing in the products that have it as their first axis.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.attention.tpu.tiles import LANES
from jaxaclnn.numerics import finite_or, round_up

SUBLANES = 8


def tokens_first(x: jax.Array, tokens: int, width: int | None = None) -> jax.Array:
    """[T, N, D] as finite [N, `tokens`, D], with D padded to whole lanes."""
    return _padded(x, tokens, width or round_up(x.shape[2], LANES)).transpose(1, 0, 2)


def tokens_last(x: jax.Array, tokens: int, width: int | None = None) -> jax.Array:
    """[T, N, D] as finite [N, D, `tokens`], with D padded to whole registers."""
    return _padded(x, tokens, width or round_up(x.shape[2], 2 * SUBLANES)).transpose(1, 2, 0)


def _padded(x: jax.Array, tokens: int, width: int) -> jax.Array:
    return jnp.pad(finite_or(x, 0), ((0, tokens - len(x)), (0, 0), (0, width - x.shape[2])))


def along_sublanes(words: jax.Array) -> jax.Array:
    """A value for each key, repeated across the lanes."""
    return jnp.broadcast_to(words[:, None], (len(words), LANES))


def pack(vectors: Any, heads: int) -> tuple[jax.Array, Any]:
    """A tree of 32-bit [N or 1, T] arrays as one int32 [N, 8 or 16, T], so one copy moves them all.

    Also returns the tree's types, for `unpack`.
    """
    words = [lax.bitcast_convert_type(x, jnp.int32) for x in jax.tree.leaves(vectors)]
    stacked = jnp.stack([jnp.broadcast_to(x, (heads, x.shape[1])) for x in words], 1)
    stacked = jnp.pad(stacked, ((0, 0), (0, -len(words) % SUBLANES), (0, 0)))
    return stacked, jax.tree.map(lambda x: x.dtype, vectors)


def unpack(ref: Any, index: Any, lanes: slice, types: Any) -> Any:
    """The tree that `pack` took, as [1, lanes] arrays, from `ref[index]`."""
    dtypes, tree = jax.tree.flatten(types)
    words = ref[index, :, lanes]
    vectors = [lax.bitcast_convert_type(words[n : n + 1], dtype) for n, dtype in enumerate(dtypes)]
    return tree.unflatten(vectors)


def strips(total: int, most: int) -> list[slice]:
    return [slice(start, min(start + most, total)) for start in range(0, total, most)]


def matmul(lhs: jax.Array, rhs: jax.Array, *, rhs_axis: int = 0) -> jax.Array:
    """Sums over the last axis of `lhs` and that axis of `rhs`, in float32."""
    precision = lax.Precision.HIGHEST if lhs.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot_general(lhs, rhs, (((1,), (rhs_axis,)), ((), ())), precision, jnp.float32)
