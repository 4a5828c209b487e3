"""Turns a checkpoint's modules into the matrices [1, k, n] that the operators take."""

import contextlib
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import jax
import numpy as np

import jaxaclnn
from jaxaclnn.models.files import FETCH_AGAIN, ModelError
from jaxaclnn.models.tensors import Stored
from jaxaclnn.moe.checkpoints.layouts import transposed
from jaxaclnn.moe.weights import QuantizedWeights

_GROUP_SIZE = 128
_ROUNDED_BITS = {"projection": 8, "ups": 4, "down": 4}


@dataclasses.dataclass(frozen=True)
class Module:
    """A linear module of k inputs and n outputs that has not been read yet."""

    name: str
    tensors: dict[str, Stored]  # by the last part of each name
    k: int
    n: int
    inputs_first: bool = False  # floats are stored as [k, n]

    @property
    def floats(self) -> Stored | None:
        """Its matrix, unless that is quantized."""
        weight = self.tensors.get("weight")
        return weight if weight and weight.is_float else None

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors.values())

    def read(self, quantization: Any) -> Any:
        if self.floats:
            values = self.floats.read()
            return (values if self.inputs_first else transposed(values))[None]
        tensors = {part: tensor.read() for part, tensor in self.tensors.items()}
        try:
            weights = jaxaclnn.from_checkpoint([tensors], quantization)
        except jaxaclnn.AclnnError as error:
            raise ModelError(f"cannot read {self.name}: {error.args[0]}") from None
        if (found := weights.shape[:0:-1]) != (wanted := (self.n, self.k)):
            raise ModelError(f"{self.name} is {found}, not config.json's {wanted}: {FETCH_AGAIN}")
        if isinstance(weights, jaxaclnn.Fp4Weights) and weights.divisor is not None:
            # As the operators would, on the whole stack and at every call.
            return dataclasses.replace(weights, factor=1 / weights.divisor, divisor=None)
        return weights


@dataclasses.dataclass(frozen=True)
class Unread:
    """Stands for a layer's matrices [e, k, n]."""

    experts: list[list[Module]]  # each one's modules, side by side; a projection is one expert
    role: Literal["projection", "router", "ups", "down"] = "projection"
    heads: int = 1  # which each get their own columns, as experts

    @property
    def kind(self) -> Hashable:
        """Equal for those that can be stacked."""
        each = (sorted(module.tensors.items()) for module in self.experts[0])
        return tuple(tuple((part, x.dtype, x.shape) for part, x in own) for own in each)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for modules in self.experts for x in modules)

    def bytes_held(self, rounds: bool, dtype: np.dtype) -> int:
        """Roughly."""
        bits = _ROUNDED_BITS.get(self.role, 32) if rounds else 8 * dtype.itemsize
        return sum(
            min(x.nbytes, x.k * x.n * bits // 8) if x.floats else x.nbytes
            for own in self.experts
            for x in own
        )


def joined(parts: Sequence[Any]) -> tuple[Any, ...]:
    """Side by side in one matrix, if their formats allow it."""
    kinds = {getattr(part, "dtype", type(part)) for part in parts}
    if len(parts) > 1 and len(kinds) == 1:
        if not isinstance(parts[0], QuantizedWeights):
            return (np.concatenate(parts, 2),)
        with contextlib.suppress(jaxaclnn.AclnnError):
            return (type(parts[0]).concatenate(parts),)
    return tuple(parts)


@jax.jit
def in_int4(matrices: Any) -> Any:
    """Rounds floats. A matrix that groups do not divide gets a single one."""
    size = None if matrices.shape[1] % _GROUP_SIZE else _GROUP_SIZE
    return jaxaclnn.quantize_int4(matrices, group_size=size)


@jax.jit
def in_int8(matrices: Any) -> Any:
    """Rounds floats, with a scale a column."""
    return jaxaclnn.quantize_int8_weights(matrices)


def by_head(matrix: Any, heads: int) -> Any:
    """[1, k, heads * n] as [heads, k, n]. Every part of quantized weights ends in the columns."""
    if hasattr(matrix, "packed") and matrix.shape[2] // heads % 8:  # heads share words
        matrix = matrix.dequantize()
    return jax.tree.map(lambda x: x.reshape(x.shape[1], heads, -1).swapaxes(0, 1), matrix)
