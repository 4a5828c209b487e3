"""Rounds float weights to each quantized format, and activations to int8."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.core.numerics import exponent_of, finite_or, padded_to, power_of_two
from jaxaclnn.core.transforms import forbid_gradient
from jaxaclnn.errors import require
from jaxaclnn.moe import e2m1, int4
from jaxaclnn.moe.weights import (
    MXFP4_GROUP,
    NVFP4_GROUP,
    Fp4Weights,
    Fp8Weights,
    Int4Weights,
    Int8Weights,
)

_LARGEST_E4M3, _SMALLEST_E4M3 = 448, 2.0**-9
FLOAT_ACTIVATIONS = (
    "keep the activations in floats, which any quantized weights take: pass float x to a grouped "
    "matmul, and quantize_activations=False, without send_int8, to an expert layer"
)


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


def quantize_mxfp4(w: ArrayInput) -> Fp4Weights:
    """Rounds float weights [e, k, n] to MXFP4; k is a multiple of 32.

    As the OCP's specification has it, each 32 rows of a column share the power of two that puts
    their largest magnitude between 4 and 8, and what is then above 6 becomes 6. A group holding
    NaN or an infinity gets a NaN scale. There is no gradient.

    Examples:
        >>> w = jnp.zeros((1, 32, 1)).at[0, :3, 0].set(jnp.array([12.0, -2.9, 0.7]))
        >>> jaxaclnn.quantize_mxfp4(w).dequantize()[0, :3, 0].tolist()
        [12.0, -3.0, 1.0]
    """
    return _quantize_mxfp4(_in_whole_groups("quantize_mxfp4", w, MXFP4_GROUP))


def quantize_nvfp4(w: ArrayInput) -> Fp4Weights:
    """Rounds float weights [e, k, n] to NVFP4; k is a multiple of 16.

    Each 16 rows of a column share an FP8 scale, and each expert has one factor, its largest finite
    magnitude over 6 * 448. A group holding NaN or an infinity gets a NaN scale. There is no
    gradient.

    Examples:
        >>> w = jnp.zeros((1, 16, 1)).at[0, :3, 0].set(jnp.array([2688.0, -900.0, 200.0]))
        >>> jaxaclnn.quantize_nvfp4(w).dequantize()[0, :3, 0].tolist()
        [2688.0, -896.0, 224.0]
    """
    return _quantize_nvfp4(_in_whole_groups("quantize_nvfp4", w, NVFP4_GROUP))


def quantize_fp8(
    w: ArrayInput, *, block_size: tuple[int | None, int | None] = (128, 128)
) -> Fp8Weights:
    """Rounds float weights [e, k, n] to FP8, with each block's largest magnitude at 448.

    `block_size` gives a block's rows, a power of two, and its columns; None is the whole axis. So
    `(None, 1)` is a scale for each channel and `(None, None)` one for each expert. The last blocks
    may be short. One holding NaN or an infinity gets a NaN scale. There is no gradient.

    Examples:
        >>> jaxaclnn.quantize_fp8(jnp.array([[[896.0], [-10.2]]])).dequantize().ravel().tolist()
        [896.0, -10.0]
    """
    w = _matrices("quantize_fp8", w)
    is_pair = isinstance(block_size, tuple | list) and len(block_size) == 2
    require(is_pair, "block_size", repr(block_size), "a pair (rows, columns)")
    rows, columns = (
        whole if size is None else min(arguments.static_int("block_size", size, 1), whole)
        for size, whole in zip(block_size, (w.shape[1], max(w.shape[2], 1)), strict=True)
    )
    is_even = rows == w.shape[1] or rows & (rows - 1) == 0
    require(is_even, "block_size", f"{rows} rows", "a power of two, or None for all")
    return _quantize_fp8(w, rows, columns)


def _matrices(operator: str, w: Any) -> jax.Array:
    w = arguments.array("w", w)
    arguments.shape("w", w, experts=None, k=None, n=None)
    require(w.shape[1] > 0, "w", f"shape {w.shape}", "k of at least 1")
    return forbid_gradient(operator, w)


def _in_groups(operator: str, w: Any, group_size: Any) -> tuple[jax.Array, int]:
    w = _matrices(operator, w)
    k = w.shape[1]
    size = k if group_size is None else arguments.static_int("group_size", group_size, 1)
    require(k % size == 0, "group_size", size, f"a divisor of k = {k}")
    return w, size


def _in_whole_groups(operator: str, w: Any, size: int) -> jax.Array:
    w = _matrices(operator, w)
    require(w.shape[1] % size == 0, "w", f"shape {w.shape}", f"k to be a multiple of {size}")
    return w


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
    return _quantize_int8(forbid_gradient("quantize_int8", x, FLOAT_ACTIVATIONS))


def _round(x: jax.Array, scale: jax.Array, low: int, high: int) -> jax.Array:
    steps = x / scale
    return jnp.where(jnp.isfinite(steps), jnp.clip(jnp.round(steps), low, high), 0).astype(jnp.int8)


def _largest(x: jax.Array, axis: int | tuple[int, ...]) -> jax.Array:
    """At least 0, or NaN unless all are finite. XLA's max does not pass NaN on everywhere."""
    return finite_or(finite_or(x, jnp.inf).max(axis, keepdims=True, initial=0), jnp.nan)


def _for_each_expert(quantize: Any) -> Any:
    """Takes them in turn, so that the float32 scratch is one expert's. Sizes are static."""

    @jax.jit(static_argnums=1)
    def every(w: jax.Array, sizes: tuple[int, ...]) -> Any:
        return lax.map(lambda one: quantize(one.astype(jnp.float32), *sizes), w)

    return functools.wraps(quantize)(lambda w, *sizes: every(w, sizes))


def _groups(w: jax.Array, size: int) -> jax.Array:
    return w.reshape(len(w) // size, size, w.shape[1])


@_for_each_expert
def _quantize_int4(w: jax.Array, group_size: int) -> Int4Weights:
    groups = finite_or(_groups(w, group_size), jnp.inf)
    up, down = groups.max(1, keepdims=True), -groups.min(1, keepdims=True)
    step = jnp.maximum(jnp.maximum(up, down) / 8, jnp.minimum(up, down) / 7)
    scale = jnp.where(jnp.isfinite(up), jnp.where(up > down, -step, step), jnp.nan)
    return Int4Weights(int4.pack(_round(groups, scale, -8, 7).reshape(w.shape)), scale[:, 0])


@_for_each_expert
def _quantize_int8_weights(w: jax.Array, group_size: int) -> Int8Weights:
    groups = _groups(w, group_size)
    scale = _largest(jnp.abs(groups), 1) / 127
    return Int8Weights(_round(groups, scale, -127, 127).reshape(w.shape), scale[:, 0])


@_for_each_expert
def _quantize_mxfp4(w: jax.Array) -> Fp4Weights:
    groups = _groups(w, MXFP4_GROUP)
    largest = _largest(jnp.abs(groups), 1)
    # Not below 2^-126, since the one scale under it is subnormal, and may be flushed to zero.
    exponent = jnp.maximum(exponent_of(finite_or(largest, 0)) - 3, -126)
    codes = jnp.where(jnp.isnan(largest), 255, exponent + 127).astype(jnp.uint8)
    packed = int4.pack(e2m1.nearest(groups * power_of_two(-exponent)).reshape(w.shape))
    return Fp4Weights(packed, lax.bitcast_convert_type(codes[:, 0], jnp.float8_e8m0fnu))


@_for_each_expert
def _quantize_nvfp4(w: jax.Array) -> Fp4Weights:
    groups = _groups(w, NVFP4_GROUP)
    largest = _largest(jnp.abs(groups), 1)
    factor = finite_or(largest, 0).max(initial=0) / (e2m1.LARGEST * _LARGEST_E4M3)
    # A scale that rounded to zero would lose a small group whole.
    step = jnp.maximum(largest / e2m1.LARGEST, _SMALLEST_E4M3 * factor)
    scale = jnp.where(jnp.isnan(largest), jnp.nan, _to_e4m3(step, factor))
    # Or XLA may keep the precision that the cast drops.
    scale = lax.optimization_barrier(scale)
    steps = finite_or(groups / (scale.astype(jnp.float32) * factor), 0)
    packed = int4.pack(e2m1.nearest(steps).reshape(w.shape))
    return Fp4Weights(packed, scale[:, 0], jnp.broadcast_to(factor, (1, w.shape[1])))


@_for_each_expert
def _quantize_fp8(w: jax.Array, rows: int, columns: int) -> Fp8Weights:
    (k, n), whole = w.shape, padded_to(w, rows, columns)
    blocks = whole.reshape(len(whole) // rows, rows, whole.shape[1] // columns, columns)
    scale = _largest(jnp.abs(blocks), (1, 3)) / _LARGEST_E4M3
    values = _to_e4m3(blocks, scale).view(jnp.uint8).reshape(whole.shape)[:k, :n]
    return Fp8Weights(values, jnp.repeat(scale[:, 0, :, 0], columns, axis=1)[:, :n])


def _to_e4m3(x: jax.Array, scale: jax.Array) -> jax.Array:
    steps = jnp.clip(finite_or(x / scale, 0), -_LARGEST_E4M3, _LARGEST_E4M3)
    return steps.astype(jnp.float8_e4m3fn)


@jax.jit
def _quantize_int8(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = x.astype(jnp.float32)
    scale = _largest(jnp.abs(x), -1) / 127
    return _round(x, scale, -127, 127), scale[..., 0]
