"""The checked description of a grouped matmul, which every back end takes."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from jaxaclnn.moe.weights import QuantizedWeights
from jaxaclnn.transforms import STATIC


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Combine:
    """Sums row i, times its weight, into output row `row_index[i]`, in ascending order of i."""

    row_index: jax.Array  # int32 [m]; rows that point outside the output are dropped
    weights: jax.Array | None  # float32 [m]
    num_rows: int = field(metadata=STATIC)

    def kept(self) -> jax.Array:
        return (self.row_index >= 0) & (self.row_index < self.num_rows)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """Rows `offsets[g]` to `offsets[g + 1]` of `x` times expert g's matrix, in float32."""

    x: jax.Array  # [m, k]: int8 with quantized weights, else float
    weights: QuantizedWeights | jax.Array  # [e, k, n]
    offsets: jax.Array  # int32 [e + 1], ascending from 0 to at most m
    x_scale: jax.Array | None = None  # float32 [m]
    combine: Combine | None = None  # its index is -1 on rows past the last group
    # CANN's compensation term, float32 [e, n]. With it, the product is (x - 8) @ w + bias.
    bias: jax.Array | None = None
    transposed: bool = field(default=False, metadata=STATIC)  # float weights are [e, n, k]

    @property
    def columns(self) -> int:
        return self.weights.shape[1 if self.transposed else 2]


def routed(offsets: jax.Array, rows: int) -> jax.Array:
    """Which of the `rows` belong to some expert."""
    return jnp.arange(rows, dtype=jnp.int32) < offsets[-1]
