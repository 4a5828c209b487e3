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
from jaxaclnn.moe.weights import Int4Weights, Int8Weights, QuantizedWeights, checked_stack
from jaxaclnn.mx import format as mx

_PREFIXES = ("Int4Weights.", "Int8Weights.", "MXArray.")
_MX_ELEMENTS = re.compile(r"MXArray\.(float8_e4m3fn|float8_e5m2)_axis_(-?\d+)")
_MX_SCALES = "MXArray.scales"


def to_arrays(tree: Any) -> Any:
    """Replaces each `Int4Weights`, `Int8Weights` and `MXArray` in a pytree with a dictionary.

    Its values are int32, int8, uint8 or float32 arrays, which any checkpoint library can store,
    and `from_arrays` needs nothing else to undo this. The rest of the tree stays as it is.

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
    parts = vars(checked_stack(name, x)).items()
    return {f"{type(x).__name__}.{field}": part for field, part in parts if part is not None}


def _put_together(name: str, arrays: Mapping[Any, Any]) -> QuantizedWeights | mx.MXArray:
    for kind in (Int4Weights, Int8Weights):
        keys = [f"{kind.__name__}.{field.name}" for field in dataclasses.fields(kind)]
        if set(arrays) in (set(keys), set(keys[:-1])):
            return checked_stack(name, kind(*(arrays[key] for key in keys if key in arrays)))
    others = [str(key) for key in arrays if key != _MX_SCALES]
    if len(arrays) == 2 and len(others) == 1 and (match := _MX_ELEMENTS.fullmatch(others[0])):
        bits = arguments.array(f"{name}.elements", arrays[match[0]], (jnp.uint8,))
        scales = mx.scale_codes(f"{name}.scales", arrays[_MX_SCALES])
        x = mx.MXArray(lax.bitcast_convert_type(bits, jnp.dtype(match[1])), scales, int(match[2]))
        mx.checked(name, x, stacked=True)
        return x
    raise invalid(name, f"the keys {sorted(map(str, arrays))}", "those that to_arrays wrote")
