"""`generate`, against a NumPy model that reads the whole text for each token."""

import json
import re

import jax
import numpy as np
import pytest

from benchmarks import step_profile
from jaxaclnn import models
from jaxaclnn.models import generation
from tests.models.conftest import CONFIG
from tests.support import refused

pytestmark = pytest.mark.extended

PROMPTS = [[2, 3, 4, 5, 6, 7, 10, 6, 9, 8, 6, 3, 8, 6, 7, 8, 2], [3], [5, 2], [6, 7, 10]]


@pytest.fixture
def float64_log_probs(float64_logits):
    """Of every token, after the prompt and after each new token but the last."""

    def run(prompt, new):
        logits = float64_logits(prompt + new)[len(prompt) - 1 : -1]
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))

    return run


@pytest.mark.parametrize("sizes", [{}, {"batch_size": 2, "chunk_size": 5}])
def test_greedy_tokens_and_their_log_probs(sizes, folder, float64_log_probs, monkeypatch):
    """In little room, prompts are cut, requests wait, and pages are used again."""
    monkeypatch.setattr(generation, "PAGE_SIZE", 3 if sizes else 16)
    completions = models.generate(models.load(folder), PROMPTS, new_tokens=12, **sizes)
    assert len({token for x in completions for token in x.tokens}) > 3
    for prompt, (tokens, log_probs) in zip(PROMPTS, completions, strict=True):
        want = float64_log_probs(prompt, tokens)
        assert tokens == want.argmax(1).tolist() and len(tokens) == 12
        np.testing.assert_allclose(log_probs, want.max(1), atol=1e-5)


@pytest.mark.parametrize("batch_size", [8, 2])
def test_it_stops_at_the_end_token(folder, batch_size):
    """The next step has started by then, and a waiting request takes the slot after it."""
    whole = [x.tokens for x in models.generate(models.load(folder), PROMPTS, new_tokens=12)]
    end = whole[0][3]
    (folder / "config.json").write_text(json.dumps(CONFIG | {"eos_token_id": end}))
    cut = [tokens[: tokens.index(end) + 1] if end in tokens else tokens for tokens in whole]
    got = models.generate(models.load(folder), PROMPTS, new_tokens=12, batch_size=batch_size)
    assert [x.tokens for x in got] == cut != whole


def test_the_host_is_a_step_ahead(folder):
    """But the first token does not wait for the second step to compile, and none is in vain."""
    model = models.load(folder)
    (request,) = generation.requests(model.config, PROMPTS[:1], 5)
    seen = [(len(request.tokens), request.cached - 17) for _ in generation.steps(model, [request])]
    assert seen == [(1, 0), (2, 2), (3, 3), (4, 4), (5, 4)]


def test_samples_follow_the_temperature_and_not_the_batch(folder, float64_log_probs):
    model, prompts = models.load(folder), [PROMPTS[2]] * 1500

    def sampled(seed, count, **sizes):
        options = {"new_tokens": 2, "temperature": 0.5, "key": jax.random.key(seed)}
        return models.generate(model, prompts[:count], **options, **sizes)

    every = sampled(1, 1500, batch_size=100)
    want = float64_log_probs(prompts[0], [0])[0]
    shares = np.bincount([x.tokens[0] for x in every], minlength=11) / 1500
    np.testing.assert_allclose(shares, np.exp(2 * want) / np.exp(2 * want).sum(), atol=0.04)
    np.testing.assert_allclose([x.log_probs[0] - want[x.tokens[0]] for x in every], 0, atol=1e-5)
    first, again, other = ([x.tokens for x in y] for y in (every[:9], sampled(1, 9), sampled(2, 9)))
    assert first == again != other


def test_with_x64_and_a_key_of_the_old_kind(folder):
    options = {"new_tokens": 3, "temperature": 1.0}
    want = models.generate(model := models.load(folder), PROMPTS, key=jax.random.key(1), **options)
    with jax.enable_x64(True):
        got = models.generate(model, PROMPTS, key=jax.random.PRNGKey(1), **options)
    assert [x.tokens for x in got] == [x.tokens for x in want]


@pytest.mark.optimized
def test_a_step_copies_neither_weights_nor_cache(folder):
    model = models.load(folder, weights="w4a8")
    cache, latest = state = generation._empty_state(model, 512, 1)
    step = generation._step.lower(model, state, None, None, *generation._pack([], [], 1, (1, 4)))
    usage = step.compile().memory_analysis()
    assert usage.alias_size_in_bytes == 2 * cache[0].nbytes + latest.nbytes
    assert usage.temp_size_in_bytes < cache[0].nbytes / 20


def test_bad_arguments(folder):
    model = models.load(folder)
    assert models.generate(model, [], new_tokens=1) == []
    for name, prompts, options in (
        (r"prompts\[1\]", [[1], []], {}),
        (r"prompts\[0\]", [1, 2], {}),
        (r"prompts\[0\]", ["the cat"], {}),
        (r"prompts\[0\]", [[11]], {}),
        (r"prompts\[0\]", [[1] * 60], {}),
        ("new_tokens", [[1]], {"new_tokens": 0}),
        ("temperature", [[1]], {"temperature": -1}),
        ("key", [[1]], {"temperature": 1, "key": 7}),
        ("batch_size", [[1]], {"batch_size": 0}),
    ):
        with refused(name):
            models.generate(model, prompts, **{"new_tokens": 5} | options)
    with refused("key", 161001):
        models.generate(model, [[1]], new_tokens=1, temperature=1)


def test_the_profile_accounts_for_a_whole_step(folder, capsys):
    step_profile.report(step_profile.endless(folder), [PROMPTS[1]])
    shares = {
        x: int(y) for x, y in re.findall(r"(?m)^  (.*?) +\S+ ms +(-?\d+)%", capsys.readouterr().out)
    }
    assert {"XLA's own operations", "between steps"} < set(shares)
    assert {"attention write", "attention forward", "grouped_matmul forward"} < {
        x.split(":")[0] for x in shares
    }
    assert abs(sum(shares.values()) - 100) <= len(shares) / 2
