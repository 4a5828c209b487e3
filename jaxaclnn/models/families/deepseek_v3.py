"""DeepSeek-V3: latent attention, dense first layers, shared experts, and a router by groups."""

from typing import Any

from jaxaclnn.models import rotary
from jaxaclnn.models.model import Config, Latent, Router
from jaxaclnn.models.settings import Family, Settings


def _config(settings: Settings, common: dict[str, Any]) -> Config:
    settings.only("sliding_window", None)
    # transformers ignores these, where DeepSeek's own code would run another model.
    settings.only("scoring_func", "sigmoid", None)
    settings.only("topk_method", "noaux_tc", None)
    settings.only("moe_layer_freq", 1, None)
    settings.only("num_key_value_heads", common["heads"], None)
    latent = Latent(
        settings.size("kv_lora_rank"),
        settings.size_or("q_lora_rank", 0),
        settings.size("qk_rope_head_dim"),
        settings.size("v_head_dim"),
    )
    head_size = settings.size("qk_nope_head_dim") + latent.rotated_size
    turning = rotary.read(settings, latent.rotated_size)
    common |= {
        "head_size": head_size,
        "attention_scale": head_size**-0.5 * rotary.gain_of_all_features(settings) ** 2,
        "rotary": turning._replace(interleaved=settings.flag("rope_interleave")),
    }
    dense = min(settings.size("first_k_dense_replace", least=0), len(common["windows"]))
    expert_size = settings.size("moe_intermediate_size")
    return Config(
        **common,
        latent=latent,
        experts=settings.count_of_experts("num_local_experts", "n_routed_experts"),
        expert_size=expert_size,
        router=Router(
            settings.size("num_experts_per_tok"),
            "sigmoid",
            settings.flag("norm_topk_prob"),
            settings.size("n_group"),
            settings.size("topk_group"),
            settings.number("routed_scaling_factor"),
        ),
        dense_layers=frozenset(range(dense)),
        dense_size=settings.size("intermediate_size"),
        shared_size=expert_size * settings.size("n_shared_experts", least=0),
    )


FAMILY = Family(
    {
        "q_lora_rank": 1536,
        "rope_interleave": True,
        "norm_topk_prob": True,
        "num_key_value_heads": 128,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "num_nextn_predict_layers": 1,
        "max_position_embeddings": 4096,
    },
    _config,
)
