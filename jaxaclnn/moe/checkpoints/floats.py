"""Reads one expert in MXFP4, NVFP4 or FP8."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxaclnn.core import arguments
from jaxaclnn.errors import require
from jaxaclnn.moe.checkpoints import grids, layouts
from jaxaclnn.moe.checkpoints.config import Config
from jaxaclnn.moe.checkpoints.stacking import Expert
from jaxaclnn.moe.checkpoints.tensors import Tensors
from jaxaclnn.moe.weights import MXFP4_GROUP, NVFP4_GROUP, Fp4Weights, Fp8Weights

SCALE_NAMES = "weight_scale", "weight_scale_inv", "scale"  # all three are multiplied by
GLOBAL_SCALE_NAMES = "weight_scale_2", "weight_global_scale"
E8M0_TYPES = jnp.float8_e8m0fnu, np.uint8


def mxfp4(tensors: Tensors) -> Expert:
    if "blocks" in tensors:
        blocks = tensors.typed("blocks", np.uint8, n=None, k_over_32=None, bytes=MXFP4_GROUP // 2)
        octets, scale_name = blocks.reshape(len(blocks), -1), "scales"
    else:
        octets, scale_name = _pairs_of_nibbles(tensors), tensors.first_of(*SCALE_NAMES)
    return Expert(Fp4Weights, _fp4(tensors, octets, scale_name, jnp.float8_e8m0fnu, MXFP4_GROUP))


def nvfp4(tensors: Tensors) -> Expert:
    octets = _pairs_of_nibbles(tensors)
    parts = _fp4(tensors, octets, "weight_scale", jnp.float8_e4m3fn, NVFP4_GROUP)
    # ModelOpt stores a factor and compressed-tensors its inverse, under names of their own.
    usual_order = GLOBAL_SCALE_NAMES if "weight" in tensors else GLOBAL_SCALE_NAMES[::-1]
    name = tensors.first_of(*usual_order)
    whole = tensors.floats(name)
    require(whole.size == 1, name, f"shape {whole.shape}", "one number for each expert")
    field = "factor" if name == "weight_scale_2" else "divisor"
    return Expert(Fp4Weights, parts | {field: np.full((1, len(octets)), whole.item(), np.float32)})


def fp8(tensors: Tensors, config: Config) -> Expert:
    is_stated = tensors.take("weight").dtype != np.uint8 or config.of("float", 8)
    expected = "float8_e4m3fn, since the configuration does not say that these bytes are FP8"
    require(is_stated, "weight", "dtype uint8", expected)
    values = tensors.typed("weight", jnp.float8_e4m3fn, n=None, k=None)
    n, k = values.shape
    name = tensors.first_of(*SCALE_NAMES)
    grid = grids.from_disk(name, _fp8_scale(tensors, name))
    block = grids.block_of(grid, k, n, config.blocks("float", 8), config.block_setting)
    size = k if block.rows == k else block.rows & -block.rows  # the power of two that divides it
    _require_symmetry(tensors)
    scale = grids.in_groups(grid, k, n, block, size)
    return Expert(Fp8Weights, {"values": layouts.transposed(values.view(np.uint8)), "scale": scale})


def _fp8_scale(tensors: Tensors, name: str) -> np.ndarray:
    """The type decides: `scale_fmt: ue8m0` comes with codes and with floats."""
    scale = tensors.take(name)
    if scale.dtype in E8M0_TYPES:
        return scale.view(jnp.float8_e8m0fnu)
    return scale if scale.dtype in arguments.FLOATS else tensors.floats(name)


def _pairs_of_nibbles(tensors: Tensors) -> np.ndarray:
    name = tensors.first_of("weight_packed", "weight")
    is_signed = tensors.take(name).dtype == np.int8
    octets = tensors.typed(name, np.int8 if is_signed else np.uint8, n=None, k_over_2=None)
    return octets.view(np.uint8)


def _fp4(
    tensors: Tensors, octets: np.ndarray, scale_name: str, dtype: Any, size: int
) -> dict[str, np.ndarray]:
    n, k = len(octets), 2 * octets.shape[1]
    require(k % size == 0, "experts", f"k = {k}", f"a multiple of {size}, as in this FP4 format")
    scale = tensors.typed(scale_name, dtype, **{"n": n, f"k_over_{size}": k // size})
    _require_symmetry(tensors)
    return {"packed": layouts.nibbles_transposed(octets), "scale": layouts.transposed(scale)}


def _require_symmetry(tensors: Tensors) -> None:
    tensors.require_zeros("weight_zero_point", "nonzero zero points", "symmetric floats")
