"""Tells an expert's format from its tensors, and chooses the reader."""

from typing import Literal, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxaclnn.errors import invalid, missing, require
from jaxaclnn.moe.checkpoints import floats, integers
from jaxaclnn.moe.checkpoints.config import Config
from jaxaclnn.moe.checkpoints.stacking import Expert
from jaxaclnn.moe.checkpoints.tensors import Tensors
from jaxaclnn.moe.weights import MXFP4_GROUP

Format: TypeAlias = Literal["GPTQ or AWQ", "pack-quantized", "int8", "MXFP4", "NVFP4", "FP8"]


def format_of(tensors: Tensors) -> Format | None:
    if "qweight" in tensors:
        return "GPTQ or AWQ"
    if "blocks" in tensors:
        return "MXFP4"
    if any(name in tensors for name in floats.GLOBAL_SCALE_NAMES):
        return "NVFP4"
    is_packed = "weight_packed" in tensors
    elements = tensors.arrays.get("weight_packed" if is_packed else "weight")
    scale = tensors.arrays.get(tensors.first_of(*floats.SCALE_NAMES))
    if elements is None or (elements.itemsize > 1 and not is_packed):
        return None
    if elements.itemsize > 1:
        return "pack-quantized"
    if scale is not None and elements.dtype.kind in "iu":
        if scale.dtype == jnp.float8_e4m3fn:
            return "NVFP4"
        if scale.dtype in floats.E8M0_TYPES and not _may_be_fp8(elements, scale):
            return "MXFP4"
    return "MXFP4" if is_packed else "int8" if elements.dtype == np.int8 else "FP8"


def read(tensors: Tensors, config: Config) -> Expert:
    tensors.drop("input_scale", "input_global_scale")  # they serve only to round the activations
    match format_of(tensors):
        case "MXFP4":
            return floats.mxfp4(tensors)
        case "NVFP4":
            return floats.nvfp4(tensors)
        case "FP8":
            return floats.fp8(tensors, config)
        case None:
            found = ", ".join(f"{name} in {x.dtype}" for name, x in tensors.arrays.items())
            expected = (
                "quantized weights, keyed by the last part of each tensor's name; "
                "plain floats need no reader, only stacking as [experts, k, n]"
            )
            raise invalid("experts", found or "no tensors", expected)
        case kind:
            return _in_groups(_integers(kind, tensors, config), config)


def _may_be_fp8(elements: np.ndarray, codes: np.ndarray) -> bool:
    """Raw FP8 is uint8 too, but only MXFP4 has a code for each 16 bytes of a row."""
    if elements.dtype != np.uint8 or elements.ndim != 2:
        return False
    return codes.shape != (len(elements), elements.shape[1] / (MXFP4_GROUP // 2))


def _integers(kind: Format, tensors: Tensors, config: Config) -> integers.Integers:
    makers = ("gptq", "awq") if kind == "GPTQ or AWQ" else ("compressed-tensors",)
    expected = f"{' or '.join(map(repr, makers))}, for these {kind} tensors"
    require(config.method in makers, "quant_method", repr(config.method), expected)
    if config.method == "gptq":
        return integers.gptq(tensors, config.gptq_format)
    if config.method == "awq":
        return integers.awq(tensors)
    if kind == "int8":
        return integers.int_quantized(tensors)
    stated_bits = {scheme.bits for scheme in config.schemes if scheme.element == "int"}
    return integers.pack_quantized(tensors, stated_bits or (4, 8))


def _in_groups(matrix: integers.Integers, config: Config) -> Expert:
    # A byte may hold an integer of fewer bits.
    schemes = config.of("int", matrix.bits) or [x for x in config.schemes if x.element == "int"]
    block = matrix.block({x.block for x in schemes if x.block}, config.block_setting)
    # A tensor that the caller left out would change the weights in silence.
    fitting = [x for x in schemes if x.block == block] or schemes
    is_reordered = any(x.in_activation_order for x in fitting)
    if is_reordered and block.rows < matrix.k and not matrix.group_size:
        raise missing("g_idx", f"that tensor in each expert, or {integers.ACTIVATION_ORDER}")
    if matrix.zero is None and {x.has_zero_points for x in fitting} == {True}:
        raise missing("weight_zero_point", "that tensor, since the configuration is not symmetric")
    return matrix.expert(block)
