"""The layer on a GPU's kernels: the quantized one as a chain of them, and the float one."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxaclnn import OneLayer, expert_layer, gather_rows, quantize_int8
from jaxaclnn.core import compat
from jaxaclnn.dispatch import Hardware, chips
from jaxaclnn.dispatch.trials import verdicts
from jaxaclnn.dispatch.trials.trial import Verdict
from jaxaclnn.layers import fused
from tests.backends import assert_transforms_on, each_with_transformation, kernel_params
from tests.layers.test_experts import formula, through_int8
from tests.moe.harness import AMPERE_TILES, GPU_TILES
from tests.moe.oracle import among_nan, draw_weights, with_adapter
from tests.support import assert_close, assert_same_bits, beside_plain, f64

pytestmark = pytest.mark.skipif(not compat.HAS_KERNELS, reason="this jax has no kernels")
KERNELS = [
    *kernel_params("gpu", dataclasses.replace(GPU_TILES, depth=256, split="columns")),
    *kernel_params("ampere", dataclasses.replace(AMPERE_TILES, rows=8, depth=256)),
]
on_gpu = pytest.mark.parametrize("backend", KERNELS)


def draw_layer(rng, h, inner, kind="int4", groups=1, offset=False):
    (up, real_up), (down, real_down) = (
        draw_weights(rng, kind, (3, *shape), groups, offset)
        for shape in ((h, 2 * inner), (inner, h))
    )
    x, weights = rng.standard_normal((3, h), "f4") / 64, rng.random((3, 2), "f4")
    ids = np.int32([[2, 0], [-1, -1], [-1, 2]])
    x[1] = weights[ids < 0] = np.nan
    return (x, ids, weights), (up, down), (real_up, real_down)


def kernels_of(function, *arguments):
    text = str(jax.make_jaxpr(function)(*arguments))
    return {name for name in ("jaxaclnn_quantize", "jaxaclnn_swiglu_quantize") if name in text}


@on_gpu
@pytest.mark.parametrize(
    ("form", "h", "inner", "options"),
    [
        pytest.param("plain", 528, 512, {}, marks=pytest.mark.sampled),
        ("pair", 512, 640, {"kind": "int8", "groups": 2, "offset": True}),
        ("biased", 512, 512, {}),
    ],
)
def test_the_quantized_layer(backend, form, h, inner, options, rng):
    tokens, (up, down), real = draw_layer(rng, h, inner, **options)
    bias = rng.standard_normal((3, h), "f4") * 999 if form == "biased" else None
    if form == "pair":
        up = tuple(jax.tree.map(lambda x, i=i: np.split(x, 2, -1)[i], up) for i in range(2))

    def layer(*arrays):
        return expert_layer(*arrays, down_bias=bias, implementation=backend)

    assert len(kernels_of(layer, *tokens, up, down)) == 2
    want = formula(*tokens, *real, through_int8, None if bias is None else (np.zeros(3), bias))
    assert_close(layer(*tokens, up, down), want)


@on_gpu
@pytest.mark.parametrize("zero", [False, True])
def test_adapters_join_the_chain(backend, zero, rng):
    tokens, bases, real = draw_layer(rng, 528, 512)
    adapted = [with_adapter(rng, base, 8, jnp.bfloat16, 0 if zero else 4) for base in bases]

    def layer(*matrices):
        return expert_layer(*tokens, *matrices, implementation=backend)

    assert len(kernels_of(layer, *adapted)) == 2
    if zero:
        assert_same_bits(layer(*adapted), layer(*bases))
    else:
        merged = (base + f64(x.a) @ f64(x.b) for base, x in zip(real, adapted, strict=True))
        assert_close(layer(*adapted), formula(*tokens, *merged, through_int8), 2**-6)


@on_gpu
@pytest.mark.parametrize("form", ["plain", "mixed"])
def test_a_layer_of_a_stack_joins_the_chain(backend, form, rng):
    tokens, (up, down), _ = draw_layer(rng, 528, 512)
    if form == "plain":
        layers = OneLayer(among_nan(up), 1), OneLayer(among_nan(down, 2), 2)
    else:
        up = tuple(jax.tree.map(lambda x, i=i: np.split(x, 2, -1)[i], up) for i in range(2))
        down = with_adapter(rng, down, 8, jnp.bfloat16)
        layers = (up[0], OneLayer(among_nan(up[1]), 1)), OneLayer(among_nan(down, 2), 2)
    layer = jax.jit(functools.partial(expert_layer, *tokens, implementation=backend))
    assert len(kernels_of(layer, *layers)) == 2
    assert_same_bits(layer(*layers), layer(up, down))


def test_only_integer_weights_with_int8_rows_take_the_chain(rng, no_verdicts, monkeypatch):
    monkeypatch.setattr(verdicts, "verdict_on", lambda *_: Verdict(None))
    monkeypatch.setattr(Hardware, "device", lambda *_: jax.devices()[0])
    tokens, integers, _ = draw_layer(rng, 512, 512)
    fp4 = draw_layer(rng, 512, 512, "mxfp4")[1]
    for matrices, rounds in ((integers, False), (fp4, True)):
        layer = functools.partial(expert_layer, quantize_activations=rounds)
        with chips.assumed(chips.H100):
            assert not kernels_of(layer, *tokens, *matrices)
    with chips.assumed(chips.H100):
        assert kernels_of(expert_layer, *tokens, *integers)


@each_with_transformation(KERNELS)
def test_transformations_of_the_quantized_layer(backend, transformation, rng):
    (x, ids, weights), matrices, real = draw_layer(rng, 512, 512)

    def layer(*tokens):
        return expert_layer(*tokens, *matrices, implementation=backend)

    examples = [(x[own], ids[own, 1:], weights[own, 1:]) for own in ([0, 1], [1, 2])]
    wanted = [formula(*example, *real, through_int8) for example in examples]
    assert_transforms_on(backend, transformation, layer, examples, wanted, 1e-5)


@on_gpu
def test_a_gate_that_is_quantized_in_another_way_goes_step_by_step(backend, rng):
    gate, up, down = (draw_weights(rng, "int4", (3, 512, 512), groups)[0] for groups in (1, 4, 1))

    def layer(*arrays):
        return expert_layer(*arrays, implementation=backend)

    tokens = draw_layer(rng, 512, 512)[0]
    assert kernels_of(layer, *tokens, (gate, gate), down)
    assert not kernels_of(layer, *tokens, (gate, up), down)


@pytest.mark.parametrize("failure", [None, "a planted fault"])
def test_the_chain_has_a_verdict_of_its_own(failure, rng, no_verdicts, monkeypatch, recwarn):
    def verdict_on(trial, registry):
        return Verdict(failure if registry is fused.CHAIN else None)

    monkeypatch.setattr(verdicts, "verdict_on", verdict_on)
    monkeypatch.setattr(Hardware, "device", lambda *_: jax.devices()[0])
    tokens, matrices, _ = draw_layer(rng, 512, 512)
    with chips.assumed(chips.H100):
        text = str(jax.make_jaxpr(expert_layer)(*tokens, *matrices))
    assert "jaxaclnn_grouped_matmul" in text
    assert ("jaxaclnn_swiglu_quantize" in text) == (failure is None)
    assert any("expert layer failed" in str(x.message) for x in recwarn) == bool(failure)


@on_gpu
def test_calls_outside_jit_trace_the_quantized_layer_once(backend, rng, monkeypatch):
    from jaxaclnn.layers import gpu

    traces = []
    monkeypatch.setattr(gpu, "routed", lambda family, layer, **_: traces.append(1) or layer.x)
    tokens, matrices, _ = draw_layer(rng, 544, 512)  # a width that no other test has
    for _ in range(2):
        expert_layer(*tokens, *matrices, implementation=backend)
    assert len(traces) == 1


@on_gpu
def test_the_quantized_layer_has_no_gradient(backend, rng):
    (x, *rest), matrices, _ = draw_layer(rng, 512, 512)
    with pytest.raises(NotImplementedError, match=r"no gradient: .* quantize_activations=False"):
        jax.grad(lambda x: expert_layer(x, *rest, *matrices, implementation=backend).sum())(x)


@on_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_quantizer_gives_what_quantize_int8_gives(backend, dtype, rng):
    from jaxaclnn.moe.gpu import quantizer, registers

    x = rng.standard_normal((5, 1040)).astype(jnp.dtype(dtype))
    x[1], x[2, -1], x[3, 7], x[4] = 0, np.nan, -np.inf, np.resize([127, 0.5, 1.5, -2.5], 1040)
    places, weights = np.int32(rng.permutation(10)).reshape(5, 2), rng.random((5, 2), "f4")
    got = jax.jit(quantizer.spread, static_argnums=(3, 4))(
        x, places, weights, (16, 1088), backend.interpret
    )
    values, scale = quantize_int8(x)
    for choice in range(2):
        rows, scales, row_weights = (np.asarray(part)[places[:, choice]] for part in got)
        assert_same_bits(rows[:, :1040], registers.in_register_order(values))
        assert_close(scales, scale, 1e-6)
        assert_same_bits(row_weights, weights[:, choice])


@pytest.mark.parametrize("count", [9, 1025])
@given(seed=st.integers(0, 999))
def test_each_choice_gets_the_row_of_a_stable_sort(count, seed):
    from jaxaclnn.layers.gpu import rows_of_choices

    experts = np.random.default_rng(seed).integers(0, 5, count, np.int32)
    want = np.argsort(np.argsort(experts, kind="stable"))
    np.testing.assert_array_equal(jax.jit(rows_of_choices)(experts), want)


@on_gpu
def test_the_bfloat16_layer_and_its_gradients(backend, rng):
    ids = np.int32([[2, 0], [-1, -1], [-1, 2], [0, 0]])
    shapes = (4, 24), (4, 2), (3, 24, 16), (3, 8, 24), (4, 24)
    *floats, d_out = (rng.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes)
    floats[0][1] = d_out[1] = np.nan

    def passes(implementation, dtype):
        def layer(x, *rest):
            return expert_layer(x, ids, *rest, implementation=implementation)

        out, pull_back = jax.vjp(layer, *(x.astype(dtype) for x in floats))
        return out, *pull_back(d_out.astype(dtype))

    exact, plain = (passes("reference", dtype) for dtype in (jnp.float32, jnp.bfloat16))
    assert_close(exact[0], formula(f64(floats[0]), ids, *map(f64, floats[1:])))
    for got, want, rounded in zip(passes(backend, jnp.bfloat16), exact, plain, strict=True):
        assert_close(got, beside_plain(f64(want), lambda x=rounded: x, jnp.bfloat16, times=3))


@on_gpu
@pytest.mark.parametrize("shape", [(), (2, 70)])
def test_gathering_sums_its_gradient_in_row_order(backend, shape):
    index, terms = [1, 9, 1, 0, 1, -1], np.float32([2**24, np.nan, 1, 5, -(2**24), np.nan])
    x = np.zeros((3, *shape), "f4")
    _, pull_back = jax.vjp(lambda x: gather_rows(x, index, implementation=backend), x)
    (got,) = pull_back(np.multiply.outer(terms, np.ones(shape, "f4")))
    np.testing.assert_array_equal(got, np.multiply.outer([5, 0, 0], np.ones(shape)))
