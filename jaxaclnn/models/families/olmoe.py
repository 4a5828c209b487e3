"""Ai2's OLMoE: queries and keys are normalized across all heads, and may be clipped."""

from typing import Any

from jaxaclnn.models.model import Config, Router
from jaxaclnn.models.settings import Family, Settings


def _config(settings: Settings, common: dict[str, Any]) -> Config:
    settings.only("sliding_window", None)
    return Config(
        **common,
        qk_norm="all heads",
        qkv_limit=settings.number_or("clip_qkv", None),
        experts=settings.count_of_experts("num_local_experts", "num_experts"),
        expert_size=settings.size("intermediate_size"),
        router=Router(
            settings.size("num_experts_per_tok"), normalize=settings.flag("norm_topk_prob")
        ),
    )


FAMILY = Family(
    {"num_experts_per_tok": 8, "rms_norm_eps": 1e-5, "max_position_embeddings": 4096}, _config
)
