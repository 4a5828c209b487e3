"""Four fused LLM operators from Huawei's CANN toolkit, as pure JAX functions."""

from jaxaclnn import _interrupts, aclnn  # noqa: F401 (the first must precede jax)
from jaxaclnn.attention.ampere.tiles import AmpereAttentionTiles
from jaxaclnn.attention.api import varlen_attention
from jaxaclnn.attention.hopper.tiles import GpuAttentionTiles
from jaxaclnn.attention.merge import merge_attention
from jaxaclnn.attention.packing import (
    lengths_to_offsets,
    offsets_to_lengths,
    offsets_to_positions,
    offsets_to_segment_ids,
    pack,
    positions_to_offsets,
    segment_ids_to_offsets,
    unpack,
)
from jaxaclnn.attention.paged.api import paged_attention, write_pages
from jaxaclnn.attention.ring.api import ring_attention
from jaxaclnn.attention.tpu.tiles import TpuAttentionTiles
from jaxaclnn.attention.vjp import ATTENTION_RESIDUALS
from jaxaclnn.attention.xla.tiles import AttentionTiles
from jaxaclnn.dispatch.explanation import Choice, explain
from jaxaclnn.errors import AclnnError
from jaxaclnn.exchange.api import ExpertBatch, Window, attention_to_ffn, ffn_to_attention
from jaxaclnn.exchange.combine import combine_slots
from jaxaclnn.layers.activations import swiglu
from jaxaclnn.layers.adapters import dot_product_attention, flax_attention
from jaxaclnn.layers.experts import disaggregated_expert_layer, expert_layer
from jaxaclnn.layers.storage import from_arrays, to_arrays
from jaxaclnn.moe.ampere.tiles import AmpereGroupedMatmulTiles
from jaxaclnn.moe.api import grouped_matmul, grouped_matmul_finalize_routing
from jaxaclnn.moe.checkpoints.api import (
    from_awq,
    from_checkpoint,
    from_compressed_tensors,
    from_gptq,
    from_vllm_ascend,
)
from jaxaclnn.moe.hopper.tiles import GpuGroupedMatmulTiles
from jaxaclnn.moe.low_rank import LowRank
from jaxaclnn.moe.one_layer import OneLayer
from jaxaclnn.moe.quantizers import (
    quantize_fp8,
    quantize_int4,
    quantize_int8,
    quantize_int8_weights,
    quantize_mxfp4,
    quantize_nvfp4,
)
from jaxaclnn.moe.router import choose_experts
from jaxaclnn.moe.routing import Routing, gather_rows, route
from jaxaclnn.moe.tpu.tiles import TpuGroupedMatmulTiles
from jaxaclnn.moe.weights import Fp4Weights, Fp8Weights, Int4Weights, Int8Weights
from jaxaclnn.moe.xla.tiles import GroupedMatmulTiles
from jaxaclnn.mx.api import mx_matmul_add
from jaxaclnn.mx.format import MXArray, mx_dequantize, mx_quantize
from jaxaclnn.mx.hopper.tiles import GpuMXTiles
from jaxaclnn.mx.linear import mx_linear
from jaxaclnn.mx.tpu.tiles import TpuMXTiles

__version__ = "0.1.0"
__all__ = [
    "ATTENTION_RESIDUALS",
    "AclnnError",
    "AmpereAttentionTiles",
    "AmpereGroupedMatmulTiles",
    "AttentionTiles",
    "Choice",
    "ExpertBatch",
    "Fp4Weights",
    "Fp8Weights",
    "GpuAttentionTiles",
    "GpuGroupedMatmulTiles",
    "GpuMXTiles",
    "GroupedMatmulTiles",
    "Int4Weights",
    "Int8Weights",
    "LowRank",
    "MXArray",
    "OneLayer",
    "Routing",
    "TpuAttentionTiles",
    "TpuGroupedMatmulTiles",
    "TpuMXTiles",
    "Window",
    "aclnn",
    "attention_to_ffn",
    "choose_experts",
    "combine_slots",
    "disaggregated_expert_layer",
    "dot_product_attention",
    "expert_layer",
    "explain",
    "ffn_to_attention",
    "flax_attention",
    "from_arrays",
    "from_awq",
    "from_checkpoint",
    "from_compressed_tensors",
    "from_gptq",
    "from_vllm_ascend",
    "gather_rows",
    "grouped_matmul",
    "grouped_matmul_finalize_routing",
    "lengths_to_offsets",
    "merge_attention",
    "mx_dequantize",
    "mx_linear",
    "mx_matmul_add",
    "mx_quantize",
    "offsets_to_lengths",
    "offsets_to_positions",
    "offsets_to_segment_ids",
    "pack",
    "paged_attention",
    "positions_to_offsets",
    "quantize_fp8",
    "quantize_int4",
    "quantize_int8",
    "quantize_int8_weights",
    "quantize_mxfp4",
    "quantize_nvfp4",
    "ring_attention",
    "route",
    "segment_ids_to_offsets",
    "swiglu",
    "to_arrays",
    "unpack",
    "varlen_attention",
    "write_pages",
]
