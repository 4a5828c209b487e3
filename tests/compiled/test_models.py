"""A whole model's steps, which keep their kernels and copy no layer."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from jaxaclnn import models
from jaxaclnn.demo import tiny
from jaxaclnn.models import decoder, generation
from jaxaclnn.models.model import Rotary
from tests.compiled import programs

LAYERS = 24


def granite(weights):
    """The shapes of its stack, with bfloat16 activations."""
    sizes = {"hidden_size": 1024, "heads": 16, "key_heads": 8, "head_size": 64, "windows": (0,)}
    sizes |= {"experts": 32, "expert_size": 512, "rotary": Rotary((0.5,) * 32)}
    config = dataclasses.replace(tiny.CONFIG, **sizes)
    one = jax.eval_shape(lambda: tiny.rounded(tiny.model(config), weights))
    return dataclasses.replace(
        one,
        config=dataclasses.replace(config, windows=(0,) * LAYERS),
        loops=jax.tree.map(lambda x: Shape((LAYERS, *x.shape[1:]), x.dtype), one.loops),
        dtype=jnp.bfloat16,
    )


@pytest.mark.sampled
@pytest.mark.parametrize("chip", ["h100"])
def test_decoding(chip):
    model = granite("w4a8")
    cache = tuple(Shape(x, "bfloat16") for x in decoder.cache_shapes(model, 512, 16))
    step = jax.tree.map(lambda x: Shape(x.shape, x.dtype), generation._pack([], [], 8, (8, 64)))

    def decode(model, state, step):
        return generation._step(model, state, None, None, *step)

    state = cache, Shape((8,), "int32")
    program = programs.build_for(chip, decode, model, state, step, donate_argnums=1)
    assert {"paged_attention", "swiglu_quantize"} <= programs.kernels_in(program)
    assert program.memory_analysis().temp_size_in_bytes < 32 * 512 * 1024 / 2


@pytest.mark.parametrize(
    ("chip", "kernel"), [("h100", "decoded_grouped_matmul"), ("v5e", "attention_backward")]
)
def test_tuning(chip, kernel):
    model = granite("w4a16")
    adapters = jax.eval_shape(models.init_adapters, model, jax.random.key(0))

    def total(adapters, model, *batch):
        return models.log_probs(model, *batch, adapters=adapters).sum()

    batch = Shape((512,), "i4"), Shape((9,), "i4")
    program = programs.build_for(chip, jax.grad(total), adapters, model, *batch)
    assert {"attention_forward", kernel} <= programs.kernels_in(program)
