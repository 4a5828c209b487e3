"""The description of a quantized layer that runs as one chain of kernels."""

from typing import Any, NamedTuple, Protocol

import jax
from jax.typing import DTypeLike

from jaxaclnn.dispatch import Request


class Layer(NamedTuple):
    """Routed experts with `swiglu` between their matmuls, whose rows are int8."""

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
    """[T, H] in `dtype`. A layer with a `LowRank` comes with the request for its products."""

    def __call__(
        self, layer: Layer, dtype: DTypeLike, tiles: Any, adapters: Request | None = None
    ) -> jax.Array: ...
