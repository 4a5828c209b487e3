"""The adapters for padded batches, against `jax.nn` and inside Flax's own layer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxaclnn import dot_product_attention, flax_attention
from tests.attention.harness import SMALL_TILES
from tests.support import assert_close, assert_trees_close, refused

ours = functools.partial(dot_product_attention, implementation=SMALL_TILES)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3},
        {"local_window_size": (3, 1), "bias": (4, 6, 9), "mask": (2, 1, 1, 9)},
        {"query_seq_lengths": [4, 6], "key_value_seq_lengths": [9, 2], "bias": (2, 1, 6, 9)},
    ],
)
def test_it_equals_jax_nn(options, rng):
    q, k, v, dy = (
        rng.standard_normal((2, n, h, 8), "f4") for n, h in [(6, 4), (9, 2), (9, 2), (6, 4)]
    )
    options = dict(options)
    bias = rng.standard_normal(options.pop("bias"), "f4") if "bias" in options else None
    if "mask" in options:
        options["mask"] = np.arange(18).reshape(options["mask"]) % 4 != 3

    @jax.jit(static_argnums=0)
    def step(attend):
        out, pull_back = jax.vjp(functools.partial(attend, **options), q, k, v, bias)
        return out, pull_back(dy)

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        want = step(jax.nn.dot_product_attention)
    assert_trees_close(step(ours), want)


def test_a_learned_scale(rng):
    q, k, v = rng.standard_normal((3, 1, 5, 2, 8), "f4")

    def step(attend):
        return jax.jit(jax.value_and_grad(lambda scale: attend(q, k, v, scale=scale).sum()))(0.3)

    with jax.numpy_dtype_promotion("standard"):
        assert_trees_close(step(ours), step(jax.nn.dot_product_attention))


def test_one_example_and_its_residual(rng):
    q, k, v = rng.standard_normal((3, 5, 2, 8), "f4")
    with jax.numpy_dtype_promotion("standard"):
        want = jax.nn.dot_product_attention(q, k, v, return_residual=True)
    assert_trees_close(ours(q, k, v, return_residual=True), want)


@pytest.mark.parametrize("adapter", ["jax.nn", "flax"])
def test_traced_lengths_causality_and_nan_padding(adapter):
    v = np.float32([[0, 1, np.nan], [2, 3, 4]])[..., None, None]

    @jax.jit
    def attend(lengths):
        if adapter == "flax":
            return flax_attention(0 * v, 0 * v, v, is_causal=True, lengths=lengths)
        both = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        return dot_product_attention(0 * v, 0 * v, v, is_causal=True, **both)

    assert_close(attend(np.array([2, 3])).squeeze(), [[0, 0.5, 0], [2, 2.5, 3]])


def test_refusals():
    x = np.ones((2, 3, 1, 4), "f4")
    for name, value in [
        ("query", x[0, 0]),
        ("key", x[:1]),
        ("value", x[:, :2]),
        ("mask", np.ones((3, 3))),
        ("mask", np.ones((4, 4), bool)),
        ("bias", np.ones((3, 1, 3, 3))),
        ("query_seq_lengths", [1, 4]),
        ("key_value_seq_lengths", [1]),
    ]:
        with refused(name):
            dot_product_attention(**{"query": x, "key": x, "value": x, name: value})
    for name in ("module", "input_positions"):
        with refused(name):
            flax_attention(x, x, x, **{name: object()})
    for name, value in (("local_window_size", 1), ("alibi_slopes", [1.0])):
        with refused(name):
            flax_attention(x[:, :1], x, x, **{name: value})


@pytest.fixture
def layers():
    """Makes two Flax layers with equal weights: one with our attention, and one with Flax's."""

    def make(**options):
        options = {"num_heads": 2, "in_features": 8, "decode": False, **options}
        attention_fn = functools.partial(flax_attention, implementation=SMALL_TILES)
        return [
            nnx.MultiHeadAttention(rngs=nnx.Rngs(0), **options, **choice)
            for choice in ({"attention_fn": attention_fn}, {})
        ]

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield make


def test_training_a_flax_layer_with_two_batch_axes(layers, rng):
    x = rng.standard_normal((2, 3, 7, 8), "f4")
    mask = nnx.make_causal_mask(x[..., 0])
    step = nnx.jit(nnx.value_and_grad(lambda layer: (layer(x, mask=mask) ** 2).sum()))
    assert_trees_close(*map(step, layers()))


def test_decoding_with_a_flax_layer(layers, rng):
    x = rng.standard_normal((2, 3, 8), "f4")
    decoder, whole = layers(decode=True)[0], layers()[1]
    decoder.init_cache(x.shape)
    steps = jnp.concatenate([decoder(x[:, t : t + 1]) for t in range(3)], 1)
    assert_close(steps, whole(x, mask=nnx.make_causal_mask(x[..., 0])))


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_in_a_flax_layer(layers, broadcast, rng):
    x = np.tile(rng.standard_normal((1, 7, 8), "f4"), (2, 1, 1))
    layer, plain = layers(dropout_rate=0.5, broadcast_dropout=broadcast)
    assert_close(layer(x, deterministic=True), plain(x, deterministic=True))
    first, second = (layer(x, deterministic=False, rngs=nnx.Rngs(seed)) for seed in (1, 2))
    assert not np.allclose(first, second)
    assert np.allclose(first[0], first[1], atol=1e-5) == broadcast
