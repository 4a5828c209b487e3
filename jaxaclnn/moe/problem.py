"""The checked description of a grouped matmul, which every back end takes."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxaclnn.core.numerics import padded_to
from jaxaclnn.core.ragged import read_block
from jaxaclnn.core.transforms import STATIC
from jaxaclnn.moe.packed import Packed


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

    x: jax.Array  # [m, k]: floats, or int8 with weights that are quantized to anything but FP8
    weights: Packed | jax.Array  # [e, k, n]
    offsets: jax.Array  # int32 [e + 1], ascending from 0 to at most m
    x_scale: jax.Array | None = None  # float32 [m]
    combine: Combine | None = None  # its index is -1 on rows past the last group
    # CANN's compensation term, float32 [e, n]. With it, the product is (x - 8) @ w + bias.
    bias: jax.Array | None = None
    # int32 []. With it, the weights hold several layers' experts, and ours are the e from this one.
    # There is no bias then.
    first_expert: jax.Array | None = None
    # The weights are [e, n, k]. Quantized ones then have no factors, and x is floats.
    transposed: bool = field(default=False, metadata=STATIC)
    # What a back end may do to save work: round a float32 x to the precision of the weights, though
    # not to their range, and round its result to the type that the caller will cast it to.
    rounds_x: bool = field(default=False, metadata=STATIC)
    rounded_to: Any = field(default=None, metadata=STATIC)

    @property
    def rows(self) -> int:
        """Of the result, as `columns` is."""
        return len(self.x) if self.combine is None else self.combine.num_rows

    @property
    def columns(self) -> int:
        return self.weights.shape[1 if self.transposed else 2]

    @property
    def experts(self) -> int:
        return self.weights.shape[0] if self.first_expert is None else len(self.offsets) - 1

    def without_other_layers(self) -> "Problem":
        """The same product, on a copy of its own experts if they lie in a stack."""
        if self.first_expert is None:
            return self
        return replace(self, weights=jax.tree.map(self._own, self.weights), first_expert=None)

    def padded(self, part: jax.Array, *units: int) -> jax.Array:
        """`padded_to` for a part of the weights. If that makes a copy, it has no other layers."""
        is_copied = any(
            size % unit for size, unit in zip(part.shape[::-1], units[::-1], strict=False)
        )
        return padded_to(self._own(part) if is_copied else part, *units)

    def _own(self, part: jax.Array) -> jax.Array:
        if self.first_expert is None:
            return part
        corner = self.first_expert, *[0] * (part.ndim - 1)
        return read_block(part, corner, (self.experts, *part.shape[1:]))

    @property
    def multiplies_integers(self) -> bool:
        """If not, a back end's float loop can take it: bfloat16 holds every int8."""
        weights = self.weights
        return isinstance(weights, Packed) and weights.has_integers and self.x.dtype == jnp.int8

    @property
    def decodes(self) -> bool:
        """Whether quantized weights take the float loop."""
        return isinstance(self.weights, Packed) and not self.multiplies_integers

    @property
    def has_factors(self) -> bool:
        weighted = self.combine is not None and self.combine.weights is not None
        return weighted or self.x_scale is not None

    def row_factors(self) -> jax.Array:
        """float32 [m]: each row's scale times its weight in the combine."""
        scale = jnp.ones(len(self.x), jnp.float32) if self.x_scale is None else self.x_scale
        weights = None if self.combine is None else self.combine.weights
        return scale if weights is None else scale * weights


class RowSum(NamedTuple):
    """The combine by itself, without weights, which is the gradient of gathering rows."""

    rows: jax.Array  # floats [m, n]
    combine: Combine


# The fields of `Problem`, without and with those that only the gradient of x uses.
FORWARD_FIELDS = frozenset(
    {"x", "weights", "offsets", "x_scale", "combine", "bias", "first_expert"}
)
GRADIENT_FIELDS = FORWARD_FIELDS | {"transposed", "rounds_x", "rounded_to"}


class Forward(Protocol):
    """float32 [m, n], or [num_rows, n] with a combine. It gives x's gradient too, transposed.

    Where x is bfloat16, it may round decoded weights to that. Their factors apply to the sums.
    """

    def __call__(self, problem: Problem, tiles: Any) -> jax.Array: ...


class WeightGradient(Protocol):
    """Each expert's `x.T @ d_rows`, as floats [e, k, n]. Unrouted rows may hold anything."""

    def __call__(self, problem: Problem, d_rows: jax.Array, tiles: Any) -> jax.Array: ...


class RowSums(Protocol):
    """[num_rows, n] in the type of the rows, summed in float32."""

    def __call__(self, call: RowSum, tiles: Any) -> jax.Array: ...


def routed(offsets: jax.Array, rows: int) -> jax.Array:
    """Which of the `rows` belong to some expert."""
    return jnp.arange(rows, dtype=jnp.int32) < offsets[-1]
