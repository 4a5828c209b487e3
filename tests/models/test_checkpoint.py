"""A checkpoint's folder: all of it is read, or one line says why not."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxaclnn.demo import checkpoint
from jaxaclnn.demo.__main__ import main
from tests.models.conftest import CONFIG
from tests.demo.test_command import assert_one_line

pytestmark = pytest.mark.extended

INDEX = "model.safetensors.index.json"
NO_UNKNOWN_WORD = {"type": "WordLevel", "vocab": {"cat": 0}, "unk_token": "?"}
PANICKING = {"type": "Precompiled", "precompiled_charsmap": None}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def score(folder):
    (folder / "text").write_text("the cat sat")
    return main(["--model", str(folder), "--text", str(folder / "text")])


def load(folder):
    return checkpoint.load(checkpoint.find(str(folder)))


def save(folder, tensors, **settings):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    return folder


@pytest.mark.parametrize(
    ("name", "change", "advice"),
    [
        ("config.json", {"model_type": "llama"}, "model_type 'llama'"),
        ("config.json", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type 'yarn'"),
        ("config.json", {"attention_bias": True}, "attention_bias"),
        ("config.json", {"hidden_size": None}, "no valid hidden_size"),
        ("config.json", {"hidden_size": 64}, "not config.json's"),
        ("config.json", {"vocab_size": 3}, "tokens that the model lacks"),
        ("config.json", {"num_hidden_layers": 1}, "the weights have 2 layers"),
        ("config.json", {"num_experts_per_tok": 6}, "more experts a token"),
        ("config.json", {"num_key_value_heads": 3}, "do not divide"),
        ("config.json", {"num_attention_heads": 32}, "no even head size"),
        ("config.json", {"rope_parameters": {"rope_theta": "1e4"}}, "no valid rope_theta"),
        ("config.json", {"rope_parameters": "default"}, "no valid rope_parameters"),
        ("config.json", {"logits_scaling": float("nan")}, "no valid logits_scaling"),
        ("config.json", {"vocab_size": 2**50}, "not config.json's"),
        ("config.json", {"rope_scaling": {"type": "linear", "factor": 4}}, "rope_type 'linear'"),
        ("config.json", {"rope_scaling": "linear"}, "no valid rope_scaling"),
        ("config.json", {"head_dim": 16}, "head_dim 16"),
        ("config.json", {"is_causal": False}, "is_causal"),
        ("config.json", {"sliding_window": 3}, "sliding_window 3"),
        ("config.json", {"attention_chunk_size": 3}, "attention_chunk_size 3"),
        ("config.json", {"layer_types": ["full_attention", "mamba"]}, "layer_types 'mamba'"),
        ("config.json", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("config.json", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("config.json", {"transformers_weights": "new.safetensors"}, "transformers_weights"),
        ("config.json", {"tie_word_embeddings": "false"}, "no valid tie_word_embeddings"),
        ("config.json", {"attention_multiplier": None}, "no valid attention_multiplier"),
        ("config.json", {"num_hidden_layers": 2**50}, "has model.layers.2."),
        ("adapter_config.json", b"{}", "has an adapter"),
        (INDEX, b'{"weight_map": {"lm_head.weight": "gone"}}', "No such file"),
        (INDEX, b"[]", "damaged"),
        (INDEX, b"{}", "no valid weight_map"),
        ("tokenizer.json", {"normalizer": PANICKING}, "tokenizer.json"),
        ("tokenizer.json", {"model": NO_UNKNOWN_WORD}, "tokenizer.json"),
        ("config.json", b'{\n"a": 1,,', "line 2"),
        ("config.json", None, "no readable config.json"),
        ("tokenizer.json", None, "missing or damaged"),
        ("model-00001-of-00002.safetensors", b"cut", "damaged"),
        ("model-00001-of-00002.safetensors", None, "fetch them all again"),
    ],
)
def test_bad_checkpoint(folder, name, change, advice, capsys):
    path = folder / name
    if change is None:
        path.unlink()
    elif isinstance(change, bytes):
        path.write_bytes(change)
    else:
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert_one_line(score(folder), *capsys.readouterr(), advice)


@pytest.mark.parametrize(
    ("indexed", "stale"),
    [(True, "model-00003-of-00003"), (True, "model"), (True, "model_old"), (False, "model_old")],
)
def test_a_leftover_file_is_ignored(folder, tensors, indexed, stale):
    if indexed:
        shards = {x: path.name for path in folder.glob("*.safetensors") for x in load_file(path)}
        (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    save_file({"model.norm.weight": np.zeros(32, "f4")}, folder / f"{stale}.safetensors")
    params = load(folder)
    np.testing.assert_array_equal(params.norm, np.float32(tensors["model.norm.weight"]))


def test_an_index_of_removed_shards_is_ignored(folder, tensors):
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, "removed")}))
    save_file(tensors | {"model.norm.weight": np.zeros(32, "f4")}, folder / "model.safetensors")
    assert not load(folder).norm.any()


def test_two_sets_of_shards_with_no_index(folder, tensors, capsys):
    save_file(tensors, folder / "model-00001-of-00001.safetensors")
    assert_one_line(score(folder), *capsys.readouterr(), "remove the old one")


@pytest.mark.parametrize(
    ("settings", "theta"),
    [
        ({"rope_theta": 7}, 50),
        ({"rope_theta": 7, "rope_scaling": None}, 50),
        ({"rope_theta": 7, "rope_scaling": {"rope_type": "default"}}, 7),
        ({"rope_scaling": {"rope_type": "default"}}, 10_000),
        ({"rope_theta": 10**10, "rope_parameters": None}, 1e10),
        ({"rope_parameters": {"rope_theta": 7, "logits_scaling": 9}}, 7),
        ({"head_dim": 8, "sliding_window": None, "layer_types": ["full_attention"] * 2}, 50),
    ],
)
def test_rope_settings_have_the_precedence_of_transformers(folder, tensors, settings, theta):
    config = checkpoint.find(str(save(folder, tensors, **settings))).config
    assert (repr(config.rope_theta), config.logits_scaling) == (repr(float(theta)), 2)


def test_a_stored_head_counts_although_it_is_tied(folder, tensors):
    params = load(save(folder, tensors, tie_word_embeddings=True))
    np.testing.assert_array_equal(params.head, np.float32(tensors[HEAD]))
    np.testing.assert_array_equal(params.embedding, np.float32(tensors[EMBEDDING]))


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_matrix_is_held_once_under_either_name(folder, tensors, names):
    matrix, _ = tensors.pop(EMBEDDING), tensors.pop(HEAD)
    params = load(save(folder, tensors | dict.fromkeys(names, matrix), tie_word_embeddings=True))
    assert params.head is None
    np.testing.assert_array_equal(params.embedding, np.float32(matrix))


def test_an_untied_head_that_is_absent(folder, tensors, capsys):
    del tensors[HEAD]
    assert_one_line(score(save(folder, tensors)), *capsys.readouterr(), "tie_word_embeddings")


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "lm_head.bias",
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.shared_mlp.input_linear.weight",
        "model.layers.1.block_sparse_moe.router.weight",
    ],
)
def test_a_tensor_that_nothing_reads(folder, tensors, name, indexed, capsys):
    if indexed:
        listed = dict.fromkeys(tensors, "model.safetensors")
        (folder / INDEX).write_text(json.dumps({"weight_map": listed}))
    status = score(save(folder, tensors | {name: np.ones(32, "f4")}))
    assert_one_line(status, *capsys.readouterr(), f"has {name}, which")


def test_other_names_and_a_buffer_that_transformers_takes_too(folder, tensors):
    want = load(folder)
    for at in ("model.layers.0.block_sparse_moe", "model.layers.1.block_sparse_moe"):
        tensors[f"{at}.router.weight"] = tensors.pop(f"{at}.router.layer.weight")
        tensors[f"{at}.experts.gate_up_proj"] = tensors.pop(f"{at}.input_linear.weight")
        tensors[f"{at}.experts.down_proj"] = tensors.pop(f"{at}.output_linear.weight")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, "f4")
    jax.tree.map(np.testing.assert_array_equal, load(save(folder, tensors)), want)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("pytorch_model.bin", "weights in pytorch_model.bin"),
        ("pytorch_model-00001-of-00002.bin", "save_pretrained"),
        ("training_args.bin", "has no weights"),
    ],
)
def test_a_folder_without_safetensors(folder, name, advice, capsys):
    for path in folder.glob("*.safetensors"):
        path.replace(folder / name)
    assert_one_line(score(folder), *capsys.readouterr(), advice)


@pytest.mark.parametrize(("stored", "want"), [({"eos_token_id": [3, 4]}, {3, 4}), ({}, set())])
def test_the_generation_config_has_the_end_tokens(folder, tensors, stored, want):
    found = checkpoint.find(str(save(folder, tensors, eos_token_id=2)))
    assert found.end_tokens == {2}
    harmless = {"do_sample": True, "top_k": 5, "repetition_penalty": 1.0, "suppress_tokens": None}
    (folder / "generation_config.json").write_text(json.dumps(stored | harmless))
    assert found.end_tokens == want


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(
    "rule", [{"repetition_penalty": 1.1}, {"forced_eos_token_id": 0}, {"eos_token_id": "3"}]
)
def test_a_rule_of_decoding_stops_generation_only(folder, name, rule, capsys):
    (folder / name).write_text(json.dumps(CONFIG | rule))
    status = main(["--model", str(folder), "--prompt", "cat"])
    assert_one_line(status, *capsys.readouterr(), *rule)
    checkpoint.tokenizer(checkpoint.find(str(folder)))
