"""The types in which users hold quantized expert weights, and their checks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.core.export import serializable
from jaxaclnn.core.flax_state import KnownToFlax
from jaxaclnn.core.numerics import ceil_div
from jaxaclnn.errors import require
from jaxaclnn.moe import int4
from jaxaclnn.moe.packed import Packed, power_of_two_group

MXFP4_GROUP, NVFP4_GROUP = 32, 16
NEUTRAL = {"offset": 0, "factor": 1, "divisor": 1}  # what an absent field stands for


class QuantizedWeights(KnownToFlax):
    """What the weights of e experts, each k x n, do in every format.

    Layers may be stacked along more leading axes, as for `scan`: the methods keep those axes.
    """

    scale: jax.Array

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Joins matrices side by side, such as a checkpoint's gate and up projections."""
        listed = arguments.items("parts", parts, cls, f"a list of {cls.__name__}")
        parts = [part._checked("parts") for part in listed]
        kinds = {(*part.shape[:-1], part.scale.shape[-2]) for part in parts}
        require(len(kinds) == 1, "parts", f"(e, k, G) of {sorted(kinds)}", "them to agree")
        cut = any(part._described().has_nibbles and part.shape[-1] % 8 for part in parts[:-1])
        require(not cut, "parts", [part.shape for part in parts], "columns in multiples of 8")
        fields: dict[str, Any] = {name: _joined(name, parts) for name in vars(parts[0])}
        return cls(**fields)

    @property
    def shape(self) -> tuple[int, ...]:
        """(e, k, n)."""
        elements = next(iter(vars(self).values()))
        return *elements.shape[:-1], self.scale.shape[-1]

    def dequantize(self) -> jax.Array:
        """The real weights, as float32 [e, k, n]."""
        return self._checked(type(self).__name__)._described().decoded()

    def _checked(self, name: str) -> Self:
        """With parts that agree. JAX fills in the fields unchecked."""
        raise NotImplementedError

    def _described(self) -> Packed:
        raise NotImplementedError


@serializable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int4Weights(QuantizedWeights):
    """The weights of e experts, each k x n, at 4 bits. Build with `quantize_int4` or `from_packed`.

    The real weight is `w[e, t, j] * scale[e, g, j] + offset[e, g, j]`, where g = t // (k / G).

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

    def unpack(self) -> jax.Array:
        """The integers, as int8 [e, k, n]."""
        weights = self._checked("Int4Weights")
        return int4.unpack(weights.packed)[..., : weights.shape[-1]]

    def _checked(self, name: str) -> Self:
        scale = arguments.factors(f"{name}.scale", self.scale)
        words, logical = _words(f"{name}.packed", self.packed, scale)
        return type(self)(words, *_scale_and_offset(f"{name}.", scale, self.offset, logical))

    def _described(self) -> Packed:
        return Packed("int4", self.packed, self.scale, self.offset)


@serializable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8Weights(QuantizedWeights):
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

    def unpack(self) -> jax.Array:
        """The integers, as int8 [e, k, n]."""
        return self._checked("Int8Weights").values

    def _checked(self, name: str) -> Self:
        values = _elements(f"{name}.values", self.values, jnp.int8)
        factors = _scale_and_offset(f"{name}.", self.scale, self.offset, values.shape)
        return type(self)(values, *factors)

    def _described(self) -> Packed:
        return Packed("int8", self.values, self.scale, self.offset)


@serializable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fp4Weights(QuantizedWeights):
    """MXFP4 or NVFP4 weights. Build with `from_checkpoint`, `quantize_mxfp4` or `quantize_nvfp4`.

    The real weight is `w[e, t, j] * (scale[e, g, j] * factor[e, 0, j] / divisor[e, 0, j])`, where
    g is t's group of rows.

    Attributes:
        packed: int32 [e, k, ceil(n / 8)]. Column 8c + p is bits 4p to 4p + 3 of word c. Codes 0
            to 7 mean 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and adding 8 negates.
        scale: float8_e8m0fnu [e, k / 32, n] in MXFP4, and float8_e4m3fn [e, k / 16, n] in NVFP4.
        factor: float32 [e, 1, n], or None for ones.
        divisor: likewise. Some checkpoints store their factor's inverse, which would be rounded.
    """

    packed: jax.Array
    scale: jax.Array
    factor: jax.Array | None = None
    divisor: jax.Array | None = None

    def dequantize(self) -> jax.Array:
        """The real weights, as float32 [e, k, n]."""
        weights = self._checked("Fp4Weights")
        scale = weights.scale.astype(jnp.float32)
        if weights.factor is not None:
            scale *= weights.factor
        if weights.divisor is not None:
            # Or XLA would multiply by the inverse.
            scale /= lax.optimization_barrier(jnp.broadcast_to(weights.divisor, scale.shape))
        return Packed("e2m1", weights.packed, scale).decoded()

    def _checked(self, name: str) -> Self:
        types = jnp.float8_e8m0fnu, jnp.float8_e4m3fn
        scale = _in_stored_type(f"{name}.scale", self.scale, types)
        words, (*leading, k, n) = _words(f"{name}.packed", self.packed, scale)
        size = MXFP4_GROUP if scale.dtype == jnp.float8_e8m0fnu else NVFP4_GROUP
        groups = _groups_of(f"{name}.scale", scale, (*leading, k, n))
        got, expected = f"{groups} groups over k = {k}", f"one for each {size} rows"
        require(groups * size == k, f"{name}.scale", got, f"{expected}, as {scale.dtype} says")
        factor = _optional(f"{name}.factor", self.factor, (*leading, 1, n))
        divisor = _optional(f"{name}.divisor", self.divisor, (*leading, 1, n))
        return type(self)(words, scale, factor, divisor)

    def _described(self) -> Packed:
        factor = self.factor
        if self.divisor is not None:
            factor = (1 if factor is None else factor) / self.divisor
        return Packed("e2m1", self.packed, self.scale, factor=factor)


@serializable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fp8Weights(QuantizedWeights):
    """FP8 weights with their scales. Build with `from_checkpoint` or `quantize_fp8`.

    The real weight is `w[e, t, j] * scale[e, g, j]`, where g is t's group of rows.

    Attributes:
        values: uint8 [e, k, n], the bits of float8_e4m3fn. On a CPU, XLA would widen a whole array
            of that type to take one layer from it.
        scale: [e, G, n] in float32, bfloat16, float16 or float8_e8m0fnu. Several groups each have
            the power of two of rows that cuts k into G, and the last may be short.
    """

    values: jax.Array
    scale: jax.Array

    def _checked(self, name: str) -> Self:
        is_typed = getattr(self.values, "dtype", None) == jnp.float8_e4m3fn
        require(not is_typed, f"{name}.values", "dtype float8_e4m3fn", "its bits: view(jnp.uint8)")
        values = _elements(f"{name}.values", self.values, jnp.uint8)
        scale = arguments.array(
            f"{name}.scale", self.scale, (*arguments.FLOATS, jnp.float8_e8m0fnu)
        )
        k, groups = values.shape[-2], _groups_of(f"{name}.scale", scale, values.shape)
        fits = groups == 1 or (groups and ceil_div(k, power_of_two_group(k, groups)) == groups)
        expected = "one, or as many as some power of two of rows cuts k into"
        require(fits, f"{name}.scale", f"{groups} groups over k = {k}", expected)
        return type(self)(values, scale)

    def _described(self) -> Packed:
        return Packed("e4m3", self.values, self.scale)


def checked(name: str, weights: Any, *, stacked: bool = False) -> Packed | jax.Array:
    """One layer's weights of any kind as a back end takes them, or a stack of such."""
    axes = dict.fromkeys(("layers",) * stacked + ("experts", "k", "n"))
    weights = arguments.unwrapped(weights)
    if isinstance(weights, Packed):
        return weights
    if isinstance(weights, QuantizedWeights):
        packed = weights._checked(name)._described()
        advice = "" if stacked else ": one layer's, as OneLayer, scan or vmap takes from a stack"
        expected = f"[{', '.join(axes)}]{advice}"
        require(len(packed.shape) == len(axes), name, f"shape {packed.shape}", expected)
        return packed
    dtype = arguments.raw_array(name, weights).dtype
    expected = "floats of 16 or 32 bits, or Int4Weights, Int8Weights, Fp4Weights or Fp8Weights"
    is_bare = jnp.issubdtype(dtype, jnp.integer) or dtype == jnp.float8_e4m3fn
    require(not is_bare, name, f"dtype {dtype}", f"{expected}, which hold the scales")
    floats = arguments.array(name, weights)
    arguments.shape(name, floats, **axes)
    return floats


def checked_stack(name: str, weights: QuantizedWeights) -> QuantizedWeights:
    """Quantized weights [..., k, n] whose parts agree."""
    return weights._checked(name)


def described(weights: QuantizedWeights) -> Packed:
    """Unchecked, so the parts may be mere shapes."""
    return weights._described()


def common_type(scales: Sequence[Any]) -> DTypeLike:
    """Their own if they agree, or else float32, which holds every type of scale."""
    return scales[0].dtype if len({x.dtype for x in scales}) == 1 else jnp.float32


def _joined(field: str, parts: Sequence[QuantizedWeights]) -> jax.Array | None:
    given = [getattr(part, field) for part in parts]
    present = [x for x in given if x is not None]
    if not present:
        return None
    dtype = common_type(present)
    arrays = [
        jnp.full((*present[0].shape[:-1], part.shape[-1]), NEUTRAL[field], dtype)
        if x is None
        else x.astype(dtype)
        for x, part in zip(given, parts, strict=True)
    ]
    return jnp.concatenate(arrays, axis=-1)


def _in_stored_type(name: str, value: Any, dtypes: Sequence[DTypeLike]) -> jax.Array:
    given = arguments.raw_array(name, value).dtype
    # Floats cannot hold every word, so the obvious cure would give other weights.
    advice = "load the weights again and keep them out of the cast; casting back may lose bits"
    was_cast = jnp.issubdtype(given, jnp.floating) and given.itemsize > 1
    expected = " or ".join(jnp.dtype(dtype).name for dtype in dtypes)
    require(not was_cast, name, f"dtype {given}", f"{expected}: {advice}")
    return arguments.array(name, value, dtypes)


def _elements(name: str, value: Any, dtype: DTypeLike) -> jax.Array:
    elements = _in_stored_type(name, value, (dtype,))
    require(elements.ndim >= 2, name, f"shape {elements.shape}", "[..., k, columns]")
    return elements


def _words(name: str, value: Any, scale: jax.Array) -> tuple[jax.Array, tuple[int, ...]]:
    """Words of nibbles, and the (..., k, n) that they hold."""
    words = _elements(name, value, jnp.int32)
    *leading, width = words.shape
    n = scale.shape[-1] if scale.ndim else width
    expected = f"a word for each 8 of the scale's {n} columns"
    require(width == (n + 7) // 8, name, f"shape {words.shape}", expected)
    return words, (*leading, n)


def _groups_of(name: str, scale: jax.Array, logical: tuple[int, ...]) -> int:
    """Checks the scale's other axes against the weights' (..., k, n)."""
    *leading, _, n = logical
    fits = scale.ndim == len(logical) and scale.shape == (*leading, scale.shape[-2], n)
    expected = ", ".join(map(str, (*leading, "groups", n)))
    require(fits, name, f"shape {scale.shape}", f"[{expected}], for weights of shape {logical}")
    return scale.shape[-2]


def _optional(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array | None:
    if value is None:
        return None
    factors = arguments.factors(name, value)
    require(factors.shape == shape, name, f"shape {factors.shape}", f"{shape}")
    return factors


def _scale_and_offset(
    prefix: str, scale: Any, offset: Any, logical: tuple[int, ...]
) -> tuple[jax.Array, jax.Array | None]:
    """Those of integers, which come in equal groups."""
    name, k = f"{prefix}scale", logical[-2]
    scale = arguments.factors(name, scale)
    groups = _groups_of(name, scale, logical)
    require(groups and k % groups == 0, name, f"{groups} groups", f"a divisor of k = {k}")
    return scale, _optional(f"{prefix}offset", offset, scale.shape)
