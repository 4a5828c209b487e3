"""The two matmuls of each expert and the activation between them, on rows sorted by expert."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxaclnn.errors import require
from jaxaclnn.moe.api import grouped_matmul
from jaxaclnn.moe.vjp import Implementation
from jaxaclnn.moe.weights import QuantizedWeights, quantize_int8
from jaxaclnn.transforms import STATIC

Weights: TypeAlias = QuantizedWeights | jax.Array
Activation: TypeAlias = Callable[[jax.Array], jax.Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Experts:
    up: Weights
    down: Weights
    prefix: str = field(metadata=STATIC)  # of the two arguments' names, for errors

    @property
    def size(self) -> int:
        return self.up.shape[0]


class Rows(NamedTuple):
    """Floats, or int8 with a scale for each row."""

    values: jax.Array
    scale: jax.Array | None = None


def tokens_for(weights: Weights, x: jax.Array) -> Rows:
    """Floats as a grouped matmul with these weights takes them."""
    return Rows(*quantize_int8(x)) if isinstance(weights, QuantizedWeights) else Rows(x)


@dataclass(frozen=True)
class FeedForward:
    """What all the experts of a layer have in common."""

    activation: Activation
    dtype: Any  # in which float weights get their input
    implementation: Implementation

    def hidden(self, experts: Experts, rows: Rows, sizes: jax.Array) -> Rows:
        """The input of `experts.down`."""
        if rows.scale is None:
            rows = tokens_for(experts.up, rows.values)
        elif not isinstance(experts.up, QuantizedWeights):
            rows = Rows((rows.values.astype(jnp.float32) * rows.scale[:, None]).astype(self.dtype))
        hidden, down = self.activation(self._multiply(rows, experts.up, sizes)), experts.down
        fits = down.shape[1] == hidden.shape[-1]
        expected = f"[experts, {hidden.shape[-1]}, width], to take the activation's result"
        require(fits, f"{experts.prefix}down", f"shape {down.shape}", expected)
        quantized = isinstance(down, QuantizedWeights)
        return tokens_for(down, hidden if quantized else hidden.astype(self.dtype))

    def results(self, experts: Experts, rows: Rows, sizes: jax.Array) -> jax.Array:
        """A float32 row for each of `rows`; zeros past the last group."""
        return self._multiply(self.hidden(experts, rows, sizes), experts.down, sizes)

    def _multiply(self, rows: Rows, weights: Weights, sizes: jax.Array) -> jax.Array:
        return grouped_matmul(
            rows.values, weights, sizes, x_scale=rows.scale, implementation=self.implementation
        )
