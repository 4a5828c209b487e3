import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxaclnn.models import ModelError

WORDS = ["?", "<s>", "the", "cat", "sat", "on", "a", "mat", "and", "café", "."]
CONFIG = {
    "model_type": "granitemoe",
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "attention_multiplier": 0.3,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 2.0,
    "rms_norm_eps": 1e-2,
    "rope_parameters": {"rope_theta": 50.0, "rope_type": "default"},
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
}
LAYER_SHAPES = {
    "input_layernorm": (32,),
    "post_attention_layernorm": (32,),
    "self_attn.q_proj": (32, 32),
    "self_attn.k_proj": (16, 32),
    "self_attn.v_proj": (16, 32),
    "self_attn.o_proj": (32, 32),
    "block_sparse_moe.router.layer": (5, 32),
    "block_sparse_moe.input_linear": (5, 48, 32),
    "block_sparse_moe.output_linear": (5, 32, 24),
}
# It would add a first token and cut long texts, if the demo let it.
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
    "pre_tokenizer": {"type": "Whitespace"},
    "post_processor": {"type": "BertProcessing", "sep": ["<s>", 1], "cls": ["<s>", 1]},
    "model": {"type": "WordLevel", "vocab": {w: i for i, w in enumerate(WORDS)}, "unk_token": "?"},
}


@pytest.fixture
def tensors(rng):
    shapes = {"model.embed_tokens": (11, 32), "lm_head": (11, 32), "model.norm": (32,)}
    shapes |= {f"model.layers.{n}.{k}": shape for n in (0, 1) for k, shape in LAYER_SHAPES.items()}
    return {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.2, shape).astype(jnp.bfloat16)
        for name, shape in shapes.items()
    }


@pytest.fixture
def folder(tmp_path, tensors):
    """A small checkpoint in Hugging Face's format, in two shards."""
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    for shard in (0, 1):
        part = dict(list(tensors.items())[shard::2])
        save_file(part, folder / f"model-0000{shard + 1}-of-00002.safetensors")
    return folder


@pytest.fixture
def float64_logits(tensors):
    """Granite MoE in NumPy, for one list of tokens."""

    def weight(name):
        return tensors[f"{name}.weight"].astype(np.float64)

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-2) * weight(name)

    def softmax(x):
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    def rotate(x):
        turn = np.exp(1j * np.arange(len(x))[:, None, None] / 50 ** (np.arange(4) / 4))
        turned = (x[..., :4] + 1j * x[..., 4:]) * turn
        return np.concatenate([turned.real, turned.imag], -1)

    def logits_of(ids):
        x, count = 3 * weight("model.embed_tokens")[ids], len(ids)
        for at in ("model.layers.0", "model.layers.1"):
            h = norm(x, f"{at}.input_layernorm")
            q, k, v = (
                (h @ weight(f"{at}.self_attn.{p}_proj").T).reshape(count, -1, 8) for p in "qkv"
            )
            scores = 0.3 * np.einsum("ind,jnd->nij", rotate(q), rotate(k).repeat(2, 1))
            seen = softmax(np.where(np.tri(count), scores, -np.inf))
            mixed = np.einsum("nij,jnd->ind", seen, v.repeat(2, 1)).reshape(count, -1)
            x += 0.7 * mixed @ weight(f"{at}.self_attn.o_proj").T
            moe = f"{at}.block_sparse_moe"
            for t, h in enumerate(norm(x, f"{at}.post_attention_layernorm")):
                logits = weight(f"{moe}.router.layer") @ h
                best = np.argsort(logits)[-2:]
                for expert, share in zip(best, softmax(logits[best]), strict=True):
                    gate, up = np.split(weight(f"{moe}.input_linear")[expert] @ h, 2)
                    hidden = gate / (1 + np.exp(-gate)) * up
                    x[t] += 0.7 * share * weight(f"{moe}.output_linear")[expert] @ hidden
        return norm(x, "model.norm") @ weight("lm_head").T / 2

    return logits_of


@pytest.fixture
def float64_losses(float64_logits):
    """For one sentence of `WORDS`."""

    def losses(sentence):
        ids = [WORDS.index(word) for word in sentence.split()]
        logits = float64_logits(ids)[:-1]
        return np.log(np.exp(logits).sum(1)) - logits[range(len(logits)), ids[1:]]

    return losses


def assert_refused(cause, function, *arguments, **options):
    with pytest.raises(ModelError) as raised:
        function(*arguments, **options)
    assert cause in str(raised.value) and "\n" not in str(raised.value)
