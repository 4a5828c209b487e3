"""Mistral's Mixtral: one window for all layers, or none."""

from typing import Any

from jaxaclnn.models.model import Config, Router
from jaxaclnn.models.settings import Family, Settings


def _config(settings: Settings, common: dict[str, Any]) -> Config:
    common["attention_bias"] = False
    common["windows"] = (settings.size_or("sliding_window", 0),) * len(common["windows"])
    return Config(
        **common,
        experts=settings.count_of_experts("num_experts", "num_local_experts"),
        expert_size=settings.size("intermediate_size"),
        router=Router(settings.size("num_experts_per_tok")),
    )


FAMILY = Family(
    {
        "num_key_value_heads": 8,
        "num_experts_per_tok": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "max_position_embeddings": 131_072,
    },
    _config,
    router=("mlp.gate", "block_sparse_moe.gate"),
    each_expert=tuple(f"block_sparse_moe.experts.{{}}.{x}" for x in ("w1", "w3", "w2")),
)
