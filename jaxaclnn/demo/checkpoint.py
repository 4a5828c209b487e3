"""Loads a Granite MoE checkpoint in Hugging Face's format, from the hub or from a folder."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from tokenizers import Tokenizer
from tqdm import tqdm

from jaxaclnn.demo import OTHER_MODEL, DemoError, hub, memory, settings, tensors, text
from jaxaclnn.demo.model import Config, Layer, Params
from jaxaclnn.demo.tensors import Stored

_TOKENIZER, _ADAPTER = "tokenizer.json", "adapter_config.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
# transformers 5 has its own names for these, and can save under either.
_ALIASES = {
    "moe.router.layer.weight": "moe.router.weight",
    "moe.input_linear.weight": "moe.experts.gate_up_proj",
    "moe.output_linear.weight": "moe.experts.down_proj",
}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Config
    tied: bool  # the embedding and the output head stand in for each other

    @property
    def end_tokens(self) -> frozenset[int]:
        return settings.end_tokens(self.folder)


def find(name: str) -> Checkpoint:
    """The checkpoint in folder `name`, or else the hub's, downloaded if its architecture fits."""
    folder = Path(os.path.expanduser(name))
    if not os.path.isdir(folder):
        if os.path.exists(folder) or folder.is_absolute() or name.startswith((".", "~")):
            raise DemoError(f"{name} is not a folder: {OTHER_MODEL}")
        folder = _download(name)
    if (folder / _ADAPTER).exists():
        raise DemoError(
            f"{name} has an adapter, which the demo cannot apply: merge it into the weights "
            f"with PEFT's merge_and_unload, or remove {_ADAPTER} to do without"
        )
    found = Checkpoint(folder, *settings.read(name, folder))
    if not tensors.files(folder):
        raise tensors.none_among(name, (path.name for path in folder.iterdir()))
    return found


def tokenizer(checkpoint: Checkpoint) -> text.Tokenizer:
    """It adds no special tokens, and leaves them out of the text."""
    path = checkpoint.folder / _TOKENIZER

    @contextlib.contextmanager
    def failures() -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in its Rust has no narrower type
            raise text.damaged(path, error) from None

    with failures():
        loaded: Any = Tokenizer.from_file(str(path))
        if hasattr(loaded, "compile"):  # since tokenizers 1.0
            loaded.padding = loaded.truncation = None
            loaded = loaded.compile()
        else:
            loaded.no_padding()
            loaded.no_truncation()

    @failures()
    def encode(words: str) -> list[int]:
        return loaded.encode(words, add_special_tokens=False).ids

    return text.Tokenizer(encode, failures()(loaded.decode))


def load(checkpoint: Checkpoint) -> Params:
    """Experts keep their stored type, which the matmul widens exactly; the rest is float32."""
    paths = tensors.files(checkpoint.folder)
    stored = _matched(checkpoint, tensors.headers(paths))
    needed = sum(path.stat().st_size for path in paths)
    memory.require_room(needed, "the weights take", "use a smaller model")

    def dense(name: str) -> jax.Array:
        return jnp.asarray(stored[name].read(), jnp.float32)

    def layer(number: int) -> Layer:
        at = f"model.layers.{number}"
        attention, moe = f"{at}.self_attn", f"{at}.block_sparse_moe"
        return Layer(
            attention_norm=dense(f"{at}.input_layernorm.weight"),
            qkv=jnp.concatenate([dense(f"{attention}.{x}_proj.weight") for x in "qkv"]).T,
            out=dense(f"{attention}.o_proj.weight").T,
            expert_norm=dense(f"{at}.post_attention_layernorm.weight"),
            router=dense(f"{moe}.router.layer.weight").T,
            up=stored[f"{moe}.input_linear.weight"].read().mT,
            down=stored[f"{moe}.output_linear.weight"].read().mT,
        )

    embedding = dense(_EMBEDDING)
    head = None if stored[_HEAD] is stored[_EMBEDDING] else dense(_HEAD)
    if head is not None and jnp.array_equal(head, embedding):
        head = None  # one that differs counts, tied or not, as in transformers
    with tqdm(range(checkpoint.config.num_hidden_layers), "loading", unit="layer") as numbers:
        layers = [jax.block_until_ready(layer(number)) for number in numbers]
    return Params(embedding, layers, dense("model.norm.weight"), head)


def _download(name: str) -> Path:
    settings.read(name, hub.file(name, settings.CONFIG).parent)
    small = [settings.CONFIG, settings.GENERATION, _TOKENIZER, _ADAPTER, tensors.INDEX]
    folder = hub.folder(name, [*small, tensors.FILES])
    # Asking for what is absent shows whether the hub lacks it, or only the cache.
    if not (weights := tensors.files(folder)):
        raise tensors.none_among(name, hub.file_names(name))
    for path in [*weights, folder / _TOKENIZER]:
        if not path.exists():
            hub.file(name, path.name)
    return folder


def _matched(checkpoint: Checkpoint, stored: dict[str, Stored]) -> dict[str, Stored]:
    """Each of the model's tensors. Any other would belong to a model that this one is not."""
    _require_all_layers(stored, checkpoint.config)
    aliases = _ALIASES | ({_EMBEDDING: _HEAD, _HEAD: _EMBEDDING} if checkpoint.tied else {})
    matched = {}
    for name, shape in _shapes(checkpoint.config):
        others = (name.replace(old, new) for old, new in aliases.items())
        tensor = next((stored[x] for x in (name, *others) if x in stored), None)
        if tensor is None:
            advice = "fetch them all again"
            if name == _HEAD:
                advice += ", or set tie_word_embeddings if the embedding is the head"
            raise DemoError(f"no safetensors file in {checkpoint.folder} has {name}: {advice}")
        tensor.require_floats()
        if tensor.shape != shape:
            raise DemoError(f"{name} is {tensor.shape}, not config.json's {shape}: {OTHER_MODEL}")
        matched[name] = tensor
    for tensor in sorted(set(stored.values()) - set(matched.values())):
        if not tensor.name.endswith("rotary_emb.inv_freq"):  # which follows from rope_theta
            raise DemoError(
                f"{tensor.path} has {tensor.name}, which the model has no use for: {OTHER_MODEL}"
            )
    return matched


def _shapes(config: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, inner, experts = config.hidden_size, config.intermediate_size, config.num_local_experts
    key_width = config.num_key_value_heads * config.head_size
    in_layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (key_width, hidden),
        "self_attn.v_proj": (key_width, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "block_sparse_moe.router.layer": (experts, hidden),
        "block_sparse_moe.input_linear": (experts, 2 * inner, hidden),
        "block_sparse_moe.output_linear": (experts, hidden, inner),
    }
    yield _EMBEDDING, (config.vocab_size, hidden)
    for number in range(config.num_hidden_layers):
        yield from ((f"model.layers.{number}.{x}.weight", shape) for x, shape in in_layer.items())
    yield "model.norm.weight", (hidden,)
    yield _HEAD, (config.vocab_size, hidden)


def _require_all_layers(stored: dict[str, Stored], config: Config) -> None:
    numbers = (re.match(r"model\.layers\.(\d+)\.", name) for name in stored)
    count = max((int(found[1]) + 1 for found in numbers if found), default=0)
    if count > config.num_hidden_layers:
        raise DemoError(
            f"the weights have {count} layers and config.json has {config.num_hidden_layers}: "
            "fetch the checkpoint again"
        )
