"""How an operator makes a small problem that is like a call, for a trial of any of its kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


class TileSize(NamedTuple):
    """What a kernel takes at once, so that a sample can be several times as large."""

    rows: int = 128
    columns: int = 128  # or keys
    depth: int = 256  # of a sum, in all the steps that are on the chip together


def in_float32(*_: Any) -> float:
    return 0.0


@dataclass(frozen=True)
class Sampler:
    """The samples of one pass.

    Attributes:
        shrink: from a `TileSize` and the shapes of a call's arrays, gives those of its sample, or
            None if there is nothing to compute. Calls with equal samples share a verdict.
        draw: from a generator, `padded` and a sample's shapes, gives NumPy arrays. If `padded`
            they end in NaN that must not show, and otherwise their last rows are in use.
        xla_tiles: for the XLA back end; of one size, which is quick to compile.
        rounding: from a sample's shapes, the relative error of one rounding that a kernel may make.
        times: how many times XLA's own error, or that rounding, a kernel may be off.
    """

    shrink: Callable[..., tuple[Any, ...] | None]
    draw: Callable[..., tuple[Any, ...]]
    xla_tiles: Any = None
    rounding: Callable[..., float] = in_float32
    times: int = 2


def rounding_of(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps) / 2


def shrunk(size: int, tile: int) -> int:
    """At most two tiles, of which the last is as full as that of `size`."""
    return min(size, tile + (size - 1) % tile + 1)


def shapes_of(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def resized(tree: Any, *shape: int) -> Any:
    """The same types in another shape. An absent array stays absent."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape, x.dtype), tree)


def filled(like: Any, values: Any) -> Any:
    """`values` in the shape and type of `like`, unless that is absent."""
    return None if like is None else np.broadcast_to(values, like.shape).astype(like.dtype)


def random(rng: np.random.Generator, like: Any, size: float = 1.0, unused: Any = None) -> Any:
    """Any integers, or normal floats of about that `size`, with NaN in the `unused` rows."""
    if like is None:
        return None
    if jnp.issubdtype(like.dtype, jnp.integer):
        bounds = np.iinfo(like.dtype)
        return rng.integers(bounds.min, bounds.max, like.shape, like.dtype, endpoint=True)
    values = rng.standard_normal(like.shape, np.float32) * np.float32(size)
    if unused is not None:
        values[unused] = np.nan
    return values.astype(like.dtype)


def uniform(rng: np.random.Generator, like: Any) -> np.ndarray:
    """From 0 to 1, for `filled`."""
    return rng.random(() if like is None else like.shape, np.float32)


def offsets_from(lengths: Any) -> Any:
    return np.cumsum([0, *lengths], dtype=np.int32)
