"""Names each pass's arrays and options for the C++ kernels."""

import typing
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jaxaclnn.attention.formula import dropout
from jaxaclnn.attention.formula.ranges import key_ranges
from jaxaclnn.attention.kernels import vectors
from jaxaclnn.attention.problem import Layout, Operands, Problem, Result, result_shapes, result_type
from jaxaclnn.ffi.cpu.kernels import Call


def forward(call: Call, problem: Problem, operands: Operands, tiles: None) -> Result:
    inputs = _inputs(problem, operands) | {"sinks": operands.sinks}
    outputs = result_shapes(operands, result_type(problem, operands))._asdict()
    return Result(**call("forward", inputs, outputs, options(problem)))


def backward(
    call: Call,
    problem: Problem,
    operands: Operands,
    result: Result,
    d_out: jax.Array,
    d_lse: jax.Array,
    wanted: Collection[str],
    tiles: None,
) -> Operands:
    factors = {name: getattr(operands, name) for name in ("query", "key", "value")}
    dtype = result_type(problem, operands)
    outputs = {f"d_{name}": ShapeDtypeStruct(x.shape, dtype) for name, x in factors.items()}
    if dtype != jnp.float32:  # touched only where a sequence takes several jobs
        for name in ("key", "value"):
            outputs[f"{name}_sums"] = ShapeDtypeStruct(factors[name].shape, jnp.float32)
    if "bias" in wanted and operands.bias is not None:
        outputs["d_bias"] = ShapeDtypeStruct(operands.bias.shape, jnp.float32)
    if "slopes" in wanted:
        outputs["d_slopes"] = ShapeDtypeStruct(d_lse.shape, jnp.float32)
    inputs = _inputs(problem, operands) | result._asdict() | {"d_out": d_out, "d_lse": d_lse}
    found = call("backward", inputs, outputs, options(problem))
    if "slopes" in wanted:
        found["d_slopes"] = vectors.slope_gradient(problem, operands, found["d_slopes"])
    gradients: list[Any] = [found.get(f"d_{name}") for name in Operands._fields]
    return Operands(*gradients)


def _inputs(problem: Problem, operands: Operands) -> dict[str, jax.Array | None]:
    rows = vectors.describe_rows(problem, operands, key_ranges(problem, len(operands.query)))
    return rows._asdict() | {
        "query": operands.query,
        "key": operands.key,
        "value": operands.value,
        "query_offsets": problem.query_offsets,
        "key_offsets": problem.key_offsets,
        "key_words": vectors.key_words(problem, len(operands.key)),
        "mask": problem.mask,
        "mask_at_corner": problem.mask_at_corner,
        "bias": operands.bias,
        "bias_per_key": problem.bias_per_key,
        "keep_bits": problem.keep_bits,
    }


def options(problem: Problem) -> dict[str, float]:
    layouts = typing.get_args(Layout)
    return {
        "scale": problem.scale,
        "softcap": problem.softcap or 0,
        "alibi_root": problem.alibi_root,
        "mask_layout": layouts.index(problem.mask_layout),
        "mask_hides": problem.mask_hides,
        "bias_layout": layouts.index(problem.bias_layout),
        "bias_scale": problem.bias_scale,
        "keep_probability": problem.keep_probability,
        "keep_threshold": dropout.threshold(problem.keep_probability),
    }
