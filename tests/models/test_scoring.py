"""`logits` and `log_probs`, against a NumPy model."""

import dataclasses
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from jaxaclnn import models
from jaxaclnn.demo import tiny
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.models import decoder
from tests.support import assert_close, assert_same_bits, refused, scratch_bytes

pytestmark = pytest.mark.extended

OFFSETS = [0, 9, 9, 10, 16]


@pytest.fixture
def tokens(rng):
    """The padding names no token."""
    return np.append(rng.integers(0, 11, 16), [99, -7])


def wanted_logits(float64_logits, tokens):
    each = [float64_logits(tokens[a:b]) for a, b in itertools.pairwise(OFFSETS) if a < b]
    return np.concatenate([*each, np.zeros((2, 11))])


def test_logits_and_log_probs(folder, tokens, float64_logits):
    model, want = models.load(folder), wanted_logits(float64_logits, tokens)
    assert_close(models.logits(model, tokens, OFFSETS), want)
    chosen = (want - np.log(np.exp(want).sum(1, keepdims=True)))[
        range(18), np.roll(tokens, -1) % 11
    ]
    chosen[[8, 9, 15, 16, 17]] = 0
    assert_close(jax.jit(models.log_probs)(model, tokens, np.array(OFFSETS)), chosen)
    with jax.enable_x64(True):
        assert_close(got := models.log_probs(model, tokens, OFFSETS), chosen)
        assert got.dtype == jnp.float32


@pytest.mark.parametrize(
    ("weights", "dtype"), [(None, "bfloat16"), (None, "float16"), ("w4a16", "float32")]
)
def test_lower_precisions(weights, dtype, folder, tokens, float64_logits):
    """A rounding may change a token's experts, so only the typical error is small."""
    got = models.logits(models.load(folder, weights=weights, dtype=dtype), tokens, OFFSETS)
    error = np.abs(got - wanted_logits(float64_logits, tokens))
    assert got.dtype == jnp.float32 and 1e-5 < np.median(error) < (0.08 if weights else 0.01)


def test_the_gradient_by_every_weight_is_the_slope(folder, tokens, rng):
    model = jax.tree.map(jnp.float32, models.load(folder))
    every = model.config.router._replace(k=5)  # so that no choice changes on the way
    model = dataclasses.replace(model, config=dataclasses.replace(model.config, router=every))
    way = jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape).astype("f4"), model)

    def total(step):
        moved = jax.tree.map(lambda x, to: x + step * to, model, way)
        return models.log_probs(moved, tokens, OFFSETS).sum()

    slope = (total(0.005) - total(-0.005)) / 0.01
    assert abs(jax.grad(total)(0.0) - slope) < 0.002 < abs(slope) / 10


def test_the_dots_that_an_accelerator_gets(folder, tokens, float64_logits, monkeypatch):
    elsewhere = types.SimpleNamespace(traced_for=lambda _: Chip("NVIDIA H100"))
    monkeypatch.setattr(decoder, "chips", elsewhere)
    jax.clear_caches()
    got = models.logits(models.load(folder), tokens, OFFSETS)
    jax.clear_caches()
    assert_close(got, wanted_logits(float64_logits, tokens))


def test_batches_that_a_mesh_splits(folder, tokens, float64_logits):
    model, want = models.load(folder), wanted_logits(float64_logits, tokens)
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        batches = jax.device_put(np.stack([tokens, tokens]), jax.P("data"))
        each = jax.vmap(models.logits, (None, 0, None))
        assert_close(jax.jit(each)(model, batches, np.array(OFFSETS)), [want, want])


def test_w4a8_has_no_gradient(folder, tokens):
    model = models.load(folder, weights="w4a8")
    adapters = models.init_adapters(model, jax.random.key(0))
    with pytest.raises(NotImplementedError, match="w4a16"):
        jax.grad(lambda x: models.log_probs(model, tokens, OFFSETS, adapters=x).sum())(adapters)


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("weights", "dtype"), [("float32", "f4"), ("w4a8", "f4"), ("w4a16", "bfloat16")]
)
def test_a_token_keeps_its_bits_whatever_follows_or_surrounds_it(weights, dtype, rng):
    wide = {"hidden_size": 1000, "vocabulary": 5003}
    model = tiny.rounded(tiny.model(dataclasses.replace(tiny.CONFIG, **wide)), weights)
    first, second = model.loops[0]
    loops = ((first, dataclasses.replace(second, window=21)),)
    model = dataclasses.replace(model, loops=loops, dtype=jnp.dtype(dtype))
    own, others = rng.integers(0, 5003, 203), rng.integers(0, 5003, 500)
    want = models.log_probs(model, own, [0, 203])[:-1]
    for length in (2, 37):
        assert_same_bits(
            models.log_probs(model, own[:length], [0, length])[:-1], want[: length - 1]
        )
    among = np.concatenate([others[:77], own, others[77:]])
    assert_same_bits(models.log_probs(model, among, [0, 5, 77, 330, 690])[77:279], want)


def deep(layers, **sizes):
    """The shapes of a model whose layers are one stack."""
    one = tiny.model(dataclasses.replace(tiny.CONFIG, windows=(0,), **sizes))
    loops = jax.tree.map(lambda x: jax.ShapeDtypeStruct((layers, *x.shape[1:]), x.dtype), one.loops)
    return dataclasses.replace(one, loops=loops)


@pytest.mark.optimized
def test_depth_adds_no_instruction_and_no_layer_is_copied():
    def compiled(layers):
        batch = np.zeros(2, np.int32), np.array([0, 2])
        return jax.jit(models.log_probs).lower(deep(layers), *batch).compile()

    few, many = compiled(3), compiled(60)
    assert few.as_text().count(" = ") == many.as_text().count(" = ")
    assert many.memory_analysis().temp_size_in_bytes < 4 * 128 * 128  # the smallest matrix but one


@pytest.mark.optimized
def test_a_gradient_holds_no_logits_and_only_each_layers_input():
    rows, vocabulary, layers = 2048, 16_384, 40
    model = deep(layers, vocabulary=vocabulary)

    def gradient(model, tokens):
        def total(embedding):
            whole = dataclasses.replace(model, embedding=embedding)
            return models.log_probs(whole, tokens, [0, rows]).sum()

        return jax.grad(total)(model.head.matrices[0][0].T)

    inputs = 4 * layers * rows * 128
    assert scratch_bytes(gradient, model, np.zeros(rows, np.int32)) < inputs + rows * vocabulary * 2


def test_bad_arguments(folder):
    model = models.load(folder)
    for name, arguments in (
        ("tokens", (model, [1, 11], [0, 2])),
        ("tokens", (model, [1, -1], [0, 2])),
        ("tokens", (model, [[1, 2]], [0, 2])),
        ("tokens", (model, [], [0])),
        ("cu_seqlens", (model, [1, 2], [0, 3])),
        ("model", (str(folder), [1, 2], [0, 2])),
    ):
        with refused(name):
            models.log_probs(*arguments)
    error, _ = jax.jit(checkify.checkify(models.logits))(model, np.array([1, 11]), np.array([0, 2]))
    assert "ids below 11" in error.get()
