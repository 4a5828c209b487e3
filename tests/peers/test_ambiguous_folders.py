"""Checkpoints that can be read in two ways: the demo must read them as transformers does."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from jaxaclnn.demo import checkpoint
from tests.models.conftest import CONFIG


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True},
        {"rope_theta": 7.0, "eos_token_id": 4},
        {"rope_theta": 7.0, "rope_scaling": {"rope_type": "default"}},
        {"rope_scaling": {"rope_type": "default"}},
    ],
)
@pytest.mark.parametrize("generation", [None, {"eos_token_id": 3}])
def test_the_head_the_theta_and_the_end_token(settings, generation, tmp_path):
    torch.manual_seed(0)
    untied = transformers.GraniteMoeForCausalLM(transformers.GraniteMoeConfig.from_dict(CONFIG))
    save_file(untied.state_dict(), tmp_path / "model.safetensors")  # under its own names
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"eos_token_id": 2} | settings))
    if generation:
        (tmp_path / "generation_config.json").write_text(json.dumps(generation))

    theirs = transformers.GraniteMoeForCausalLM.from_pretrained(tmp_path)
    ours = checkpoint.find(str(tmp_path))
    assert checkpoint.load(ours).head.tolist() == theirs.lm_head.weight.tolist()
    assert ours.config.rope_theta == theirs.config.rope_parameters["rope_theta"]
    assert ours.end_tokens == {theirs.generation_config.eos_token_id}
