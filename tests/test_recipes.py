"""The manual's recipes, each against its model's dense formula in NumPy float64."""

import itertools
import types

import jax
import numpy as np
import pytest

from tests import manual
from tests.support import assert_close

pytestmark = pytest.mark.extended
recipes = types.ModuleType("recipes")
exec("\n".join(manual.examples(manual.ROOT / "docs/recipes.md")), vars(recipes))

OFFSETS, ROWS = np.array([0, 13, 14, 34]), 36  # and two rows of padding
WIDTH, INNER, EXPERTS = 16, 8, 16


@pytest.fixture(autouse=True)
def _full_precision():
    """The recipes' own `@` would round to 10 bits on a GPU."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def draw(rng):
    return lambda *shapes: [rng.standard_normal(shape, np.float32) for shape in shapes]


def padded(*arrays):
    return [np.concatenate([x[: OFFSETS[-1]], x[OFFSETS[-1] :] * np.nan]) for x in arrays]


def attention(q, k, v, sees, scale=None, sinks=None):
    """`sees` takes a sequence's first row, and positions in it."""
    out, group = np.zeros((*q.shape[:2], v.shape[2])), q.shape[1] // k.shape[1]
    for (first, end), head in itertools.product(itertools.pairwise(OFFSETS), range(q.shape[1])):
        own, i = slice(first, end), np.arange(end - first)
        logits = q[own, head].astype("f8") @ k[own, head // group].T * (scale or q.shape[2] ** -0.5)
        weights = np.exp(logits) * sees(first, i[:, None], i)
        total = weights.sum(1, keepdims=True) + (0 if sinks is None else np.exp(sinks[head]))
        out[own, head] = weights / total @ v[own, head // group]
    return out


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def every_expert(x, gate, up, down):
    """[experts, tokens, width]"""
    gated = x.astype("f8") @ gate
    return gated * sigmoid(gated) * (x.astype("f8") @ up) @ down


def is_among_best(scores, count):
    return scores >= np.sort(scores)[:, -count, None]


def mixed(shares, results):
    return np.einsum("te,etw->tw", shares / shares.sum(1, keepdims=True), results)


def expert_shapes(count):
    return (count, WIDTH, INNER), (count, WIDTH, INNER), (count, INNER, WIDTH)


def test_qwen3(draw):
    x, router, *experts = draw((ROWS, WIDTH), (WIDTH, EXPERTS), *expert_shapes(EXPERTS))
    logits = x.astype("f8") @ router
    wanted = mixed(np.exp(logits) * is_among_best(logits, 8), every_expert(x, *experts))
    assert_close(jax.jit(recipes.qwen3_experts)(x, router, *experts), wanted)


def test_deepseeks_experts(draw):
    x, router, bias, *experts = draw((ROWS, WIDTH), (WIDTH, 32), (32,), *expert_shapes(32))
    gate, up, down = shared = draw(*expert_shapes(1))
    scores = sigmoid(x.astype("f8") @ router)
    by_group = np.sort((scores + bias).reshape(ROWS, 8, 4))[..., -2:].sum(2)
    allowed = np.where(is_among_best(by_group, 4).repeat(4, 1), scores + bias, -np.inf)
    routed = mixed(scores * is_among_best(allowed, 8), every_expert(x, *experts))
    got = jax.jit(recipes.deepseek_experts)(x, router, bias, *experts, ((gate, up), down))
    assert_close(got, 2.5 * routed + every_expert(x, *shared)[0])


def test_deepseeks_latent_attention_in_training_and_from_the_cache(draw):
    rows = q, q_rotary, latent, k_rotary = padded(
        *draw((ROWS, 2, 128), (ROWS, 2, 64), (ROWS, 512), (ROWS, 64))
    )
    matrices = [w / 23 for w in draw(*[(512, 2, 128)] * 2)]
    k, v = (np.tensordot(latent.astype("f8"), w, 1) for w in matrices)
    whole = np.dstack([q, q_rotary]), np.dstack([k, k_rotary[:, None].repeat(2, 1)]), v
    wanted = attention(*whole, lambda _, i, j: j <= i, scale=0.1)
    train = jax.jit(recipes.latent_attention, static_argnames="scale")
    assert_close(train(*rows, *matrices, OFFSETS, scale=0.1), wanted)

    serve = jax.jit(recipes.latent_decoding, static_argnames="scale")
    pool, table = np.full((9, 8, 1, 576), np.nan, "f4"), np.arange(9)[::-1].reshape(3, 3)
    lengths, last = np.diff(OFFSETS), OFFSETS[1:] - 1
    for taken, new, held in (
        (np.delete(np.arange(OFFSETS[-1]), last), lengths - 1, lengths - 1),
        (last, [1, 1, 1], lengths),
    ):
        places = table, np.cumsum([0, *new]), held
        pool, out = serve(*(x[taken] for x in rows), *matrices, pool, places, scale=0.1)
        assert_close(out, wanted[taken])


@pytest.fixture
def qkv(draw):
    return padded(*draw((ROWS, 4, 8), (ROWS, 2, 8), (ROWS, 2, 8)))


@pytest.mark.parametrize("window", [None, 5])
def test_gpt_oss_attention(window, qkv, draw):
    (sinks,) = draw(4)
    wanted = attention(*qkv, lambda _, i, j: (j <= i) & (i - j < (window or ROWS)), sinks=sinks)
    assert_close(jax.jit(recipes.gpt_oss_attention)(*qkv, sinks, OFFSETS, window), wanted)


def test_gpt_oss_experts(draw):
    shapes = (EXPERTS, WIDTH, 2 * INNER), (EXPERTS, 2 * INNER), (EXPERTS, INNER, WIDTH)
    arrays = draw((ROWS, WIDTH), (WIDTH, EXPERTS), EXPERTS, *shapes, (EXPERTS, WIDTH))
    x, router, router_bias, gate_up, gate_up_bias, down, down_bias = map(np.float64, arrays)
    hidden, logits = x @ gate_up + gate_up_bias[:, None], x @ router + router_bias
    gate, up = hidden[..., ::2].clip(None, 7), hidden[..., 1::2].clip(-7, 7)
    assert (gate == 7).any() and (up == -7).any()
    results = (up + 1) * gate * sigmoid(1.702 * gate) @ down + down_bias[:, None]
    wanted = mixed(np.exp(logits) * is_among_best(logits, 4), results)
    assert_close(jax.jit(recipes.gpt_oss_experts)(*arrays), wanted)


def test_llama_4(qkv):
    wanted = attention(*qkv, lambda _, i, j: (j <= i) & (i // 6 == j // 6))
    assert_close(jax.jit(recipes.chunked_attention)(*qkv, OFFSETS, 6), wanted)


@pytest.mark.parametrize("window", [None, 5])
def test_gemma_3(window, qkv):
    image = np.zeros(ROWS, int)
    image[2:6], image[7:11], image[30:34] = 1, 2, 3

    def sees(first, i, j):
        same_image = (image[first + i] == image[first + j]) & (image[first + j] > 0)
        return same_image | (j <= i) & (i - j < (window or ROWS))

    got = jax.jit(recipes.attention_with_images)(*qkv, OFFSETS, image > 0, window)
    assert_close(got, attention(*qkv, sees))
