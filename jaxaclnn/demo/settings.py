"""A checkpoint's config.json and generation_config.json, read as transformers reads them."""

import dataclasses
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from jaxaclnn.demo import OTHER_MODEL, DemoError, text
from jaxaclnn.demo.model import Config

CONFIG, GENERATION = "config.json", "generation_config.json"

# What changes transformers' model and is not in the demo's, with the values that change nothing.
_ARCHITECTURE: dict[str, tuple[Any, ...]] = {
    "model_type": ("granitemoe",),
    "hidden_act": ("silu", "swish", None),
    "attention_bias": (False, None),
    "is_causal": (True, None),
    "rope_type": ("default",),
    "sliding_window": (None,),
    "attention_chunk_size": (None,),
    "kv_sharing_modes": (None,),
    "per_layer_config": (None, {}),
    "quantization_config": (None, {}),
    "transformers_weights": (None,),
    "configuration_files": (None,),
}
# The same for its choice of a token. The command line decides the sampling and the length.
_DECODING: dict[str, Any] = {
    "num_beams": 1,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "penalty_alpha": 0,
    "token_healing": False,
    "bad_words_ids": [],
    "force_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "stop_strings": [],
    "sequence_bias": [],
    "constraints": [],
    "dola_layers": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
}


class Settings(NamedTuple):
    config: Config
    tied: bool  # the embedding and the output head stand in for each other


def read(name: str, folder: Path) -> Settings:
    path = folder / CONFIG
    if not os.path.isfile(path):
        raise DemoError(f"{name} has no readable {CONFIG}: {OTHER_MODEL}")
    stored = text.read_json(path)
    stored |= _rope(path, stored)
    for setting, supported in _ARCHITECTURE.items():
        _require(name, setting, stored.get(setting), supported)
    config = _config(path, stored)
    _require(name, "head_dim", stored.get("head_dim"), (config.head_size, None))
    kinds = stored.get("layer_types") or []
    for kind in kinds if isinstance(kinds, list) else [kinds]:
        _require(name, "layer_types", kind, ("full_attention", "attention"))
    if not isinstance(tied := stored.get("tie_word_embeddings", False), bool):
        raise _invalid(path, "tie_word_embeddings")
    return Settings(config, tied)


def end_tokens(folder: Path) -> frozenset[int]:
    """Those that end a completion. It refuses other rules of decoding, as the demo has none."""
    path = folder / (GENERATION if (folder / GENERATION).exists() else CONFIG)
    stored = text.read_json(path)
    for setting, neutral in _DECODING.items():
        if stored.get(setting) not in (None, neutral):
            raise DemoError(
                f"{path} sets {setting}, which the demo cannot apply: remove it to generate without"
            )
    ends = stored.get("eos_token_id")
    ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
    if any(type(token) is not int for token in ends):
        raise _invalid(path, "eos_token_id")
    return frozenset(ends)


def _rope(path: Path, stored: dict[str, Any]) -> dict[str, Any]:
    """The older `rope_scaling` takes the place of all of `rope_parameters`, its theta too."""
    setting = "rope_scaling" if stored.get("rope_scaling") else "rope_parameters"
    if not isinstance(rope := stored.get(setting) or {}, dict):
        raise _invalid(path, setting)
    theta = {"rope_theta": rope["rope_theta"]} if "rope_theta" in rope else {}
    return {"rope_type": rope.get("rope_type", rope.get("type", "default")), **theta}


def _config(path: Path, stored: dict[str, Any]) -> Config:
    if stored.get("num_key_value_heads") is None:
        stored = stored | {"num_key_value_heads": stored.get("num_attention_heads")}
    values: dict[str, Any] = {}
    for field in dataclasses.fields(Config):
        value = stored.get(field.name, field.default)
        kinds = (int,) if field.type is int else (int, float)
        if type(value) not in kinds or not 0 < value < sys.float_info.max:
            raise _invalid(path, field.name)
        values[field.name] = value if field.type is int else float(value)  # JAX's ints are short
    config = Config(**values)
    heads = config.num_attention_heads
    for holds, fault in (
        (
            config.num_experts_per_tok <= config.num_local_experts,
            "more experts a token than in all",
        ),
        (heads % config.num_key_value_heads == 0, "key heads that do not divide the heads"),
        (config.hidden_size % (2 * heads) == 0, "a hidden_size that gives no even head size"),
    ):
        if not holds:
            raise DemoError(f"{path} has {fault}: fetch the checkpoint again")
    return config


def _require(name: str, setting: str, value: Any, supported: tuple[Any, ...]) -> None:
    if value not in supported:
        shown = setting if isinstance(value, dict | list) else f"{setting} {value!r}"
        raise DemoError(f"{name} has {shown}, which the demo cannot run: {OTHER_MODEL}")


def _invalid(path: Path, setting: str) -> DemoError:
    return DemoError(f"{path} has no valid {setting}: correct it, or fetch the checkpoint again")
