"""IBM's Granite MoE: four multipliers, and each layer's experts in two tensors."""

from typing import Any

from jaxaclnn.models.model import Config, Router
from jaxaclnn.models.settings import Family, Settings


def _config(settings: Settings, common: dict[str, Any]) -> Config:
    settings.only("sliding_window", None)
    common["attention_scale"] = settings.number("attention_multiplier")
    return Config(
        **common,
        experts=settings.size("num_local_experts"),
        expert_size=settings.size("intermediate_size"),
        router=Router(settings.size("num_experts_per_tok")),
        embedding_multiplier=settings.number("embedding_multiplier"),
        residual_multiplier=settings.number("residual_multiplier"),
        logits_divisor=settings.number("logits_scaling"),
    )


_MULTIPLIERS = "attention_multiplier", "embedding_multiplier", "residual_multiplier"
FAMILY = Family(
    dict.fromkeys((*_MULTIPLIERS, "logits_scaling"), 1.0)
    | {"num_experts_per_tok": 2, "max_position_embeddings": 2048},
    _config,
    router=("block_sparse_moe.router", "block_sparse_moe.router.layer"),
    up=("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.input_linear"),
    down=("block_sparse_moe.experts.down_proj", "block_sparse_moe.output_linear"),
    each_expert=(),
)
