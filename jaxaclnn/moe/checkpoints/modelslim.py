"""Reads one expert in the W4A8 format that ModelSlim writes for vllm-ascend."""

import numpy as np

from jaxaclnn.errors import require
from jaxaclnn.moe.checkpoints import layouts
from jaxaclnn.moe.checkpoints.integers import Integers
from jaxaclnn.moe.checkpoints.tensors import Tensors


def w4a8(tensors: Tensors) -> Integers:
    scale = tensors.floats("weight_scale", n=None, one=1).T
    n = scale.shape[1]
    stored = tensors.integers("weight", n_or_half=(n,) if n % 2 else (n // 2, n), k=None)
    require(stored.dtype == np.int8, "weight", f"dtype {stored.dtype}", "int8")
    values = layouts.transposed(stored)
    if len(stored) < n:
        values = layouts.nibbles_of(values)
    narrow = ((values >= -8) & (values <= 7)).all()
    expected = "a checkpoint of 4-bit weights; from_checkpoint reads compressed-tensors' int8"
    require(narrow, "weight", "values beyond -8..7", expected)
    if "weight_scale_second" in tensors:
        second = tensors.floats("weight_scale_second", n=n, groups=None).T
        scale = (scale * second).astype(np.float16).astype(np.float32)  # as its loader rounds
    k, groups = len(values), len(scale)
    require(k % groups == 0, "experts", f"{groups} groups over k = {k}", "equal groups")
    for name in ("weight_offset", "weight_offset_second"):
        tensors.require_zeros(name, "nonzero offsets", "symmetric weights")
    if "scale_bias" in tensors:
        _require_plain_compensation(tensors.floats("scale_bias", n=n, parts=None), values, scale)
    nibbles = np.pad(values, ((0, 0), (0, -n % 8))).view(np.uint8)
    return Integers(4, (nibbles[:, 0::2] & 15 | nibbles[:, 1::2] << 4).view("<i4"), n, scale)


def _require_plain_compensation(parts: np.ndarray, values: np.ndarray, scale: np.ndarray) -> None:
    """CANN adds the stored bias literally, so any other than the weights' own changes results."""
    if not parts.any():  # zeros are a placeholder
        return
    groups = values.reshape(len(scale), -1, scale.shape[1])
    own = 8 * (groups.sum(1) * scale).sum(0)
    # It may have been summed from bfloat16 weights, each rounded twice, and our scales to float16.
    slack = 8 * (np.abs(groups).sum(1) * (np.abs(scale) * 2.0**-7 + 2.0**-24)).sum(0)
    error = np.abs(parts.sum(1) - own)
    expected = "8 times each column's sum of weights; is a scale missing, or another matrix's?"
    require(not (error > slack).any(), "scale_bias", f"sums up to {error.max():.3g} off", expected)
