"""Turns a checkpoint's modules into the matrices [1, k, n] that the operators take."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import jaxaclnn
from jaxaclnn.models.files import FETCH_AGAIN, ModelError, one_line
from jaxaclnn.models.tensors import Stored
from jaxaclnn.moe.checkpoints.layouts import transposed
from jaxaclnn.moe.weights import QuantizedWeights

Module = dict[str, Stored]  # by the last part of each name
_GROUP_SIZE = 128


def is_plain(module: Module) -> bool:
    return "weight" in module and module["weight"].is_float


def read(module: Module, k: int, n: int, quantization: Any, inputs_first: bool = False) -> Any:
    if is_plain(module):
        values = module["weight"].read()
        return (values if inputs_first else transposed(values))[None]
    name = next(iter(module.values())).name
    try:
        tensors = {part: tensor.read() for part, tensor in module.items()}
        weights = jaxaclnn.from_checkpoint([tensors], quantization)
    except jaxaclnn.AclnnError as error:
        raise ModelError(f"cannot read the module of {name}: {one_line(error)}") from None
    if weights.shape[1:] != (k, n):
        found = weights.shape[:0:-1]
        raise ModelError(f"{name} holds {found}, not config.json's {(n, k)}: {FETCH_AGAIN}")
    if isinstance(weights, jaxaclnn.Fp4Weights) and weights.divisor is not None:
        # As the operators would, on the whole stack and at every call.
        return dataclasses.replace(weights, factor=1 / weights.divisor, divisor=None)
    return weights


def joined(parts: Sequence[Any]) -> tuple[Any, ...]:
    """Side by side in one matrix, if their formats allow it."""
    kinds = {getattr(part, "dtype", type(part)) for part in parts}
    if len(parts) > 1 and len(kinds) == 1:
        if not isinstance(parts[0], QuantizedWeights):
            return (np.concatenate(parts, 2),)
        with contextlib.suppress(jaxaclnn.AclnnError):
            return (type(parts[0]).concatenate(parts),)
    return tuple(parts)


def in_int4(matrices: Any) -> Any:
    """Rounds floats. A matrix that groups do not divide gets a single one."""
    if isinstance(matrices, QuantizedWeights):
        return matrices
    size = None if matrices.shape[1] % _GROUP_SIZE else _GROUP_SIZE
    return jaxaclnn.quantize_int4(matrices, group_size=size)


def in_int8(matrices: Any) -> Any:
    """Rounds floats, with a scale a column."""
    if isinstance(matrices, QuantizedWeights):
        return matrices
    return jaxaclnn.quantize_int8_weights(matrices)


def by_head(matrix: Any, heads: int) -> Any:
    """[1, k, heads * n] as [heads, k, n]. Every part of quantized weights ends in the columns."""
    if hasattr(matrix, "packed") and matrix.shape[2] // heads % 8:  # heads share words
        matrix = matrix.dequantize()
    return jax.tree.map(lambda x: x.reshape(x.shape[1], heads, -1).swapaxes(0, 1), matrix)
