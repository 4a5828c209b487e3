"""Alibaba's Qwen3-MoE: each head's query and key is normalized, and any layer may be dense."""

from typing import Any

from jaxaclnn.models.model import Config, Router
from jaxaclnn.models.settings import Family, Settings


def _config(settings: Settings, common: dict[str, Any]) -> Config:
    layers, step = range(len(common["windows"])), settings.size("decoder_sparse_step")
    window = settings.size_or("sliding_window", 0) if settings.flag("use_sliding_window") else 0
    common["windows"] = (window,) * len(layers)
    return Config(
        **common,
        qk_norm="each head",
        experts=settings.count_of_experts("num_local_experts", "num_experts"),
        expert_size=settings.size("moe_intermediate_size"),
        router=Router(
            settings.size("num_experts_per_tok"), normalize=settings.flag("norm_topk_prob")
        ),
        dense_layers=settings.integers("mlp_only_layers") | {n for n in layers if (n + 1) % step},
        dense_size=settings.size("intermediate_size"),
    )


FAMILY = Family(
    {
        "num_key_value_heads": 4,
        "num_experts_per_tok": 8,
        "decoder_sparse_step": 1,
        "sliding_window": 4096,
        "max_position_embeddings": 32_768,
    },
    _config,
)
