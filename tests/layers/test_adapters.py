"""The adapters for padded batches, against `jax.nn` and inside Flax's own layer."""

import functools

import jax
import numpy as np
import pytest

from jaxaclnn import dot_product_attention, flax_attention
from tests.attention import oracle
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
        want = step(jax.default_matmul_precision("highest")(jax.nn.dot_product_attention))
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


def test_causality_is_never_counted_from_the_start_of_a_cache():
    cache, query = np.float32([1, 2, 6, 0]).reshape(1, 4, 1, 1), np.zeros((1, 2, 1, 1), "f4")
    attend = functools.partial(flax_attention, key=cache, value=cache, is_causal=True)
    assert_close(attend(query[:, :1], mask=np.float32([1, 1, 1, 0])).ravel(), [3])
    for rows, mask in ((1, None), (2, np.float32([1, 1, 1, 0]))):
        with refused("is_causal"):
            attend(query[:, :rows], mask=mask)
    assert_close(attend(query).ravel(), [1, 1.5])  # no cache, so as in Flax


@pytest.mark.parametrize(("query", "key", "scale"), [(2**12, 2**-18, 64.0), (2**-9, 2**14, 2**-12)])
def test_a_learned_scale_does_not_take_a_float16_query_out_of_range(query, key, scale, rng):
    q, k, v = (np.float16(x * rng.uniform(-2, 2, (1, 9, 2, 8))) for x in (query, key, 1))
    got = jax.jit(dot_product_attention)(q, k, v, scale=scale)
    want = oracle.native(q[0], k[0], v[0], v[0], [0, 9], scale=scale).out
    assert got.dtype == q.dtype
    assert_close(got[0], want, 1e-3)


def test_a_float64_bias_under_x64(rng):
    x, bias = rng.standard_normal((1, 5, 2, 4), "f4"), rng.standard_normal((5, 5))
    want = jax.nn.dot_product_attention(x, x, x, bias.astype("f4"))
    with jax.enable_x64(True):
        got = ours(x, x, x, bias)
        assert got.dtype == np.float32
        assert jax.grad(lambda bias: ours(x, x, x, bias).sum())(bias).dtype == np.float64
    assert_close(got, want)
