"""The MXFP8 format: its container, its quantizer and its decoding."""

from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.core.export import serializable
from jaxaclnn.core.flax_state import KnownToFlax
from jaxaclnn.core.numerics import ceil_div, power_of_two
from jaxaclnn.core.transforms import STATIC, forbid_gradient
from jaxaclnn.errors import invalid, missing, require

BLOCK = 32
BIAS = 127
NAN_CODE = 255
ELEMENT_TYPES = (jnp.float8_e4m3fn, jnp.float8_e5m2)

_FRACTION_BITS = 23  # of float32
_FRACTION = (1 << _FRACTION_BITS) - 1
_NAN_BITS = np.int32(0x7FC00000)


@serializable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MXArray(KnownToFlax):
    """FP8 elements with one scale for each 32 of them along `axis`; the last block may be short.

    Attributes:
        elements: float8_e4m3fn or float8_e5m2.
        scales: E8M0 codes as uint8 (float8_e8m0fnu is accepted too), shaped like `elements` with
            ceil(size / 32) along `axis`. Code c means 2^(c - 127), and 255 means NaN.
        axis: static.
    """

    elements: jax.Array
    scales: jax.Array
    axis: int = field(default=0, metadata=STATIC)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape


def mx_quantize(
    x: ArrayInput,
    *,
    axis: int = 0,
    dtype: DTypeLike = jnp.float8_e4m3fn,
    rounding: Literal["floor", "ceil"] = "floor",
) -> MXArray:
    """Quantizes float16, bfloat16 or float32 values to MXFP8, in blocks of 32 along `axis`.

    Each block gets a scale 2^s, and each element is x / 2^s rounded to nearest even. A block of
    zeros gets code 0; one holding NaN or an infinity gets code 255. There is no gradient.

    Args:
        x: any shape.
        axis: static, like the other options; 0 is what `mx_matmul_add` takes.
        dtype: float8_e4m3fn or float8_e5m2.
        rounding: of the scale. "floor" is the rule of OCP MX 1.0 and clips a block's largest
            values by up to 12.5%. "ceil" is the smallest scale that clips nothing.

    Examples:
        >>> q = jaxaclnn.mx_quantize(jnp.array([500.0, 17.0, -1.0]))
        >>> q.scales.tolist(), q.elements.tolist()
        ([127], [448.0, 16.0, -1.0])
    """
    x = arguments.array("x", x)
    axis = _axis(axis, x.ndim)
    arguments.one_of("rounding", rounding, ("floor", "ceil"))
    x = forbid_gradient("mx_quantize", x)
    return _quantize(x, axis, element_type("dtype", dtype), rounding == "ceil")


def mx_dequantize(x: MXArray) -> jax.Array:
    """The values of `x` as float32, exact unless they overflow or fall below 2^-126.

    Layers that were stacked along new leading axes, as for `scan`, give each layer's values.

    Examples:
        >>> jaxaclnn.mx_dequantize(jaxaclnn.mx_quantize(jnp.array([512.0, 8.0]))).tolist()
        [512.0, 8.0]
    """
    return _dequantize(forbid_gradient("mx_dequantize", checked("x", x, stacked=True)))


def checked(name: str, x: Any, *, stacked: bool = False) -> MXArray:
    """An `MXArray` whose parts agree, with uint8 scales and an axis counted from the front.

    Stacking moves the blocks to a later axis than the static one. With `stacked`, the scales'
    shape says which: if two axes fit, both have size 1 and mean the same.
    """
    x, expected = arguments.unwrapped(x), "an MXArray, as mx_quantize returns"
    if x is None:
        raise missing(name, expected)
    require(isinstance(x, MXArray), name, type(x).__name__, expected)
    elements = arguments.array(f"{name}.elements", x.elements, ELEMENT_TYPES)
    scales = scale_codes(f"{name}.scales", x.scales)
    axis = _axis(x.axis, elements.ndim)
    fitting = [
        tuple(ceil_div(n, BLOCK) if i == along else n for i, n in enumerate(elements.shape))
        for along in range(axis, elements.ndim if stacked and x.axis >= 0 else axis + 1)
    ]
    require(scales.shape in fitting, f"{name}.scales", f"shape {scales.shape}", str(fitting[0]))
    return MXArray(elements, scales, axis + fitting.index(scales.shape))


def scale_codes(name: str, scales: Any) -> jax.Array:
    """E8M0 scales as their uint8 codes."""
    scales = arguments.array(name, scales, (jnp.uint8, jnp.float8_e8m0fnu))
    return lax.bitcast_convert_type(scales, jnp.uint8)


def element_type(name: str, dtype: Any) -> np.dtype:
    expected = "float8_e4m3fn or float8_e5m2"
    try:
        dtype = np.dtype(dtype)
    except TypeError:
        raise invalid(name, repr(dtype), expected) from None
    require(dtype in ELEMENT_TYPES, name, dtype, expected)
    return dtype


def in_blocks(x: jax.Array, axis: int = 0) -> jax.Array:
    """Splits `axis` into [blocks, 32], filling the last block with zeros."""
    size = x.shape[axis]
    x = jnp.pad(x, [(0, -size % BLOCK if i == axis else 0) for i in range(x.ndim)])
    return x.reshape(*x.shape[:axis], ceil_div(size, BLOCK), BLOCK, *x.shape[axis + 1 :])


def bits_of(elements: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(elements, jnp.uint8)


def decode(bits: jax.Array, dtype: DTypeLike) -> jax.Array:
    """FP8 bit patterns as float32, by way of float16's.

    XLA may cancel a cast from FP8 against the quantizer's cast to it, which would undo the
    rounding whenever both sit in one `jit`.
    """
    wide = bits.astype(jnp.uint16)
    if dtype == jnp.float8_e5m2:
        return lax.bitcast_convert_type(wide << 8, jnp.float16).astype(jnp.float32)
    half = lax.bitcast_convert_type((wide & 0x80) << 8 | (wide & 0x7F) << 7, jnp.float16)
    return jnp.where(wide & 0x7F == 0x7F, jnp.nan, half.astype(jnp.float32) * 256)


def factor_of(codes: jax.Array, shift: int = 0) -> jax.Array:
    """The scales times 2^shift, as float32 that bfloat16 holds too.

    Where that is no normal number the factor is merely finite, which serves a block of zeros.
    """
    codes = codes.astype(jnp.int32)
    bits = jnp.minimum(codes + shift, NAN_CODE - 1) << _FRACTION_BITS
    return lax.bitcast_convert_type(jnp.where(codes == NAN_CODE, _NAN_BITS, bits), jnp.float32)


def times_power_of_two(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """x * 2^exponent for exponents from -254 to 254, or 0 where that is below 2^-126.

    By bit fields, since the factor alone may not fit, and XLA would multiply two halves of it.
    """
    bits = lax.bitcast_convert_type(x, jnp.int32)
    old = bits >> _FRACTION_BITS & NAN_CODE
    new = jnp.clip(old + exponent, 0, NAN_CODE)
    fraction = jnp.where((new == 0) | (new == NAN_CODE), 0, bits & _FRACTION)
    moved = lax.bitcast_convert_type(bits >> 31 << 31 | new << _FRACTION_BITS | fraction, x.dtype)
    return jnp.where((old == 0) | (old == NAN_CODE), x, moved)


def _axis(axis: Any, rank: int) -> int:
    require(rank > 0, "x", "a scalar", "an array")
    return arguments.static_int("axis", axis, -rank, rank - 1) % rank


def _from_blocks(x: jax.Array, axis: int, size: int) -> jax.Array:
    merged = x.reshape(*x.shape[:axis], x.shape[axis] * BLOCK, *x.shape[axis + 2 :])
    return lax.slice_in_dim(merged, 0, size, axis=axis)


@jax.jit(static_argnums=(1, 2, 3))
def _quantize(x: jax.Array, axis: int, dtype: np.dtype, round_up: bool) -> MXArray:
    # Bit fields throughout: XLA flushes subnormals in arithmetic, and its log2 is not exact.
    if x.dtype == jnp.bfloat16:
        bits = lax.bitcast_convert_type(x, jnp.int16).astype(jnp.int32) << 16
    else:
        bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
    bits = in_blocks(bits, axis)
    magnitude = bits & 0x7FFFFFFF
    peak = magnitude.max(axis + 1, keepdims=True)
    largest = float(jnp.finfo(dtype).max)
    code = (peak >> _FRACTION_BITS) - (jnp.finfo(dtype).maxexp - 1)
    if round_up:  # both types end at 1.75 times a power of two
        code += (peak & _FRACTION > 3 << (_FRACTION_BITS - 2)).astype(jnp.int32)
    code = jnp.maximum(code, 0)
    finite = peak >> _FRACTION_BITS != NAN_CODE

    normal = lax.bitcast_convert_type(magnitude, jnp.float32) * power_of_two(BIAS - code)
    subnormal = magnitude.astype(jnp.float32) * power_of_two(jnp.maximum(-22 - code, -126))
    scaled = jnp.minimum(jnp.where(magnitude > _FRACTION, normal, subnormal), largest)
    signed = bits_of(scaled.astype(dtype)) | ((bits >> 24) & 0x80).astype(jnp.uint8)
    elements = _from_blocks(jnp.where(finite, signed, 0), axis, x.shape[axis])
    scales = jnp.where(finite, code, NAN_CODE).astype(jnp.uint8).squeeze(axis + 1)
    return MXArray(lax.bitcast_convert_type(elements, dtype), scales, axis)


@jax.jit
def _dequantize(x: MXArray) -> jax.Array:
    codes = jnp.expand_dims(x.scales, x.axis + 1).astype(jnp.int32)
    elements = decode(in_blocks(bits_of(x.elements), x.axis), x.elements.dtype)
    values = jnp.where(codes == NAN_CODE, jnp.nan, times_power_of_two(elements, codes - BIAS))
    return _from_blocks(values, x.axis, x.shape[x.axis])
