"""CANN's operators with its own arguments, in snake case, and its own conventions."""

from jaxaclnn.aclnn.attention import (
    AttentionGradients,
    AttentionScore,
    flash_attention_unpadding_score_grad_v2,
    flash_attention_varlen_score_v2,
)
from jaxaclnn.vendor.encodings import compressed_bias, pack_drop_mask, prefix_mask, triangle_mask
from jaxaclnn.vendor.statistics import statistics_to_token_major, statistics_to_vendor_order

__all__ = [
    "AttentionGradients",
    "AttentionScore",
    "compressed_bias",
    "flash_attention_unpadding_score_grad_v2",
    "flash_attention_varlen_score_v2",
    "pack_drop_mask",
    "prefix_mask",
    "statistics_to_token_major",
    "statistics_to_vendor_order",
    "triangle_mask",
]
