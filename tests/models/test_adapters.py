"""Adapters, and their files. tests/peers holds them against PEFT itself."""

import json
import os

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxaclnn import models
from jaxaclnn.demo import tiny
from tests.support import assert_close, assert_same_bits, refused

pytestmark = pytest.mark.extended

BATCH = [2, 3, 4, 5, 6, 7, 10], [0, 7]


@pytest.fixture
def model(folder):
    return models.load(folder)


@pytest.fixture
def drawn(model, rng):
    def draw(rank=2):
        fresh = models.init_adapters(model, jax.random.key(0), rank=rank)
        return jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape).astype("f4"), fresh)

    return draw


def test_fresh_ones_change_nothing_and_others_are_as_if_merged(
    model, drawn, tensors, float64_logits
):
    fresh = models.init_adapters(model, jax.random.key(0), rank=2)
    assert_close(models.logits(model, *BATCH, adapters=fresh), float64_logits(BATCH[0]))
    ((own,),) = adapters = drawn()
    assert len(own) == 6
    for name, (a, b) in own.items():
        stored = name.replace("experts.gate_up_proj", "input_linear")
        stored = stored.replace("experts.down_proj", "output_linear")
        for layer in (0, 1):
            key = f"model.layers.{layer}.{stored}.weight"
            tensors[key] = np.float64(tensors[key]) + (a[layer] @ b[layer]).mT.squeeze()
    assert_close(models.logits(model, *BATCH, adapters=adapters), float64_logits(BATCH[0]))


def test_they_come_back_from_their_files(model, drawn, tmp_path):
    models.save_adapters(model, adapters := drawn(), tmp_path / "new" / "folder")
    assert_same_bits(models.load_adapters(model, tmp_path / "new" / "folder"), adapters)
    assert len(list((tmp_path / "new" / "folder").iterdir())) == 2


@pytest.mark.parametrize(
    ("call", "survivor"), [("fsync 0", 0), ("fsync 1", 0), ("replace 0", 0), ("replace 1", 1)]
)
def test_a_cut_off_save_leaves_a_whole_adapter(call, survivor, model, drawn, tmp_path, monkeypatch):
    both, (name, done) = (drawn(2), drawn(3)), call.split()
    models.save_adapters(model, both[0], tmp_path)
    steps = iter([getattr(os, name)] * int(done))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(os, name, lambda *arguments: next(steps)(*arguments))
        models.save_adapters(model, both[1], tmp_path)
    assert_same_bits(models.load_adapters(model, tmp_path), both[survivor])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"some_later_variant": {"on": True}}, "some_later_variant"),
        ({"lora_alpha": "8"}, "no valid lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "damaged"),
        ({"r": 3}, "fits nothing in this model"),
    ],
)
def test_settings_that_are_not_followed(change, cause, model, drawn, tmp_path):
    models.save_adapters(model, drawn(), tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(models.ModelError, match=cause):
        models.load_adapters(model, tmp_path)


def test_tensors_that_do_not_fit(model, drawn, tmp_path):
    with pytest.raises(models.ModelError, match=r"adapter_model\.safetensors is missing"):
        models.load_adapters(model, tmp_path)
    models.save_adapters(model, drawn(), tmp_path)
    saved = load_file(path := tmp_path / "adapter_model.safetensors")
    for tensors, cause in (
        (saved | {"base_model.model.lm_head.lora_A.weight": np.ones((2, 32), "f4")}, "lm_head"),
        ({name: x for name, x in saved.items() if name != min(saved)}, "fits nothing"),
        (saved | {min(saved): saved[min(saved)] * np.nan}, "NaN"),
        ({}, "no adapter"),
    ):
        save_file(tensors, path)
        with pytest.raises(models.ModelError, match=cause):
            models.load_adapters(model, tmp_path)


def test_another_models_are_refused(model, drawn):
    ((own,),) = drawn()
    renamed = (({"self_attn.other": own["self_attn.q_proj"]},),)
    for adapters in (models.init_adapters(tiny.model(), jax.random.key(0)), renamed, "folder"):
        with refused("adapters"):
            models.logits(model, *BATCH, adapters=adapters)
