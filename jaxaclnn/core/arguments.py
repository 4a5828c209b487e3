"""Turns arguments as people hold them into checked arrays and static values."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxaclnn.core import compat, sharding
from jaxaclnn.core.reporting import report
from jaxaclnn.errors import invalid, missing, require

ArrayInput: TypeAlias = jax.typing.ArrayLike | Sequence[Any]
# NumPy while the values are known, so that they can be checked; otherwise traced.
Indices: TypeAlias = Any

FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32)
INT32_MAX = 2**31 - 1


def known(value: Any) -> np.ndarray | None:
    """The values of an array, or None if they are traced or live on other hosts."""
    if isinstance(value, jax.core.Tracer):
        return None
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return None
    return np.asarray(value)


def namespace(*values: Any) -> Any:
    """NumPy if all `values` are known, so that what follows from them is known too."""
    return np if all(known(x) is not None for x in values) else jnp


def unwrapped(value: Any) -> Any:
    """What a box such as Flax's `Variable` holds, or else `value`."""
    boxed = hasattr(type(value), "__jax_array__") and not isinstance(value, jax.core.Tracer)
    return value.__jax_array__() if boxed else value


def raw_array(name: str, value: Any) -> Any:
    """`value` as a NumPy or JAX array, before JAX narrows any 64-bit type."""
    value = unwrapped(value)
    if value is None:
        raise missing(name, "an array")
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, jax.Ref):
        raise invalid(name, "a reference", "an array: pass ref[...], and store the result yourself")
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    try:
        result: Any = jnp.asarray(value) if traced else np.asarray(value)
    except (TypeError, ValueError):
        raise invalid(name, f"a ragged {type(value).__name__}", "an array") from None
    require(result.dtype.kind not in "OSU", name, type(value).__name__, "an array of numbers")
    return result


def array(name: str, value: Any, dtypes: Sequence[DTypeLike] = FLOATS) -> jax.Array:
    """`value` as a JAX array of one of `dtypes`."""
    result = raw_array(name, value)
    dtype = result.dtype
    if isinstance(result, jax.Array) and dtype in dtypes and not result.weak_type:
        return result  # the rest would be most of a small eager call's time
    if isinstance(value, list | tuple) and dtype.kind in "if" and dtype not in dtypes:
        dtype = _type_for_numbers(result, dtypes)
    elif dtype.kind == "f":  # JAX would narrow integers too, but they could wrap
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    names = " or ".join(np.dtype(allowed).name for allowed in dtypes)
    require(dtype in dtypes, name, f"dtype {result.dtype}", names)
    return jnp.asarray(result, dtype)


def data(name: str, value: Any) -> jax.Array:
    """An array of any type that is only moved. Integers that JAX would wrap are refused."""
    result = raw_array(name, value)
    narrowed = jax.dtypes.canonicalize_dtype(result.dtype)
    if result.dtype.kind in "iu" and narrowed != result.dtype:
        fits = (result.astype(narrowed) == result).all()
        require(fits, name, f"values beyond {narrowed}", "them to fit, or jax_enable_x64")
    return jnp.asarray(result)


def factors(name: str, value: Any) -> jax.Array:
    """Scales or weights of any real type, as float32."""
    result = raw_array(name, value)
    written_out = isinstance(value, list | tuple | int) and result.dtype.kind == "i"
    floating = jnp.issubdtype(result.dtype, jnp.floating)
    require(floating or written_out, name, f"dtype {result.dtype}", "a floating-point type")
    return jnp.asarray(result, jnp.float32)


def summand(name: str, value: Any) -> jax.Array:
    """Floats that are added to float32 ones, so that float64 would be rounded anyway."""
    result = array(name, value, (*FLOATS, *[jnp.float64] * compat.setting("jax_enable_x64")))
    return result.astype(jnp.float32) if result.dtype == jnp.float64 else result


def booleans(name: str, value: Any) -> jax.Array:
    """A mask as bool or uint8; any nonzero entry counts as True."""
    result = raw_array(name, value)
    if isinstance(value, list | tuple) and result.dtype.kind == "i":
        result = result != 0
    return array(name, result, (jnp.bool_, jnp.uint8))


def indices(name: str, value: Any) -> Indices:
    """Lengths or indices of any integer type, as int32. No value ever wraps.

    Known values that do not fit are refused. Traced ones saturate and are reported.
    """
    result = raw_array(name, value)
    integral = jnp.issubdtype(result.dtype, jnp.integer) or result.size == 0
    require(integral, name, f"dtype {result.dtype}", "an integer type")
    values = known(result)
    if values is not None:
        if values.size and not np.can_cast(values.dtype, np.int32):
            for extreme in (int(values.min()), int(values.max())):
                require(-INT32_MAX - 1 <= extreme <= INT32_MAX, name, extreme, "it to fit int32")
        return values.astype(np.int32)
    if np.can_cast(result.dtype, np.int32):
        return result.astype(jnp.int32)
    saturated = jnp.clip(result, -INT32_MAX - 1 if result.dtype.kind == "i" else 0, INT32_MAX)
    return report(saturated.astype(jnp.int32), saturated == result, f"{name}: must fit int32")


def whole_indices(name: str, value: Any, **axes: int | None) -> Indices:
    """`indices` with these `axes`, of which each device of a mesh holds all."""
    result = sharding.gathered(indices(name, value))
    shape(name, result, **axes)
    return result


def expect(name: str, values: Indices, holds: Any, expected: str) -> Indices:
    """Returns `values`, which must satisfy `holds`: raises if that is known, else reports."""
    verdict = known(holds)
    if verdict is None:
        return report(values, holds, f"{name}: expected {expected}")
    if not verdict.all():
        raise invalid(name, np.array2string(np.asarray(values), threshold=16), expected)
    return values


def layer_number(name: str, value: Any, layers: int) -> Indices:
    """A place in a stack. A traced one is clipped to it."""
    number = indices(name, value)
    shape(name, number)
    require(layers, name, "a stack of no layers", "at least one")
    inside = (number >= 0) & (number < layers)
    return expect(name, number, inside, f"a layer from 0 to {layers - 1}").clip(0, layers - 1)


def shape(name: str, value: Any, **axes: int | tuple[int, ...] | None) -> None:
    """Checks `value`'s shape. Each keyword names an axis and its size or sizes; None is any."""
    allowed = [(size,) if isinstance(size, int) else size for size in axes.values()]
    fits = value.ndim == len(axes) and all(
        sizes is None or size in sizes for size, sizes in zip(value.shape, allowed, strict=True)
    )
    described = (
        axis if sizes is None else f"{axis}={' or '.join(map(str, dict.fromkeys(sizes)))}"
        for axis, sizes in zip(axes, allowed, strict=True)
    )
    require(fits, name, f"shape {tuple(value.shape)}", f"[{', '.join(described)}]")


def static_int(name: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    """A Python integer in the inclusive range, known while tracing."""
    expected = "an integer"
    if low is not None:
        expected += f" of at least {low}" if high is None else f" from {low} to {high}"
    if low is not None and low == high:
        expected = str(low)
    _require_static(name, value, expected)
    try:
        number = operator.index(value)
    except TypeError:
        raise invalid(name, repr(value), expected) from None
    inside = (low is None or number >= low) and (high is None or number <= high)
    require(inside and not isinstance(value, bool), name, value, expected)
    return number


def static_float(name: str, value: Any) -> float:
    """A finite Python float, known while tracing."""
    _require_static(name, value, "a number")
    number = raw_array(name, value)
    real = number.ndim == 0 and number.dtype.kind != "c"
    require(real and math.isfinite(float(number)), name, value, "a finite number")
    return float(number)


def static_bool(name: str, value: Any) -> bool:
    """A Python bool, known while tracing."""
    _require_static(name, value, "True or False")
    require(np.ndim(value) == 0 and value in (True, False), name, repr(value), "True or False")
    return bool(value)


def random_key(name: str, value: Any, reason: str) -> jax.Array:
    """One key, of the new kind or the old."""
    expected = f"one key from jax.random.key, {reason}"
    if value is None:
        raise missing(name, expected)
    try:
        jax.eval_shape(jax.random.bits, value)
    except (TypeError, ValueError):
        raise invalid(name, repr(value), expected) from None
    return value


def items(name: str, value: Any, kind: type, expected: str) -> list[Any]:
    """A sequence or iterator that is not empty and holds only `kind`, as a list."""
    if value is None:
        raise missing(name, expected)
    listed = list(value) if isinstance(value, Iterable) else []
    valid = listed and all(isinstance(item, kind) for item in listed)
    require(valid, name, type(value).__name__, expected)
    return listed


def one_of(name: str, value: Any, options: Sequence[str | None]) -> None:
    """Checks a named option."""
    valid = isinstance(value, str | None) and value in options
    require(valid, name, repr(value), " or ".join(map(repr, options)))


def _type_for_numbers(numbers: Any, dtypes: Sequence[DTypeLike]) -> np.dtype:
    """Python's numbers have no width: float32 if allowed, else an integer type that holds them."""
    if jnp.float32 in dtypes:
        return np.dtype(np.float32)
    if isinstance(numbers, np.ndarray) and numbers.dtype.kind == "i":
        for dtype in (np.dtype(allowed) for allowed in dtypes):
            if dtype.kind in "iu" and (numbers.astype(dtype) == numbers).all():
                return dtype
    return numbers.dtype


def _require_static(name: str, value: Any, expected: str) -> None:
    if value is None:
        raise missing(name, expected)
    traced = isinstance(value, jax.core.Tracer)
    require(not traced, name, "a traced value", f"{expected} that is static under jit")
