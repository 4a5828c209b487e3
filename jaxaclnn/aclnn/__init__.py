"""CANN's operators with its own arguments, in snake case, and its own conventions."""

from jaxaclnn.aclnn.attention import (
    AttentionGradients,
    AttentionScore,
    flash_attention_unpadding_score_grad_v2,
    flash_attention_varlen_score_v2,
)
from jaxaclnn.aclnn.exchange import TokenWindow, ffn_to_attention
from jaxaclnn.aclnn.grouped_matmul import compensation_bias, grouped_matmul_finalize_routing
from jaxaclnn.aclnn.mx_matmul import paired_scales, quant_batch_matmul_inplace_add
from jaxaclnn.vendor.encodings import compressed_bias, pack_drop_mask, prefix_mask, triangle_mask
from jaxaclnn.vendor.scale_words import decode_scale, encode_scale
from jaxaclnn.vendor.statistics import statistics_to_token_major, statistics_to_vendor_order

__all__ = [
    "AttentionGradients",
    "AttentionScore",
    "TokenWindow",
    "compensation_bias",
    "compressed_bias",
    "decode_scale",
    "encode_scale",
    "ffn_to_attention",
    "flash_attention_unpadding_score_grad_v2",
    "flash_attention_varlen_score_v2",
    "grouped_matmul_finalize_routing",
    "pack_drop_mask",
    "paired_scales",
    "prefix_mask",
    "quant_batch_matmul_inplace_add",
    "statistics_to_token_major",
    "statistics_to_vendor_order",
    "triangle_mask",
]
