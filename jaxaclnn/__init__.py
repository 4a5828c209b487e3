"""Four fused LLM operators from Huawei's CANN toolkit, as pure JAX functions."""

from jaxaclnn.attention.api import varlen_attention
from jaxaclnn.attention.tiles import AttentionTiles
from jaxaclnn.attention.vjp import ATTENTION_RESIDUALS
from jaxaclnn.dispatch import Choice, explain
from jaxaclnn.errors import AclnnError
from jaxaclnn.exchange.api import ExpertBatch, Window, attention_to_ffn, ffn_to_attention
from jaxaclnn.exchange.combine import combine_slots
from jaxaclnn.layers.experts import disaggregated_expert_layer, expert_layer, swiglu
from jaxaclnn.moe.api import grouped_matmul, grouped_matmul_finalize_routing
from jaxaclnn.moe.routing import Routing, gather_rows, route
from jaxaclnn.moe.tiles import GroupedMatmulTiles
from jaxaclnn.moe.weights import Int4Weights, Int8Weights, quantize_int4, quantize_int8
from jaxaclnn.mx.api import mx_matmul_add
from jaxaclnn.mx.format import MXArray, mx_dequantize, mx_quantize
from jaxaclnn.mx.linear import mx_linear

__all__ = [
    "ATTENTION_RESIDUALS",
    "AclnnError",
    "AttentionTiles",
    "Choice",
    "ExpertBatch",
    "GroupedMatmulTiles",
    "Int4Weights",
    "Int8Weights",
    "MXArray",
    "Routing",
    "Window",
    "attention_to_ffn",
    "combine_slots",
    "disaggregated_expert_layer",
    "expert_layer",
    "explain",
    "ffn_to_attention",
    "gather_rows",
    "grouped_matmul",
    "grouped_matmul_finalize_routing",
    "mx_dequantize",
    "mx_linear",
    "mx_matmul_add",
    "mx_quantize",
    "quantize_int4",
    "quantize_int8",
    "route",
    "swiglu",
    "varlen_attention",
]
