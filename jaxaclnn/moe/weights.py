"""Quantized expert weights, and the quantizers for weights and activations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.core.export import serializable
from jaxaclnn.core.flax_state import KnownToFlax
from jaxaclnn.core.numerics import finite_or
from jaxaclnn.core.transforms import forbid_gradient
from jaxaclnn.errors import require
from jaxaclnn.moe import int4


@serializable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int4Weights(KnownToFlax):
    """The weights of e experts, each k x n, at 4 bits. Build with `quantize_int4` or `from_packed`.

    The real weight is `w[e, t, j] * scale[e, g, j] + offset[e, g, j]`, where g = t // (k / G).
    Layers may be stacked along more leading axes, as for `scan`: the methods keep those axes.

    Attributes:
        packed: int32 [e, k, ceil(n / 8)]. Column 8c + p is bits 4p to 4p + 3 of word c, signed.
        scale: float32 [e, G, n].
        offset: float32 [e, G, n], or None for zeros.
    """

    packed: jax.Array
    scale: jax.Array
    offset: jax.Array | None = None

    @classmethod
    def from_packed(
        cls, w: ArrayInput, scale: ArrayInput, offset: ArrayInput | None = None
    ) -> "Int4Weights":
        """Wraps weights in CANN's layout: int32 [e, k, n / 8] with float scales [e, G, n]."""
        words = arguments.array("w", w, (jnp.int32, jnp.uint32)).view(jnp.int32)
        arguments.shape("w", words, experts=None, k=None, n_over_8=None)
        experts, k, width = words.shape
        return cls(words, *_scale_and_offset("", scale, offset, (experts, k, 8 * width)))

    @classmethod
    def concatenate(cls, parts: Sequence["Int4Weights"]) -> "Int4Weights":
        """Joins matrices side by side, such as a checkpoint's gate and up projections."""
        parts = arguments.items("parts", parts, cls, "a list of Int4Weights")
        parts = [checked_stack("parts", part) for part in parts]
        kinds = {(*part.shape[:-1], part.scale.shape[-2]) for part in parts}
        require(len(kinds) == 1, "parts", f"(e, k, G) of {sorted(kinds)}", "them to agree")
        whole = all(part.shape[-1] % 8 == 0 for part in parts[:-1])
        require(whole, "parts", [part.shape for part in parts], "columns in multiples of 8")
        if any(part.offset is not None for part in parts):
            offsets = (jnp.zeros_like(x.scale) if x.offset is None else x.offset for x in parts)
            parts = [cls(x.packed, x.scale, y) for x, y in zip(parts, offsets, strict=True)]
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=-1), *parts)

    @property
    def shape(self) -> tuple[int, ...]:
        """(e, k, n)."""
        return *self.packed.shape[:-1], self.scale.shape[-1]

    def unpack(self) -> jax.Array:
        """The integers, as int8 [e, k, n]."""
        weights = checked_stack("Int4Weights", self)
        return int4.unpack(weights.packed)[..., : weights.shape[-1]]

    def dequantize(self) -> jax.Array:
        """The real weights, as float32 [e, k, n]."""
        return _dequantize(checked_stack("Int4Weights", self))


@serializable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8Weights(KnownToFlax):
    """Like `Int4Weights`, at 8 bits. Build with `quantize_int8_weights` or `from_values`.

    Attributes:
        values: int8 [e, k, n].
        scale: float32 [e, G, n].
        offset: float32 [e, G, n], or None for zeros.
    """

    values: jax.Array
    scale: jax.Array
    offset: jax.Array | None = None

    @classmethod
    def from_values(
        cls, w: ArrayInput, scale: ArrayInput, offset: ArrayInput | None = None
    ) -> "Int8Weights":
        """Wraps int8 weights [e, k, n] with float scales [e, G, n]."""
        values = arguments.array("w", w, (jnp.int8,))
        arguments.shape("w", values, experts=None, k=None, n=None)
        return cls(values, *_scale_and_offset("", scale, offset, values.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        """(e, k, n)."""
        return self.values.shape

    def unpack(self) -> jax.Array:
        """The integers, as int8 [e, k, n]."""
        return checked_stack("Int8Weights", self).values

    def dequantize(self) -> jax.Array:
        """The real weights, as float32 [e, k, n]."""
        return _dequantize(checked_stack("Int8Weights", self))


QuantizedWeights = Int4Weights | Int8Weights
Quantized = TypeVar("Quantized", bound=QuantizedWeights)


def quantize_int4(w: ArrayInput, *, group_size: int | None = None) -> Int4Weights:
    """Rounds float weights [e, k, n] to the nearest of 16 evenly spaced values that include 0.

    Each column gets one scale for every `group_size` rows (static, a divisor of k), or one in all
    by default. The scale's sign puts the largest magnitude on the side that reaches -8. Nothing
    is clipped, so no weight moves by more than half a step. A group holding NaN or an infinity
    gets a NaN scale. There is no gradient.

    Examples:
        >>> weights = jaxaclnn.quantize_int4(jnp.array([[[4.0], [-1.5], [0.6]]]))
        >>> weights.dequantize().ravel().tolist()
        [4.0, -1.5, 0.5]
    """
    return _quantize_int4(*_in_groups("quantize_int4", w, group_size))


def quantize_int8_weights(w: ArrayInput, *, group_size: int | None = None) -> Int8Weights:
    """As `quantize_int4`, to the integers from -127 to 127. For a dense matrix, pass `w[None]`.

    Examples:
        >>> weights = jaxaclnn.quantize_int8_weights(jnp.array([[[254.0], [-10.2]]]))
        >>> weights.dequantize().ravel().tolist()
        [254.0, -10.0]
    """
    return _quantize_int8_weights(*_in_groups("quantize_int8_weights", w, group_size))


def _in_groups(operator: str, w: Any, group_size: Any) -> tuple[jax.Array, int]:
    w = arguments.array("w", w)
    arguments.shape("w", w, experts=None, k=None, n=None)
    k = w.shape[1]
    require(k > 0, "w", f"shape {w.shape}", "k of at least 1")
    size = k if group_size is None else arguments.static_int("group_size", group_size, 1)
    require(k % size == 0, "group_size", size, f"a divisor of k = {k}")
    return forbid_gradient(operator, w), size


def quantize_int8(x: ArrayInput) -> tuple[jax.Array, jax.Array]:
    """Quantizes activations [..., k] token by token: `x ~ values * scale[..., None]`.

    Returns int8 values in -127..127 and float32 scales, `max|x| / 127`. A row of zeros gets scale
    0, and one holding NaN or an infinity gets scale NaN. There is no gradient.

    Examples:
        >>> values, scale = jaxaclnn.quantize_int8(jnp.array([[254.0, -10.0]]))
        >>> values.tolist(), scale.tolist()
        ([[127, -5]], [2.0])
    """
    x = arguments.array("x", x)
    require(x.ndim > 0, "x", "a scalar", "[..., k]")
    return _quantize_int8(forbid_gradient("quantize_int8", x))


def checked(name: str, weights: Any) -> QuantizedWeights | jax.Array:
    """Weights of any kind, whose parts agree even if a dataclass was filled in by hand."""
    weights = arguments.unwrapped(weights)
    if isinstance(weights, QuantizedWeights):
        weights = checked_stack(name, weights)
        expected = "[experts, k, n]: one layer's, as scan or vmap takes them from a stack"
        require(len(weights.shape) == 3, name, f"shape {weights.shape}", expected)
        return weights
    dtype = arguments.raw_array(name, weights).dtype
    expected = "floats, or integers wrapped in Int4Weights or Int8Weights with their scales"
    require(not jnp.issubdtype(dtype, jnp.integer), name, f"dtype {dtype}", expected)
    floats = arguments.array(name, weights)
    arguments.shape(name, floats, experts=None, k=None, n=None)
    return floats


def checked_stack(name: str, weights: Quantized) -> Quantized:
    """Quantized weights [..., k, n] whose parts agree. JAX fills in the fields unchecked."""
    packed = isinstance(weights, Int4Weights)
    field, dtype = ("packed", jnp.int32) if packed else ("values", jnp.int8)
    integers = _integers(f"{name}.{field}", getattr(weights, field), dtype)
    *leading, width = integers.shape
    scale = arguments.factors(f"{name}.scale", weights.scale)
    n = scale.shape[-1] if packed and scale.ndim else width
    if packed:
        got, expected = f"shape {integers.shape}", f"a word for each 8 of the scale's {n} columns"
        require(width == (n + 7) // 8, f"{name}.packed", got, expected)
    factors = _scale_and_offset(f"{name}.", scale, weights.offset, (*leading, n))
    return cast(Quantized, type(weights)(integers, *factors))


def _integers(name: str, value: Any, dtype: DTypeLike) -> jax.Array:
    given = arguments.raw_array(name, value)
    # Floats cannot hold every word, so the obvious cure would give other weights.
    advice = "load the weights again and keep them out of the cast; casting back may lose bits"
    was_cast = jnp.issubdtype(given.dtype, jnp.floating)
    require(not was_cast, name, f"dtype {given.dtype}", f"{jnp.dtype(dtype)}: {advice}")
    require(given.ndim >= 2, name, f"shape {given.shape}", "[..., k, columns]")
    return arguments.array(name, value, (dtype,))


def _scale_and_offset(
    prefix: str, scale: Any, offset: Any, logical: tuple[int, ...]
) -> tuple[jax.Array, jax.Array | None]:
    """Checks both against the weights' (..., k, n)."""
    *leading, k, n = logical
    name = f"{prefix}scale"
    scale = arguments.factors(name, scale)
    fits = scale.ndim == len(logical) and scale.shape == (*leading, scale.shape[-2], n)
    expected = ", ".join(map(str, (*leading, "groups", n)))
    require(fits, name, f"shape {scale.shape}", f"[{expected}], for weights of shape {logical}")
    groups = scale.shape[-2]
    require(groups and k % groups == 0, name, f"{groups} groups", f"a divisor of k = {k}")
    if offset is not None:
        name = f"{prefix}offset"
        offset = arguments.factors(name, offset)
        require(offset.shape == scale.shape, name, f"shape {offset.shape}", f"{scale.shape}")
    return scale, offset


def _dequantize(weights: QuantizedWeights) -> jax.Array:
    size = weights.shape[-2] // weights.scale.shape[-2]
    real = weights.unpack().astype(jnp.float32) * jnp.repeat(weights.scale, size, axis=-2)
    return real if weights.offset is None else real + jnp.repeat(weights.offset, size, axis=-2)


def _round(x: jax.Array, scale: jax.Array, low: int, high: int) -> jax.Array:
    steps = x / scale
    return jnp.where(jnp.isfinite(steps), jnp.clip(jnp.round(steps), low, high), 0).astype(jnp.int8)


def _largest(x: jax.Array, axis: int) -> jax.Array:
    """At least 0, or NaN unless all are finite. XLA's max does not pass NaN on everywhere."""
    return finite_or(finite_or(x, jnp.inf).max(axis, keepdims=True, initial=0), jnp.nan)


@jax.jit(static_argnums=1)
def _quantize_int4(w: jax.Array, group_size: int) -> Int4Weights:
    def one_expert(w: jax.Array) -> Int4Weights:
        k, n = w.shape
        groups = w.astype(jnp.float32).reshape(k // group_size, group_size, n)
        up, down = groups.max(1, keepdims=True), -groups.min(1, keepdims=True)
        step = jnp.maximum(jnp.maximum(up, down) / 8, jnp.minimum(up, down) / 7)
        finite = jnp.isfinite(groups).all(1, keepdims=True)
        scale = jnp.where(finite, jnp.where(up > down, -step, step), jnp.nan)
        return Int4Weights(int4.pack(_round(groups, scale, -8, 7).reshape(k, n)), scale[:, 0])

    return jax.lax.map(one_expert, w)  # so that the float32 scratch is one expert's


@jax.jit(static_argnums=1)
def _quantize_int8_weights(w: jax.Array, group_size: int) -> Int8Weights:
    def one_expert(w: jax.Array) -> Int8Weights:
        k, n = w.shape
        groups = w.astype(jnp.float32).reshape(k // group_size, group_size, n)
        scale = _largest(jnp.abs(groups), 1) / 127
        return Int8Weights(_round(groups, scale, -127, 127).reshape(k, n), scale[:, 0])

    return jax.lax.map(one_expert, w)


@jax.jit
def _quantize_int8(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = x.astype(jnp.float32)
    scale = _largest(jnp.abs(x), -1) / 127
    return _round(x, scale, -127, 127), scale[..., 0]
