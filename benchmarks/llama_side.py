"""llama.cpp's side of `generation.py`. It runs in an interpreter of its own, without jax."""

import json
import os
import resource
import sys
import time
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401 (without it NumPy cannot hold a bfloat16 tensor)
import numpy as np
from safetensors import safe_open

Q4, Q8, F32 = (gguf.GGMLQuantizationType[name] for name in ("Q4_0", "Q8_0", "F32"))
SETTINGS = {  # GGUFWriter.add_<name>, and the entry of config.json that it takes
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "layer_norm_rms_eps": "rms_norm_eps",
    "rope_freq_base": "rope_theta",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention_scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
TENSORS = {  # the end of a checkpoint's name: llama.cpp's names for its equal parts, and their type
    "embed_tokens": (["token_embd"], Q8),
    "lm_head": (["output"], Q8),
    "norm": (["output_norm"], F32),
    "input_layernorm": (["attn_norm"], F32),
    "post_attention_layernorm": (["ffn_norm"], F32),
    **{f"{x}_proj": ([f"attn_{x}"], Q8) for x in "qkv"},
    "o_proj": (["attn_output"], Q8),
    "layer": (["ffn_gate_inp"], F32),
    "input_linear": (["ffn_gate_exps", "ffn_up_exps"], Q4),
    "output_linear": (["ffn_down_exps"], Q4),
}
_model = None
_conversations: dict[bool, "_Conversation"] = {}


def convert(folder: str, config: dict, path: str) -> None:
    """Writes the checkpoint as GGUF, with no tokenizer."""
    writer = gguf.GGUFWriter(path, "granitemoe")
    writer.add_tokenizer_model("none")
    for setting, entry in SETTINGS.items():
        getattr(writer, f"add_{setting}")(config[entry])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for shard in Path(folder).glob("model*.safetensors"):
        with safe_open(shard, "numpy") as file:
            for name in file.keys():  # noqa: SIM118
                words, values = name.split("."), file.get_tensor(name).astype(np.float32)
                if words[-2] in ("q_proj", "k_proj"):  # its rotation pairs neighbouring features
                    rows = np.arange(len(values)).reshape(-1, 2, half)
                    values = values[rows.swapaxes(1, 2).ravel()]
                prefix = f"blk.{words[2]}." if words[1] == "layers" else ""
                names, kind = TENSORS[words[-2]]
                parts = np.split(values, len(names), 1) if len(names) > 1 else [values]
                for own, part in zip(names, parts, strict=True):
                    packed = gguf.quantize(np.ascontiguousarray(part), kind)
                    writer.add_tensor(f"{prefix}{own}.weight", packed, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load(path: str) -> None:
    global _model
    llama_cpp.llama_backend_init()
    defaults = llama_cpp.llama_model_default_params()
    _model = llama_cpp.llama_model_load_from_file(path.encode(), defaults)


class _Conversation:
    """Some texts of equal length, and a context that has read the start of each."""

    def __init__(self, texts: list[list[int]], flash: bool) -> None:
        options = llama_cpp.llama_context_default_params()
        options.n_threads = options.n_threads_batch = os.cpu_count()
        options.n_seq_max, options.n_ctx = len(texts), sum(map(len, texts))
        options.n_batch, options.flash_attn_type = options.n_ctx, flash
        self.context = llama_cpp.llama_init_from_model(_model, options)
        self.batch = llama_cpp.llama_batch_init(options.n_ctx, 0, 1)
        self.texts, self.start = texts, 0

    def read(self, tokens: int) -> float:
        """The seconds for so many more of each text."""
        batch, stop = self.batch, self.start + tokens
        rows = [(number, i) for number in range(len(self.texts)) for i in range(self.start, stop)]
        batch.n_tokens, self.start = len(rows), stop
        for row, (number, i) in enumerate(rows):
            batch.token[row], batch.pos[row] = self.texts[number][i], i
            batch.n_seq_id[row], batch.seq_id[row][0], batch.logits[row] = 1, number, i == stop - 1
        began = time.perf_counter()
        if status := llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        llama_cpp.llama_synchronize(self.context)
        return time.perf_counter() - began

    def close(self) -> None:
        llama_cpp.llama_batch_free(self.batch)
        llama_cpp.llama_free(self.context)


def begin(texts: list[list[int]], prompt: int, flash: bool) -> float:
    """The seconds for the first `prompt` tokens of all `texts`. Each setting has one context."""
    if flash in _conversations:
        _conversations[flash].close()
    _conversations[flash] = _Conversation(texts, flash)
    return _conversations[flash].read(prompt)


def steps(count: int, flash: bool) -> list[float]:
    """The seconds for each of the next tokens."""
    return [_conversations[flash].read(1) for _ in range(count)]


def facts() -> dict:
    unit = 1 if sys.platform == "darwin" else 1024
    size, weights = llama_cpp.llama_model_size(_model), llama_cpp.llama_model_n_params(_model)
    return {
        "version": llama_cpp.__version__,
        "bits_per_weight": 8 * size / weights,
        "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit,
    }


if __name__ == "__main__":
    _quiet = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(_quiet, None)
    for request in sys.stdin:
        name, arguments = json.loads(request)
        print(json.dumps(globals()[name](**arguments)), flush=True)
