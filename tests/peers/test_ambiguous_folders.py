"""Checkpoints that can be read in two ways: `load` must read them as transformers does."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from jaxaclnn import models
from jaxaclnn.models import checkpoint
from tests.models.conftest import CONFIG
from tests.peers import tiny_models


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
    ours = models.load(tmp_path)
    assert ours.head.matrices[0][0].T.tolist() == theirs.lm_head.weight.tolist()
    assert_same_rotary(ours.config, theirs.model.rotary_emb)
    assert ours.config.end_tokens == {theirs.generation_config.eos_token_id}


def assert_same_rotary(config, embedding):
    np.testing.assert_allclose(config.rotary.frequencies, embedding.inv_freq, 2e-6)
    assert config.rotary.scale == pytest.approx(embedding.attention_scaling)


def config_of(folder, entries):
    (folder / "config.json").write_text(json.dumps(entries))
    (folder / "model.safetensors").touch()
    return checkpoint.find(str(folder)).config


def as_transformers_reads(folder):
    """Every entry, with its defaults filled in."""
    entries = transformers.AutoConfig.from_pretrained(folder).to_dict()
    return json.loads(json.dumps(entries))


@pytest.mark.parametrize("family", tiny_models.SETTINGS)
def test_an_absent_entry_has_transformers_default_or_is_refused(family, tmp_path):
    saved = tiny_models.network(family).config.to_diff_dict()
    for name in saved.keys() - {"model_type"}:
        try:
            ours = config_of(tmp_path, {x: y for x, y in saved.items() if x != name})
        except models.ModelError as error:
            if "has no valid" in str(error):
                assert name.endswith(("_size", "_dim", "_rank", "_layers", "_heads", "_experts"))
            else:  # the default does not suit so small a model
                with pytest.raises(models.ModelError):
                    config_of(tmp_path, as_transformers_reads(tmp_path))
            continue
        filled = as_transformers_reads(tmp_path) | {"eos_token_id": None}
        assert ours == config_of(tmp_path, filled), name


def test_no_end_token_is_assumed(tmp_path):
    tiny_models.network("mixtral").save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    entries = json.loads((tmp_path / "config.json").read_text())
    del entries["eos_token_id"]
    ours = config_of(tmp_path, entries).end_tokens
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generation_config
    assert ours == {theirs.eos_token_id} - {None}


def test_no_shared_experts(tmp_path):
    theirs, prompts = tiny_models.network("deepseek_v3", n_shared_experts=0), [[3, 7, 5]]
    theirs.save_pretrained(tmp_path)
    got = models.logits(models.load(tmp_path), *tiny_models.packed(prompts))
    np.testing.assert_allclose(got, tiny_models.logits(theirs, prompts), atol=1e-4, rtol=0)


# In the manner of the published files, which predate `rope_parameters`.
QWEN3 = """"model_type": "qwen3_moe", "attention_bias": false, "decoder_sparse_step": 1,
    "head_dim": 128, "hidden_size": 2048, "intermediate_size": 6144, "max_window_layers": 48,
    "max_position_embeddings": 40960, "mlp_only_layers": [], "moe_intermediate_size": 768,
    "norm_topk_prob": true, "num_attention_heads": 32, "num_experts": 128, "rope_scaling": null,
    "num_experts_per_tok": 8, "num_hidden_layers": 48, "num_key_value_heads": 4,
    "rope_theta": 1000000.0, "sliding_window": null, "use_sliding_window": false,
    "vocab_size": 151936"""
FP8 = """, "quantization_config": {"activation_scheme": "dynamic", "fmt": "e4m3",
    "quant_method": "fp8", "weight_block_size": [128, 128]}"""
GPTQ = """, "quantization_config": {"bits": 4, "checkpoint_format": "gptq", "damp_percent": 0.01,
    "desc_act": false, "group_size": 128, "model_file_base_name": null, "quant_method": "gptq",
    "static_groups": false, "sym": true, "true_sequential": true}"""
PUBLISHED = {
    "Mixtral-8x7B": """"model_type": "mixtral", "hidden_size": 4096, "intermediate_size": 14336,
        "max_position_embeddings": 32768, "num_attention_heads": 32, "num_experts_per_tok": 2,
        "num_hidden_layers": 32, "num_key_value_heads": 8, "num_local_experts": 8,
        "rms_norm_eps": 1e-05, "rope_theta": 1000000.0, "router_aux_loss_coef": 0.02,
        "sliding_window": null, "vocab_size": 32000""",
    "OLMoE-1B-7B": """"model_type": "olmoe", "attention_bias": false, "clip_qkv": null,
        "hidden_size": 2048, "intermediate_size": 1024, "max_position_embeddings": 4096,
        "norm_topk_prob": false, "num_attention_heads": 16, "num_experts": 64,
        "num_experts_per_tok": 8, "num_hidden_layers": 16, "num_key_value_heads": 16,
        "rope_scaling": null, "rope_theta": 10000.0, "vocab_size": 50304""",
    "Qwen3-30B-A3B": QWEN3,
    "Qwen3-30B-A3B-FP8": QWEN3 + FP8,
    "Qwen3-30B-A3B-GPTQ-Int4": QWEN3 + GPTQ,
    "gpt-oss-20b": """"model_type": "gpt_oss", "attention_bias": true, "experts_per_token": 4,
        "head_dim": 64, "hidden_size": 2880, "initial_context_length": 4096,
        "intermediate_size": 2880, "max_position_embeddings": 131072, "num_attention_heads": 64,
        "num_experts_per_tok": 4, "num_hidden_layers": 24, "num_key_value_heads": 8,
        "num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"},
        "rms_norm_eps": 1e-05, "rope_scaling": {"beta_fast": 32.0, "beta_slow": 1.0, "factor": 32.0,
        "original_max_position_embeddings": 4096, "rope_type": "yarn", "truncate": false},
        "rope_theta": 150000, "sliding_window": 128, "swiglu_limit": 7.0, "vocab_size": 201088""",
    "DeepSeek-V3": """"model_type": "deepseek_v3", "attention_bias": false, "ep_size": 1,
        "first_k_dense_replace": 3, "hidden_size": 7168, "intermediate_size": 18432,
        "kv_lora_rank": 512, "max_position_embeddings": 163840, "moe_intermediate_size": 2048,
        "moe_layer_freq": 1, "n_group": 8, "n_routed_experts": 256, "n_shared_experts": 1,
        "norm_topk_prob": true, "num_attention_heads": 128, "num_experts_per_tok": 8,
        "num_hidden_layers": 61, "num_key_value_heads": 128, "num_nextn_predict_layers": 1,
        "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "rms_norm_eps": 1e-06,
        "rope_scaling": {"beta_fast": 32, "beta_slow": 1, "factor": 40, "mscale": 1.0,
        "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096, "type": "yarn"},
        "rope_theta": 10000, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid",
        "topk_group": 4, "topk_method": "noaux_tc", "v_head_dim": 128, "vocab_size": 129280"""
    + FP8,
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_config_of_full_size(name, tmp_path):
    common = {"hidden_act": "silu", "torch_dtype": "bfloat16", "eos_token_id": 2}
    ours = config_of(tmp_path, common | json.loads(f"{{{PUBLISHED[name]}}}"))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert ours == config_of(tmp_path, as_transformers_reads(tmp_path))
    with torch.device("meta"):
        theirs = transformers.AutoModel.from_config(config)
    assert_same_rotary(ours, type(theirs.rotary_emb)(config))
    attention = [layer.self_attn for layer in theirs.layers]
    assert ours.attention_scale == pytest.approx(attention[0].scaling)
    assert list(ours.windows) == [getattr(x, "sliding_window", 0) or 0 for x in attention]
    dense = {n for n, layer in enumerate(theirs.layers) if not hasattr(layer.mlp, "experts")}
    assert (ours.dense_layers, ours.generation_refusal) == (dense, None)
