"""Both layers on every type of weights: which inputs they round, gradients and adapters."""

import dataclasses
import functools
import math
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape

import jaxaclnn
from jaxaclnn import LowRank, OneLayer, disaggregated_expert_layer, expert_layer
from tests.layers import dense
from tests.layers.dense import Bases, both_passes
from tests.layers.test_experts import ONE_TILE, nested, split_layer
from tests.moe.oracle import FORMATS, among_nan
from tests.support import (
    TRANSFORMATIONS,
    assert_close,
    assert_same_bits,
    assert_transforms,
    assert_trees_close,
    on_ranks,
    refused,
    scratch_bytes,
    stack,
)

LAYERS = {
    "whole": expert_layer,
    "disaggregated": functools.partial(split_layer, split=(2, 2), implementation=None),
}
each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
MIXED = "int4", "mxfp4", "nvfp4", "int8", "float32"  # as in `Bases`


def ours(layer=expert_layer, **options):
    return functools.partial(dense.call, layer, **options)


@pytest.mark.costly
@pytest.mark.parametrize(
    "layer", ["whole", pytest.param("disaggregated", marks=pytest.mark.extended)]
)
@pytest.mark.parametrize(
    ("kinds", "option", "rounded"),
    [
        (MIXED, None, ("gate", "shared_up")),
        (MIXED, True, ("gate", "up", "down", "shared_up")),
        (MIXED, False, ()),
        (("fp8", "fp8", "int8", "nvfp4", "fp8"), None, ("down",)),
    ],
)
def test_each_matrix_rounds_its_input_or_not(layer, kinds, option, rounded, rng):
    trained, ids, bases, real = dense.draw(rng, kinds, rank=2 if option else 0)
    got = jax.jit(ours(LAYERS[layer], quantize_activations=option))(trained, ids, bases)
    assert_close(got, jax.jit(dense.formula, static_argnums=3)(trained, ids, real, rounded))


@pytest.mark.parametrize(
    ("kind", "options", "as_int8"),
    [
        ("int4", {"quantize_activations": False}, False),
        ("mxfp4", {}, False),
        ("mxfp4", {"quantize_activations": True}, True),
        ("fp8", {"send_int8": True}, True),
    ],
)
def test_tokens_travel_as_int8_only_if_asked_or_rounded_anyway(kind, options, as_int8, rng):
    program = jax.make_jaxpr(ours(split_layer, **options))(*dense.draw(rng, [kind] * 3)[:3])
    sent = [x.invars[0].aval.dtype for x in nested(program.eqns) if x.primitive.name == "ppermute"]
    assert sent and (np.int8 in sent) == as_int8


@pytest.mark.extended
def test_experts_that_take_floats_see_tokens_that_were_sent_as_int8(rng):
    trained, ids, bases, real = dense.draw(rng, ["fp8", "mxfp4", "fp8"], rank=2)
    got = jax.jit(ours(split_layer, send_int8=True))(trained, ids, bases)
    assert_close(got, dense.formula(trained, ids, real, ("gate", "up")))


@each_layer
@pytest.mark.parametrize(
    ("kinds", "option"),
    [
        (["float32"] * 5, True),
        (["fp8"] * 3, True),
        (["int4"] * 4 + ["fp8"], True),
        (["int4"] * 3, "yes"),
    ],
)
def test_rounding_that_cannot_be_done_is_refused(layer, kinds, option, rng):
    with refused("quantize_activations"):
        jax.eval_shape(ours(layer, quantize_activations=option), *dense.draw(rng, kinds)[:3])


@pytest.mark.costly
@pytest.mark.parametrize(
    ("layer", "kinds", "rank"),
    [
        *(("whole", [kind] * 3, 0) for kind in FORMATS),
        ("whole", MIXED, 3),
        pytest.param("disaggregated", FORMATS, 0, marks=pytest.mark.extended),
        pytest.param("disaggregated", MIXED, 3, marks=pytest.mark.extended),
    ],
)
def test_gradients_through_frozen_weights(layer, kinds, rank, rng):
    trained, ids, bases, real = dense.draw(rng, kinds, rank=rank)
    got = both_passes(ours(LAYERS[layer], quantize_activations=False))(trained, ids, bases)
    assert_trees_close(got, both_passes(dense.formula)(trained, ids, real))


@pytest.mark.extended
@pytest.mark.costly
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_transformations_of_gradients(transformation, rng):
    drawn = [dense.draw(rng, ["fp8"] * 3, rank=2) for _ in range(2)]
    wanted = [both_passes(dense.formula)(trained, ids, real) for trained, ids, _, real in drawn]
    assert_transforms(transformation, both_passes(ours()), [x[:3] for x in drawn], wanted)


def stacked_layers(layer, remat=lambda f: f):
    """A function of one layer's `Trained`, with the stacks of the ids and the bases."""

    def through(trained, ids, bases):
        def add(x, own):
            return x + layer(trained._replace(x=x), *own), None

        return jnp.nan_to_num(jax.lax.scan(remat(add), trained.x, (ids, bases))[0])

    return through


@pytest.mark.extended
@pytest.mark.costly
@pytest.mark.parametrize("how", ["scan", "checkpoint", "vmap"])
def test_gradients_of_a_transformed_layer(how, rng):
    trained, ids, bases, real = zip(
        *(dense.draw(rng, ["nvfp4", "fp8", "mxfp4"], rank=2) for _ in range(2)), strict=True
    )

    def step(layer, weights):
        if how == "vmap":
            return both_passes(jax.vmap(layer, (None, 0, None)))(trained[0], stack(ids), weights[0])
        remat = jax.checkpoint if how == "checkpoint" else lambda f: f
        return both_passes(stacked_layers(layer, remat))(trained[0], stack(ids), stack(weights))

    assert_trees_close(step(ours(), bases), step(dense.formula, real))


def on_two_ranks(x, ids, weights, up, down, **options):
    """Both have the tokens, and experts 3 to 5 are copies of 0 to 2."""

    def one_rank(x):
        call = x, ids, weights, up, down
        return disaggregated_expert_layer(*call, axis_name="ranks", num_experts=6, **options)

    return on_ranks(one_rank, 2)(jnp.stack([x, x]))[0]


@pytest.mark.costly
@pytest.mark.parametrize(
    ("layer", "rounds"),
    [(expert_layer, None), pytest.param(on_two_ranks, False, marks=pytest.mark.extended)],
)
def test_layers_of_stacks(layer, rounds, rng):
    trained, ids, bases, _ = dense.draw(rng, MIXED, rank=2, experts=3)
    run = ours(layer, quantize_activations=rounds)
    step = both_passes(run) if rounds is False else jax.jit(run)
    layers = Bases(*(OneLayer(among_nan(base, i % 3), i % 3) for i, base in enumerate(bases)))
    assert_trees_close(step(trained, ids, layers), step(trained, ids, bases))


@pytest.mark.parametrize(
    ("layer", "name"),
    [("whole", "routing_weights"), ("whole", "up_bias"), *product(LAYERS, ["x", "adapters"])],
)
def test_int8_activations_raise_and_name_the_option_that_works(layer, name, rng):
    trained, *rest = dense.draw(rng, ["int4"] * 3, rank=2)[:3]

    def total(value):
        return dense.call(LAYERS[layer], trained._replace(**{name: value}), *rest).sum()

    with pytest.raises(NotImplementedError, match=r"no gradient: .* quantize_activations=False"):
        jax.eval_shape(jax.grad(total), getattr(trained, name))


@each_layer
def test_differentiating_by_a_scale_raises(layer, rng):
    trained, ids, bases, _ = dense.draw(rng, ["fp8"] * 3)

    def total(scale):
        down = dataclasses.replace(bases.down, scale=scale)
        return dense.call(layer, trained, ids, bases._replace(down=down)).sum()

    with pytest.raises(NotImplementedError, match="A quantized weight has no gradient"):
        jax.eval_shape(jax.grad(total), bases.down.scale)


@pytest.mark.optimized
@pytest.mark.costly
@pytest.mark.parametrize(
    ("layer", "kinds", "dtype"),
    [
        ("whole", ["int4"] * 3, "float32"),
        ("whole", ["mxfp4"] * 3, "bfloat16"),
        pytest.param("whole", MIXED, "float16", marks=pytest.mark.extended),
        pytest.param("disaggregated", ["int4"] * 5, "float32", marks=pytest.mark.extended),
        pytest.param("disaggregated", MIXED, "bfloat16", marks=pytest.mark.extended),
    ],
)
def test_adapters_with_a_zero_b_keep_the_bases_bits(layer, kinds, dtype, rng):
    trained, ids, bases, _ = dense.draw(rng, kinds, rank=2)
    trained, run = trained._replace(x=trained.x.astype(dtype)), jax.jit(ours(LAYERS[layer]))
    plain = trained._replace(adapters=Bases(None, None, None))
    assert_same_bits(run(dense.with_zero_b(trained), ids, bases), run(plain, ids, bases))


def test_a_bad_adapter_is_named(rng):
    trained, ids, bases, _ = dense.draw(rng, MIXED, rank=2)
    for field, name in (("gate", "up"), ("down", "down"), ("shared_up", "shared_experts.up")):
        good = getattr(trained.adapters, field)
        adapters = trained.adapters._replace(**{field: dataclasses.replace(good, b=good.b.mT)})
        with refused(rf"{name}\.b"):
            dense.call(expert_layer, trained._replace(adapters=adapters), ids, bases)


QUANTIZERS = {
    "int4": functools.partial(jaxaclnn.quantize_int4, group_size=128),
    "mxfp4": jaxaclnn.quantize_mxfp4,
    "nvfp4": jaxaclnn.quantize_nvfp4,
    "fp8": jaxaclnn.quantize_fp8,
}


def scratch_of_tuning(kind, experts, width, inner, tokens, choices, layers=(), backend=None):
    """For both passes of a layer with adapters, or of a `scan` over a stack, from shapes alone."""

    def floats(*shape):
        return Shape(shape, jnp.float32)

    def loss(x, adapters, routing_weights, ids, bases):
        def add(x, own):
            options = {"quantize_activations": False, "implementation": backend}
            up, down = (LowRank(base, *adapter) for base, adapter in zip(*own, strict=True))
            return x + expert_layer(x, ids, routing_weights, up, down, **options), None

        out, _ = jax.lax.scan(add, x, (bases, adapters)) if layers else add(x, (bases, adapters))
        return (out**2).sum()

    shapes = (width, 2 * inner), (inner, width)
    bases = [jax.eval_shape(QUANTIZERS[kind], floats(experts, *shape)) for shape in shapes]
    adapters = [(floats(experts, k, 4), floats(experts, 4, n)) for k, n in shapes]
    bases, adapters = jax.tree.map(lambda x: Shape((*layers, *x.shape), x.dtype), (bases, adapters))
    arrays = floats(tokens, width), adapters, floats(tokens, choices)
    ids = Shape((tokens, choices), jnp.int32)
    return scratch_bytes(jax.value_and_grad(loss, (0, 1, 2)), *arrays, ids, bases)


@pytest.mark.optimized
@pytest.mark.costly
@pytest.mark.parametrize(
    ("kind", "layers", "backend"),
    [("mxfp4", (), None), ("fp8", (), None), ("fp8", (), ONE_TILE), ("int4", (8,), None)],
)
def test_the_gradient_keeps_no_copy_of_the_weights(kind, layers, backend):
    """Scratch stays below half of their size at 4 bits, though `scan` stacks whatever is kept."""
    experts, width, inner = 128, 1024, 384
    weights = math.prod(layers) * experts * 3 * width * inner
    assert scratch_of_tuning(kind, experts, width, inner, 8, 2, layers, backend) < weights // 4


@pytest.mark.optimized
@pytest.mark.extended
@pytest.mark.costly
@pytest.mark.parametrize("backend", [None, "xla"])
@pytest.mark.parametrize("kind", QUANTIZERS)
def test_a_layer_of_qwen3_30b_a3b_is_tuned_in_200_megabytes(kind, backend):
    assert scratch_of_tuning(kind, 128, 2048, 768, 256, 8, (), backend) < 200e6
