"""Names each pass's arrays and options for the C++ kernels."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn.ffi.cpu.kernels import Call
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Problem


def forward(call: Call, problem: Problem, tiles: None) -> jax.Array:
    weights, combine = problem.weights, problem.combine
    inputs: dict[str, Any] = {"x": problem.x, "weights": weights, "offsets": problem.offsets}
    inputs |= {"x_scale": problem.x_scale, "bias": problem.bias}
    inputs["first_expert"] = problem.first_expert
    options: dict[str, float] = {"transposed": problem.transposed}
    if isinstance(weights, Packed):
        inputs |= {"weights": weights.elements, "scale": weights.scale}
        inputs |= {"offset": weights.offset, "factor": weights.factor}
        options |= {"has_integers": weights.has_integers, "group_size": weights.group_size}
        options |= {"scale_is_e4m3": weights.scale.dtype == jnp.float8_e4m3fn}
    if combine is not None:
        inputs |= {"row_index": combine.row_index, "routing_weights": combine.weights}
    out = jax.ShapeDtypeStruct((problem.rows, problem.columns), jnp.float32)
    return call("forward", inputs, {"out": out}, options)["out"]


def weight_gradient(call: Call, problem: Problem, d_rows: jax.Array, tiles: None) -> jax.Array:
    """Summed in float32 and then rounded to the weights' type."""
    assert not isinstance(problem.weights, Packed)
    inputs = {"x": problem.x, "offsets": problem.offsets, "d_rows": d_rows}
    out = jax.ShapeDtypeStruct(problem.weights.shape, problem.weights.dtype)
    return call("weight_gradient", inputs, {"out": out}, {})["out"]
