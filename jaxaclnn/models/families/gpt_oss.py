"""OpenAI's gpt-oss: sinks, a window in some layers, biases everywhere, and a clamped SwiGLU."""

from typing import Any

from jaxaclnn.models.model import Config, Router
from jaxaclnn.models.settings import Family, Settings


def _config(settings: Settings, common: dict[str, Any]) -> Config:
    layers = len(common["windows"])
    kinds = settings.get("layer_types") or (["sliding_attention", None] * layers)[:layers]
    settings.require(isinstance(kinds, list) and len(kinds) == layers, "layer_types")
    windows = [settings.size("sliding_window") if x == "sliding_attention" else 0 for x in kinds]
    common["windows"] = tuple(windows)
    return Config(
        **common,
        sinks=True,
        experts=settings.count_of_experts("num_experts", "num_local_experts"),
        expert_size=settings.size("intermediate_size"),
        router=Router(settings.size("num_experts_per_tok")),
        expert_bias=True,
        clamped_swiglu=(settings.number("swiglu_alpha"), settings.number("swiglu_limit")),
    )


_YARN = {"factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
FAMILY = Family(
    {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "attention_bias": True,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
        "rope_parameters": {"rope_type": "yarn"} | _YARN,
        "max_position_embeddings": 131_072,
    },
    _config,
    router=("mlp.router",),
    each_expert=(),
    inputs_first=True,
)
