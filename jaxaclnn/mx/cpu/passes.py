"""The C++ kernel multiplies the ordinary blocks, and XLA adds the extreme ones."""

import functools

import jax
import jax.numpy as jnp

from jaxaclnn.ffi.cpu.kernels import Call
from jaxaclnn.mx import extremes
from jaxaclnn.mx.format import MXArray, bits_of
from jaxaclnn.mx.problem import Problem


def forward(call: Call, problem: Problem, tiles: None) -> jax.Array:
    return extremes.exactly(functools.partial(_dots, call), *problem, cheap_loops=True)


def _dots(call: Call, acc: jax.Array | None, lhs: MXArray, rhs: MXArray) -> jax.Array:
    inputs, options = {"total": acc}, {"adds": acc is not None}
    for name, x in (("lhs", lhs), ("rhs", rhs)):
        inputs |= {name: bits_of(x.elements), f"{name}_scales": x.scales}
        options[f"{name}_is_e5m2"] = x.elements.dtype == jnp.float8_e5m2
    total = jax.ShapeDtypeStruct((lhs.shape[1], rhs.shape[1]), jnp.float32)
    return call("forward", inputs, {"total": total}, options)["total"]
