"""A layer with `LowRank` adapters at Qwen3-30B-A3B's sizes, built for a GPU and for a TPU."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from jaxaclnn import LowRank, expert_layer, quantize_int4
from tests.compiled import programs

EXPERTS, TOP, WIDTH, INNER, TOKENS, RANK = 128, 8, 2048, 768, 256, 8
SHAPES = (WIDTH, 2 * INNER), (INNER, WIDTH)


def floats(*shape):
    return Shape(shape, jnp.bfloat16)


def layer(implementation, adapters, bases, *tokens):
    matrices = (LowRank(base, *own) for base, own in zip(bases, adapters, strict=True))
    return expert_layer(*tokens, *matrices, implementation=implementation).sum()


def arrays(stored):
    adapters = [(floats(EXPERTS, k, RANK), floats(EXPERTS, RANK, n)) for k, n in SHAPES]
    bases = [jax.eval_shape(stored, floats(EXPERTS, *shape)) for shape in SHAPES]
    return adapters, bases, floats(TOKENS, WIDTH), Shape((TOKENS, TOP), "i4"), floats(TOKENS, TOP)


def test_the_quantized_layer_stays_a_chain_of_kernels():
    program = programs.build_for(
        "h100", functools.partial(layer, "pallas_gpu"), *arrays(quantize_int4)
    )
    assert {"quantize", "swiglu_quantize"} < programs.kernels_in(program)


@pytest.mark.parametrize(("chip", "name"), [("h100", "pallas_gpu"), ("v5e", "pallas_tpu")])
def test_the_kernels_take_both_passes_of_bfloat16_adapters(chip, name):
    step = jax.grad(functools.partial(layer, name))
    program = programs.build_for(chip, step, *arrays(lambda w: w))
    assert any("gradient" in kernel for kernel in programs.kernels_in(program))
