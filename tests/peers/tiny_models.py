"""Tiny random models of each family from transformers, with odd sizes and unusual settings."""

import numpy as np
import torch
import transformers

SIZES = {"vocab_size": 53, "hidden_size": 36, "intermediate_size": 22, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "num_experts_per_tok": 3}
SIZES |= {"rms_norm_eps": 0.01, "max_position_embeddings": 96, "eos_token_id": None}
PLAIN = {"rope_type": "default", "rope_theta": 300.0}
YARN = {"rope_type": "yarn", "rope_theta": 90.0, "factor": 4.0, "beta_fast": 3.0, "beta_slow": 0.5}
YARN |= {"original_max_position_embeddings": 24}
DEEPSEEK = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
DEEPSEEK |= {"moe_intermediate_size": 10, "n_shared_experts": 2, "first_k_dense_replace": 1}
DEEPSEEK |= {"kv_lora_rank": 14, "qk_rope_head_dim": 6, "qk_nope_head_dim": 5, "v_head_dim": 7}
DEEPSEEK |= {"num_key_value_heads": 6}
SETTINGS = {
    "granitemoe": {
        "num_local_experts": 5,
        "attention_multiplier": 0.3,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.7,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
        "attention_bias": True,
    },
    "mixtral": {"num_local_experts": 5, "sliding_window": 7, "head_dim": 10},
    "olmoe": {"num_experts": 7, "clip_qkv": 0.9, "attention_bias": True},
    "qwen3_moe": {
        "num_hidden_layers": 6,
        "num_experts": 7,
        "moe_intermediate_size": 10,
        "head_dim": 10,
        "norm_topk_prob": True,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [5],
        "use_sliding_window": True,
        "sliding_window": 9,
        "rope_parameters": YARN | {"attention_factor": 1.2},
    },
    "gpt_oss": {
        "num_hidden_layers": 4,
        "num_local_experts": 5,
        "head_dim": 10,
        "sliding_window": 5,
        "swiglu_limit": 0.8,
        "swiglu_alpha": 1.4,
        "rope_parameters": YARN | {"truncate": False},
    },
    "deepseek_v3": DEEPSEEK
    | {
        "q_lora_rank": 11,
        "attention_bias": True,
        "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
    },
    "deepseek_v3 with whole queries": DEEPSEEK
    | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
}


def network(name, **changes):
    """Every vector is random too, or a norm or a bias could go unread."""
    settings = SIZES | {"rope_parameters": dict(PLAIN)} | SETTINGS[name] | changes
    config = transformers.AutoConfig.for_model(name.split()[0], **settings)
    torch.manual_seed(0)
    made = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    for key, tensor in made.state_dict().items():
        tensor.normal_("norm" in key, 0.2)
    return made.eval()


@torch.no_grad()
def logits(made, sequences):
    return np.concatenate([made(torch.tensor([x])).logits[0] for x in sequences])


def greedy(made, prompt, count):
    tokens = made.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return tokens[0, len(prompt) :].tolist()


def packed(sequences):
    return np.concatenate(sequences), np.cumsum([0, *map(len, sequences)])
