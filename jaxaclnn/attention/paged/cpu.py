"""Names a paged call's arrays and options for attention's C++ kernels."""

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jaxaclnn.attention.cpu import passes
from jaxaclnn.attention.formula import scores
from jaxaclnn.attention.formula.ranges import key_range, positions
from jaxaclnn.attention.paged.problem import Paging, Write
from jaxaclnn.attention.problem import Operands, Problem, Result, result_shapes
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.ffi.cpu.kernels import Call

_MANTISSA_BITS = {jnp.dtype(jnp.float8_e4m3fn): 3, jnp.dtype(jnp.float8_e5m2): 2}


def refusal(chip: Chip, problem: Problem, operands: Operands, paging: Paging) -> str | None:
    for pool in (operands.key, operands.value):
        if pool.dtype.itemsize == 1 and pool.dtype not in _MANTISSA_BITS:
            return f"it takes FP8 as float8_e4m3fn or float8_e5m2, not {pool.dtype}"
    return None


def forward(
    call: Call, problem: Problem, operands: Operands, paging: Paging, tiles: None
) -> Result:
    """The kernels count each sequence's keys from 0."""
    sequence, i = positions(problem.query_offsets, len(operands.query))
    start, stop = key_range(problem, sequence, i)
    inputs = operands._asdict() | {
        "query_offsets": problem.query_offsets,
        "start": start,
        "stop": stop,
        "page_table": paging.table,
        "key_counts": paging.key_counts,
        "key_scale": paging.key_scale,
        "value_scale": paging.value_scale,
    }
    if (slopes := inputs.pop("slopes")) is not None:
        assert problem.alibi_shift is not None
        inputs["slope"] = slopes[scores.slope_row(slopes, sequence)].T
        inputs["diagonal"] = (i + problem.alibi_shift[sequence])[None]
    options = passes.options(problem) | {
        "page_size": paging.page_size,
        "key_mantissa_bits": _MANTISSA_BITS.get(operands.key.dtype, 0),
        "value_mantissa_bits": _MANTISSA_BITS.get(operands.value.dtype, 0),
    }
    return Result(**call("forward", inputs, result_shapes(operands)._asdict(), options))


def write(call: Call, write: Write, tiles: None) -> jax.Array:
    """XLA's own scatter would convert a whole pool of narrow floats there and back."""
    outputs = {"pages": ShapeDtypeStruct(write.pages.shape, write.pages.dtype)}
    return call("write", vars(write), outputs, {})["pages"]
