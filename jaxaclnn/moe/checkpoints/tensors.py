"""One expert's tensors, whichever library holds them."""

import sys
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxaclnn.core import arguments
from jaxaclnn.errors import missing, require


class Tensors:
    """Remembers those that nobody has read, since leaving one out could change the weights."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.arrays = {name: _in_numpy(name, x) for name, x in given.items() if x is not None}
        self._unread = set(self.arrays)

    def __contains__(self, name: str) -> bool:
        return name in self.arrays

    def first_of(self, *names: str) -> str:
        """The name that this checkpoint uses, or else the first."""
        return next(filter(self.__contains__, names), names[0])

    def take(self, name: str) -> np.ndarray:
        if name not in self:
            raise missing(name, f"that key in each expert, which has {sorted(self.arrays)}")
        self._unread.discard(name)
        return self.arrays[name]

    def drop(self, *names: str) -> None:
        self._unread -= set(names)

    def floats(self, name: str, **axes: Any) -> np.ndarray:
        """As float32, and of any shape if no axis is named."""
        values = self._shaped(name, axes)
        is_float = jnp.issubdtype(values.dtype, jnp.floating)
        require(is_float, name, f"dtype {values.dtype}", "a floating-point type")
        return values.astype(np.float32)

    def integers(self, name: str, **axes: Any) -> np.ndarray:
        values = self._shaped(name, axes)
        require(values.dtype.kind in "iu", name, f"dtype {values.dtype}", "an integer type")
        return values

    def words(self, name: str, **axes: Any) -> np.ndarray:
        """As uint32."""
        values = self.integers(name, **axes)
        require(values.itemsize == 4, name, f"dtype {values.dtype}", "int32 words of packed values")
        return values.astype(np.uint32, order="C")

    def typed(self, name: str, dtype: Any, **axes: Any) -> np.ndarray:
        """In a `dtype` of one byte, which may have come as uint8: not every loader has FP8."""
        values = self._shaped(name, axes)
        expected = f"{np.dtype(dtype)}, or its bits as uint8"
        require(values.dtype in (dtype, np.uint8), name, f"dtype {values.dtype}", expected)
        return values.view(dtype)

    def require_zeros(self, name: str, got: str, expected: str) -> None:
        require(name not in self or not self.take(name).any(), name, got, expected)

    def require_all_read(self) -> None:
        if "bias" in self._unread:  # packers add one of zeros to layers that had none
            advice = "move it to expert_layer's up_bias or down_bias, or add it to the product"
            expected = f"zeros, since the weights cannot hold a bias: {advice}"
            require(not self.take("bias").any(), "experts", "a nonzero bias", expected)
        known = "a checkpoint with only this format's tensors; dropping others may change results"
        require(not self._unread, "experts", sorted(self._unread), known)

    def _shaped(self, name: str, axes: dict[str, Any]) -> np.ndarray:
        values = self.take(name)
        require(values.size, name, f"shape {values.shape}", "at least one number")
        if axes:
            arguments.shape(name, values, **axes)
        return values


def _in_numpy(name: str, value: Any) -> np.ndarray:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _from_torch(torch, value.detach().cpu())
    values = arguments.known(arguments.raw_array(name, value))
    require(values is not None, name, "a traced value", "an array: convert outside jit")
    return np.asarray(values)


def _from_torch(torch: Any, tensor: Any) -> np.ndarray:
    """The types that torch cannot hand to NumPy go as their bits."""
    name = str(tensor.dtype).removeprefix("torch.")
    dtype = np.uint8 if name == "float4_e2m1fn_x2" else getattr(ml_dtypes, name, None)
    if dtype is None:
        return tensor.numpy()
    return tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16).numpy().view(dtype)
