"""The XLA back ends stay clear of the dots that XLA's GPU compiler gets wrong."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

import jaxaclnn
from benchmarks import compilers

pytestmark = pytest.mark.sampled


def dots_of(function, *arrays):
    """The types of the operands of each dot, with their sizes."""
    text = compilers.lower_for("h100", function, *arrays).as_text()
    operands = re.findall(r"dot_general .*: \(tensor<(\w+)>, tensor<(\w+)>\)", text)
    return [[x.split("x") for x in pair] for pair in operands]


@pytest.mark.parametrize("quantize", [jaxaclnn.quantize_int4, jaxaclnn.quantize_int8_weights])
def test_no_dot_is_in_int8(quantize):
    """Unless XLA tunes it, an H100 gives twice the product."""
    weights = jax.eval_shape(quantize, Shape((5, 2500, 64), "f4"))
    function = functools.partial(jaxaclnn.grouped_matmul, implementation="xla")
    dots = dots_of(function, Shape((240, 2500), "i1"), weights, Shape((5,), "i4"))
    assert {(lhs[-2], lhs[-1]) for lhs, _ in dots} == {("1024", "bf16"), ("452", "bf16")}


def test_a_tiny_dot_is_in_float32():
    """It would round each product to 16 bits."""
    x = Shape((3, 2, 8), jnp.float16)
    function = functools.partial(jaxaclnn.varlen_attention, implementation="xla")
    dots = dots_of(function, x, x, x, Shape((2,), "i4"))
    assert {operand[-1] for pair in dots for operand in pair} == {"f32"}
