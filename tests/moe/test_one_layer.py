"""`OneLayer` in both grouped matmuls, against the same call on that layer by itself."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape
from jax.experimental import checkify

import jaxaclnn
from jaxaclnn import LowRank, OneLayer, grouped_matmul, grouped_matmul_finalize_routing
from jaxaclnn.dispatch import chips
from jaxaclnn.moe import backends
from jaxaclnn.moe.one_layer import checked, fields_of
from jaxaclnn.moe.problem import Problem
from tests.ascend.harness import ASCEND
from tests.backends import cpu_params, each, is_interpreted
from tests.moe import oracle
from tests.moe.harness import BACKENDS, each_backend, each_decoding_backend, traced, traits
from tests.moe.oracle import among_nan, draw_rows, draw_weights, with_adapter
from tests.support import (
    TRANSFORMATIONS,
    assert_close,
    assert_same_bits,
    assert_transforms,
    assert_trees_close,
    refused,
    scratch_bytes,
    stack,
)

SIZES, M, SHAPE = np.int32([5, 0, 6]), 13, (3, 32, 16)


def both_passes(x, weights, implementation=None):
    """The result, and the gradient of the rows."""
    multiply = functools.partial(grouped_matmul, implementation=implementation)
    out, pull_back = jax.vjp(lambda x: multiply(x, weights, SIZES), x)
    return out, *pull_back(out)


@pytest.mark.optimized
@pytest.mark.costly
@each_backend
@pytest.mark.parametrize(
    ("kind", "groups", "n"),
    [
        ("int4", 1, 160),  # a GPU pads the scales, and reads the words in their stack
        ("int4", 1, 168),  # it pads both
        pytest.param("int8", 3, 256, marks=pytest.mark.beyond_ascend("int4 weights only")),
    ],
)
def test_int8_rows(backend, kind, groups, n, rng):
    shape = 3, 192, n
    weights, _ = draw_weights(rng, kind, shape, groups, offset=groups > 1)
    x = draw_rows(rng, kind, (M, shape[1]))
    index, x_scale, _ = oracle.draw_routing(rng, SIZES, M, 4)
    options = {"x_scale": x_scale, "num_rows": 4, "implementation": backend}
    got, want = (
        traced(grouped_matmul_finalize_routing, x, each, SIZES, index, **options)
        for each in (OneLayer(among_nan(weights), 1), weights)
    )
    assert np.isfinite(got).all()
    assert_same_bits(got, want)


@pytest.mark.optimized
@pytest.mark.costly
@each_decoding_backend
@pytest.mark.parametrize(
    ("kind", "n"), [("nvfp4", 164), ("nvfp4", 256), ("bfloat16", 164), ("bfloat16", 256)]
)
def test_float_rows_and_their_gradient(backend, kind, n, rng):
    shape = 3, 192, n
    weights, x = draw_weights(rng, kind, shape)[0], draw_rows(rng, "bfloat16", (M, shape[1]))
    step = jax.jit(functools.partial(both_passes, implementation=backend))
    got = step(x, OneLayer(among_nan(weights, 2), 2))
    assert all(np.isfinite(each).all() for each in got)
    assert_same_bits(got, step(x, weights))


@pytest.mark.costly
@each(BACKENDS, lambda backend: traits(backend).floats)
def test_the_gradient_of_a_stack_in_a_scan(backend, rng):
    dtype = traits(backend).widest
    weights, x = draw_rows(rng, dtype, (3, 3, 64, 64)) / 8, draw_rows(rng, dtype, (M, 64))

    def gradient(take):
        def loss(weights):
            def layer(x, number):
                out = grouped_matmul(x, take(weights, number), SIZES, implementation=backend)
                return out.astype(dtype), None

            step = layer if is_interpreted(backend) else jax.checkpoint(layer)
            return jax.lax.scan(step, x, np.int32([2, 0, 2]))[0].sum()

        return jax.jit(jax.grad(loss))(weights.astype(dtype))

    got = gradient(OneLayer)
    assert not got[1].any()
    assert_close(got, gradient(lambda weights, number: weights[number]))


@pytest.mark.parametrize("around", [False, True], ids=["as_a_base", "around_a_stack"])
def test_with_an_adapter(around, rng):
    weights = with_adapter(rng, draw_weights(rng, "mxfp4", SHAPE)[0], 3)
    x, layers = draw_rows(rng, "f4", (M, SHAPE[1])), among_nan(weights)

    @functools.partial(jax.jit, static_argnums=0)
    @functools.partial(jax.value_and_grad, argnums=2)
    def step(join, base, factors):
        return (grouped_matmul(x, join(base, *factors), SIZES) ** 2).sum()

    want = step(LowRank, weights.base, (weights.a, weights.b))
    if around:
        loss, gradients = step(
            lambda *x: OneLayer(LowRank(*x), 1), layers.base, (layers.a, layers.b)
        )
        assert not any(each[::2].any() for each in gradients)
        got = loss, [each[1] for each in gradients]
    else:
        got = step(LowRank, OneLayer(layers.base, 1), (weights.a, weights.b))
    assert_trees_close(got, want)


@pytest.mark.costly
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_transformations_over_the_number(transformation, rng):
    layers, real = zip(*(draw_weights(rng, "nvfp4", SHAPE) for _ in range(2)), strict=True)
    x, weights = draw_rows(rng, "f4", (M, SHAPE[1])), stack(layers)
    products = [oracle.matmul(x, each, SIZES) for each in real]
    wanted = [(y, oracle.matmul(y, w.mT, SIZES)) for y, w in zip(products, real, strict=True)]
    examples = [(x, np.int32(1)), (x, np.int32(0))]
    assert_transforms(
        transformation, lambda x, n: both_passes(x, OneLayer(weights, n)), examples, wanted[::-1]
    )


@pytest.mark.parametrize(("number", "clipped"), [(-1, 0), (3, 2), (2**31 - 1, 2)])
def test_a_bad_traced_number_is_clipped_and_reported(number, clipped, rng):
    weights, real = draw_weights(rng, "f4", SHAPE)
    x, layers = draw_rows(rng, "f4", (M, SHAPE[1])), among_nan(weights, clipped)
    multiply = checkify.checkify(functools.partial(traced, grouped_matmul))
    assert multiply(x, OneLayer(layers, clipped), SIZES)[0].get() is None
    error, got = multiply(x, OneLayer(layers, number), SIZES)
    assert "weights.number" in error.get()
    assert_close(got, oracle.matmul(x, real, SIZES))


def test_refusals(rng):
    floats, x = draw_weights(rng, "f4", SHAPE)[0], np.ones((M, SHAPE[1]), "f4")
    quantized, layers = draw_weights(rng, "int4", SHAPE)[0], among_nan(floats)
    for name, weights in [
        *((r"weights\.number", OneLayer(layers, number)) for number in (-1, 3, 1.0, [1])),
        (r"weights\.number", OneLayer(layers[:0], 0)),
        (r"weights\.stack", OneLayer(floats, 0)),
        (r"weights\.stack", OneLayer(quantized, 0)),
        (r"weights\.stack", OneLayer(OneLayer(layers, 0), 0)),
        ("weights", among_nan(quantized)),
    ]:
        with refused(name):
            grouped_matmul(x, weights, SIZES)
    with refused("group_sizes"):
        grouped_matmul(x, OneLayer(layers, 0), np.zeros(9, int))


@pytest.mark.parametrize(
    ("name", "chip"),
    [("pallas_tpu", chips.V5E), ("pallas_gpu", chips.H100), ("pallas_ampere", chips.A100)],
)
def test_tiles_follow_the_layers_experts(name, chip):
    layer = OneLayer(Shape((48, 8, 512, 512), "bfloat16"), 0)
    own = jax.eval_shape(lambda layer: fields_of(checked("", layer)), layer)
    problem = Problem(Shape((2048, 512), "bfloat16"), offsets=Shape((9,), "i4"), **own)
    alone = dataclasses.replace(problem, weights=Shape(layer.shape, "bfloat16"), first_expert=None)
    choose = backends.FORWARD.named(name).default_tiles
    assert choose(chip, problem) == choose(chip, alone)


@each([ASCEND])
def test_ascend_counts_only_the_layers_experts(backend):
    weights = jaxaclnn.Int4Weights(Shape((64, 256, 192, 9), "i4"), Shape((64, 256, 1, 72), "f4"))
    multiply = functools.partial(grouped_matmul, implementation=backend)
    call = Shape((4, 192), "i1"), OneLayer(weights, 0), Shape((256,), "i4")
    assert jax.eval_shape(multiply, *call).shape == (4, 72)


@pytest.mark.optimized
@each([*cpu_params(), pytest.param("xla", id="xla")])
@pytest.mark.parametrize("kind", ["bfloat16", "nvfp4"])
def test_a_scan_copies_no_layer(backend, kind):
    weights = Shape((16, 32, 256, 256), "bfloat16")
    if kind == "nvfp4":
        weights = jax.eval_shape(jax.vmap(jaxaclnn.quantize_nvfp4), weights)
    layer_bytes = sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(weights)) / 16

    def loss(x, weights, sizes):
        def layer(x, number):
            return grouped_matmul(x, OneLayer(weights, number), sizes, implementation=backend), None

        return jax.lax.scan(layer, x, jnp.arange(16))[0].sum()

    call = Shape((4, 256), "f4"), weights, Shape((32,), "i4")
    assert scratch_bytes(jax.value_and_grad(loss), *call) < layer_bytes
    if kind == "bfloat16":
        assert scratch_bytes(jax.grad(loss, 1), *call) < 4 * layer_bytes
