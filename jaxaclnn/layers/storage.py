"""Quantized weights and MX arrays as plain dictionaries of arrays, for checkpoint libraries.

A restore that takes its structure from a target loses what the target lacks, such as offsets. Here
the keys say everything that the arrays do not. Users' files hold them, so they must never change.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.core import arguments
from jaxaclnn.errors import invalid
from jaxaclnn.moe.weights import (
    NEUTRAL,
    Fp4Weights,
    Fp8Weights,
    Int4Weights,
    Int8Weights,
    QuantizedWeights,
    checked_stack,
)
from jaxaclnn.mx import format as mx

_WEIGHTS = Int4Weights, Int8Weights, Fp4Weights, Fp8Weights
_PREFIXES = tuple(f"{kind.__name__}." for kind in (*_WEIGHTS, mx.MXArray))
# Not every library holds these types, so they go as their bits, with the type in the key.
_BITS = {"float8_e4m3fn": jnp.uint8, "float8_e8m0fnu": jnp.uint8, "bfloat16": jnp.uint16}
_MX_ELEMENTS = re.compile(r"MXArray\.(float8_e4m3fn|float8_e5m2)_axis_(-?\d+)")
_MX_SCALES = "MXArray.scales"


def to_arrays(tree: Any) -> Any:
    """Replaces all quantized weights and each `MXArray` in a pytree with dictionaries.

    Their values have NumPy's own types, which any checkpoint library can store: FP8, E8M0 and
    bfloat16 become their bits, with the type in the key. `from_arrays` needs nothing else to undo
    this. The rest of the tree stays as it is.

    Examples:
        >>> sorted(jaxaclnn.to_arrays(jaxaclnn.quantize_int4(jnp.ones((1, 2, 8)))))
        ['Int4Weights.packed', 'Int4Weights.scale']
    """

    def is_ours(node: Any) -> bool:
        return isinstance(node, QuantizedWeights | mx.MXArray)

    return jax.tree.map_with_path(
        lambda path, x: _taken_apart(_name(path), x) if is_ours(x) else x, tree, is_leaf=is_ours
    )


def from_arrays(tree: Any) -> Any:
    """Undoes `to_arrays`, for the tree that a checkpoint library gives back with no target.

    Examples:
        >>> arrays = jaxaclnn.to_arrays({"x": jaxaclnn.mx_quantize(jnp.ones((2, 40)), axis=1)})
        >>> jaxaclnn.from_arrays(arrays)["x"].axis
        1
    """

    def is_ours(node: Any) -> bool:
        return isinstance(node, Mapping) and any(str(key).startswith(_PREFIXES) for key in node)

    return jax.tree.map_with_path(
        lambda path, x: _put_together(_name(path), x) if is_ours(x) else x, tree, is_leaf=is_ours
    )


def _name(path: Any) -> str:
    return "tree" + jax.tree_util.keystr(path)


def _taken_apart(name: str, x: QuantizedWeights | mx.MXArray) -> dict[str, jax.Array]:
    if isinstance(x, mx.MXArray):
        mx.checked(name, x, stacked=True)
        elements = jnp.asarray(x.elements)
        # As bits, since not every library holds FP8. A stack's axis stays that of its layers.
        key = f"MXArray.{elements.dtype}_axis_{x.axis}"
        return {key: mx.bits_of(elements), _MX_SCALES: mx.scale_codes(name, x.scales)}
    arrays = {}
    for field, part in vars(checked_stack(name, x)).items():
        key = f"{type(x).__name__}.{field}"
        if part is not None and (bits := _BITS.get(part.dtype.name)):
            arrays[f"{key}_{part.dtype}"] = lax.bitcast_convert_type(part, bits)
        elif part is not None:
            arrays[key] = part
    return arrays


def _fields(name: str, kind: type, arrays: Mapping[Any, Any]) -> dict[str, Any] | None:
    """None unless the keys are those of this `kind` of weights, each field's once."""
    known = {field.name for field in dataclasses.fields(kind)}
    fields: dict[str, Any] = {}
    for key, part in arrays.items():
        owner, _, rest = str(key).partition(".")
        field, _, dtype = rest.partition("_")
        if owner != kind.__name__ or field not in known - set(fields) or dtype not in ("", *_BITS):
            return None
        if dtype:
            bits = arguments.array(f"{name}.{field}", part, (_BITS[dtype],))
            part = lax.bitcast_convert_type(bits, jnp.dtype(dtype))
        fields[field] = part
    return fields if known - set(NEUTRAL) <= set(fields) else None


def _put_together(name: str, arrays: Mapping[Any, Any]) -> QuantizedWeights | mx.MXArray:
    for kind in _WEIGHTS:
        if fields := _fields(name, kind, arrays):
            return checked_stack(name, kind(**fields))
    others = [str(key) for key in arrays if key != _MX_SCALES]
    if len(arrays) == 2 and len(others) == 1 and (match := _MX_ELEMENTS.fullmatch(others[0])):
        bits = arguments.array(f"{name}.elements", arrays[match[0]], (jnp.uint8,))
        scales = mx.scale_codes(f"{name}.scales", arrays[_MX_SCALES])
        x = mx.MXArray(lax.bitcast_convert_type(bits, jnp.dtype(match[1])), scales, int(match[2]))
        mx.checked(name, x, stacked=True)
        return x
    raise invalid(name, f"the keys {sorted(map(str, arrays))}", "those that to_arrays wrote")
