"""Adapters go to PEFT and come from it."""

import jax
import numpy as np
import peft
import pytest
import torch

from jaxaclnn import models
from tests.peers import tiny_models

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def saved(family, folder):
    theirs = tiny_models.network(family)
    theirs.save_pretrained(folder / "model")
    return theirs, models.load(folder / "model")


def assert_agree(model, adapters, adapted, rng):
    sequences = [rng.integers(2, 53, n).tolist() for n in (19, 6)]
    want, batch = tiny_models.logits(adapted, sequences), tiny_models.packed(sequences)
    np.testing.assert_allclose(models.logits(model, *batch, adapters=adapters), want, atol=1e-4)
    assert np.abs(models.logits(model, *batch) - want).max() > 0.01
    return sequences[0]


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "gpt_oss", "deepseek_v3"])
def test_peft_loads_ours(family, tmp_path, rng):
    theirs, model = saved(family, tmp_path)
    adapters = models.init_adapters(model, jax.random.key(0), rank=3)
    adapters = jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype("f4"), adapters)
    models.save_adapters(model, adapters, tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")
    prompt = assert_agree(model, adapters, adapted, rng)
    (completion,) = models.generate(model, [prompt], new_tokens=8, adapters=adapters)
    assert completion.tokens == tiny_models.greedy(adapted, prompt, 8)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("granitemoe", {"target_modules": ["q_proj", "v_proj"], "target_parameters": EXPERTS}),
        ("olmoe", {"target_modules": "all-linear", "use_rslora": True}),
        ("deepseek_v3", {"target_modules": "all-linear"}),
        ("gpt_oss", {"target_modules": [], "target_parameters": EXPERTS[:1]}),
        (
            "mixtral",
            {
                "target_modules": ["k_proj", "o_proj"],
                "layers_to_transform": [0, 2],
                "rank_pattern": {"2.self_attn.o_proj": 5},
                "alpha_pattern": {"k_proj": 1},
            },
        ),
    ],
)
def test_we_load_pefts_and_can_save_it_again(family, settings, tmp_path, rng):
    theirs, model = saved(family, tmp_path)
    adapted = peft.get_peft_model(theirs, peft.LoraConfig(r=3, lora_alpha=7, **settings)).eval()
    with torch.no_grad():
        for tensor in (x for x in adapted.parameters() if x.requires_grad):
            tensor.normal_(0, 0.1)
    adapted.save_pretrained(tmp_path / "theirs")
    adapters = models.load_adapters(model, tmp_path / "theirs")
    assert_agree(model, adapters, adapted, rng)
    models.save_adapters(model, adapters, tmp_path / "ours")
    again = peft.PeftModel.from_pretrained(tiny_models.network(family), tmp_path / "ours")
    assert_agree(model, adapters, again, rng)
