"""A scan over stacked weights or pages, whose kernels read each layer where it lies."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from benchmarks import compilers, paged
from benchmarks.static.formats import FORMATS
from jaxaclnn import OneLayer, expert_layer, grouped_matmul, paged_attention, write_pages
from tests.compiled import programs

LAYERS, EXPERTS, WIDTH = 48, 128, 2048


def stack_of(kind, k, n):
    shape = EXPERTS, k, n
    layer = Shape(shape, kind) if kind == "bfloat16" else FORMATS[kind].shapes(shape)
    return jax.tree.map(lambda x: Shape((LAYERS, *x.shape), x.dtype), layer)


def scanned_layers(kind, inner, implementation):
    """Integer weights take int8 rows. The others take floats, and give their gradient too."""

    def forward(x, ids, weights, *stacks):
        def layer(x, number):
            gate, up, down = (OneLayer(stack, number) for stack in stacks)
            call = x, ids, weights, (gate, up), down
            return expert_layer(*call, implementation=implementation), None

        return jax.lax.scan(layer, x, jnp.arange(LAYERS))[0].sum()

    tokens = Shape((4, WIDTH), "bfloat16"), Shape((4, 8), "i4"), Shape((4, 8), "f4")
    stacks = *[stack_of(kind, WIDTH, inner)] * 2, stack_of(kind, inner, WIDTH)
    return forward if "int" in kind else jax.value_and_grad(forward), *tokens, *stacks


def kernels_and_scratch(chip, kind, inner):
    program = programs.build_for(chip, *scanned_layers(kind, inner, None))
    return programs.kernels_in(program), program.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("chip", ["h100", "a100"])
@pytest.mark.parametrize(
    ("kind", "inner", "kernel"),
    [
        ("int4 by channel", 768, "swiglu_quantize"),  # on Hopper its scales are padded
        ("int4 in groups of 64, with offsets", 1024, "swiglu_quantize"),
        ("NVFP4", 768, "decoded_grouped_matmul"),
        ("FP8 in blocks", 768, "decoded_grouped_matmul"),
        ("bfloat16", 768, "float_grouped_matmul"),
    ],
)
def test_a_gpu_copies_no_layer(chip, kind, inner, kernel):
    if chip == "h100":
        kernels, scratch = kernels_and_scratch(chip, kind, inner)
    else:
        kernels, scratch = (
            compilers.process_for(chip).submit(kernels_and_scratch, chip, kind, inner).result()
        )
    assert {kernel, f"ampere_{kernel}"} & kernels
    assert scratch < EXPERTS * WIDTH * inner / 4  # half a layer's matrices of nibbles


@pytest.mark.sampled
def test_a_gpu_pads_only_the_layer():
    def multiply(x, stack, number, sizes):
        return grouped_matmul(x, OneLayer(stack, number), sizes)

    stack = stack_of("bfloat16", 256, 250)
    call = Shape((8, 256), "bfloat16"), stack, Shape((), "i4"), Shape((EXPERTS,), "i4")
    program = programs.build_for("h100", multiply, *call)
    assert programs.kernels_in(program) == {"float_grouped_matmul"}
    assert program.memory_analysis().temp_size_in_bytes < 3 * 2 * stack.size / LAYERS


@pytest.mark.parametrize("chip", ["v5e"])
@pytest.mark.parametrize("kind", ["int4 by channel", "NVFP4", "bfloat16"])
def test_a_tpus_kernel_gets_the_stack(chip, kind):
    function, *arrays = scanned_layers(kind, 1024, "pallas_tpu")
    program = programs.build_for(chip, function, *arrays)
    assert programs.kernels_in(program) == {"grouped_matmul"}
    if programs.compiles_for(chip):
        assert program.memory_analysis().temp_size_in_bytes < EXPERTS * WIDTH * 1024 / 4
    else:
        calls = re.findall(r"tpu_custom_call.*", program.as_text())
        assert calls and all(f"tensor<{LAYERS * EXPERTS}x" in call for call in calls)


@pytest.mark.parametrize("chip", ["h100", "v5e"])
def test_a_stack_of_pages_is_not_copied(chip):
    def step(q, keys, values, *places):
        def layer(carry, number):
            q, keys = carry
            keys = write_pages(keys, q[:, ::4], *places, layer=number)
            options = {"layer": number, "implementation": "pallas_tpu" if chip == "v5e" else None}
            return (paged_attention(q, keys, values, *places, **options), keys), None

        return jax.lax.scan(layer, (q, keys), jnp.arange(4))[0]

    q, pool, _, *places = paged.shapes()
    stack = Shape((4, *pool.shape), pool.dtype)
    program = programs.build_for(chip, step, q, stack, stack, *places, donate_argnums=1)
    assert programs.kernels_in(program) == {"paged_attention"}
    if programs.compiles_for(chip):
        assert program.memory_analysis().temp_size_in_bytes < pool.size / 8
