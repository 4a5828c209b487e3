"""Each family against transformers, from the folder that it saves."""

import numpy as np
import pytest
import safetensors.torch

from jaxaclnn import models
from jaxaclnn.models import generation
from tests.peers import tiny_models
from tests.support import mesh


@pytest.mark.parametrize("family", tiny_models.SETTINGS)
def test_logits_and_greedy_tokens(family, tmp_path, rng):
    theirs = tiny_models.network(family)
    theirs.save_pretrained(tmp_path, max_shard_size="40KB")
    model, prompts = models.load(tmp_path), [rng.integers(2, 53, n).tolist() for n in (41, 1, 18)]
    got = models.logits(model, *tiny_models.packed(prompts))
    np.testing.assert_allclose(got, tiny_models.logits(theirs, prompts), atol=1e-4, rtol=0)

    completions = models.generate(model, prompts, new_tokens=12, batch_size=2, chunk_size=16)
    assert [x.tokens for x in completions] == [tiny_models.greedy(theirs, x, 12) for x in prompts]
    whole = [prompt + x.tokens for prompt, x in zip(prompts, completions, strict=True)]
    tokens, offsets = tiny_models.packed(whole)
    scored = models.log_probs(model, tokens, offsets)
    want = [scored[end - 13 : end - 1] for end in offsets[1:]]
    np.testing.assert_allclose([x.log_probs for x in completions], want, atol=1e-4, rtol=0)

    # The names of the model in memory, where all of a layer's experts are one tensor.
    for path in tmp_path.glob("model*"):
        path.unlink()
    safetensors.torch.save_model(theirs, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(
        models.logits(models.load(tmp_path), *tiny_models.packed(prompts)), got
    )


@pytest.mark.parametrize(("family", "attention_ranks"), [("gpt_oss", None), ("deepseek_v3", 1)])
def test_on_a_mesh(family, attention_ranks, tmp_path, rng):
    theirs = tiny_models.network(family)
    theirs.save_pretrained(tmp_path)
    model = models.split(models.load(tmp_path), mesh(ranks=3), attention_ranks=attention_ranks)
    prompts = [rng.integers(2, 53, n).tolist() for n in (9, 14)]
    got = models.logits(model, *tiny_models.packed(prompts))
    np.testing.assert_allclose(got, tiny_models.logits(theirs, prompts), atol=1e-4, rtol=0)
    (completion,) = models.generate(model, prompts[:1], new_tokens=5, chunk_size=1)
    assert completion.tokens == tiny_models.greedy(theirs, prompts[0], 5)


def test_deepseeks_cache_holds_the_latent_alone(tmp_path):
    tiny_models.network("deepseek_v3").save_pretrained(tmp_path)
    (pool,), _ = generation._empty_state(models.load(tmp_path), pages=2, slots=1)
    assert pool.shape == (3, 2, generation.PAGE_SIZE, 1, 14 + 6)
