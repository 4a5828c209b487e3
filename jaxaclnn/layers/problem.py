"""The description of a quantized layer that runs as one chain of kernels."""

from typing import Any, NamedTuple, Protocol

import jax
from jax.typing import DTypeLike


class Layer(NamedTuple):
    """Routed experts with `swiglu` between their matmuls."""

    x: jax.Array
    ids: jax.Array
    weights: jax.Array
    ups: tuple[Any, ...]
    down: Any


class ChainTiles(NamedTuple):
    """Those of each matmul."""

    up: Any
    down: Any


class Chain(Protocol):
    """[T, H] in `dtype`."""

    def __call__(self, layer: Layer, dtype: DTypeLike, tiles: Any) -> jax.Array: ...
