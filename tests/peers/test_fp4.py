"""MXFP4 and NVFP4, read and quantized, against transformers and torchao."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

import jaxaclnn
from tests import manual
from tests.peers.makers import assert_read_as, torch_weights
from tests.support import assert_close, assert_same_bits

FP4 = torch.float4_e2m1fn_x2


def gpt_oss_tensors(rng, n, k, codes):
    blocks = rng.integers(0, 256, (4, n, k // 32, 16), "u1")
    return torch.from_numpy(blocks), torch.from_numpy(rng.integers(*codes, blocks.shape[:3], "u1"))


def test_gpt_oss_blocks(rng):
    blocks, scales = gpt_oss_tensors(rng, 19, 96, codes=(2, 253))  # all normal in float32
    wanted = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    experts = ({"blocks": x, "scales": y} for x, y in zip(blocks, scales, strict=True))
    assert_read_as(experts, transformers.Mxfp4Config(), wanted)


def test_the_manuals_gpt_oss_layer_equals_transformers(rng):
    recipes = {}
    layers, readers = (
        manual.examples(manual.ROOT / f"docs/{x}.md") for x in ("recipes", "weights")
    )
    exec("\n".join([*layers, *(x for x in readers if "def gpt_oss_weights" in x)]), recipes)
    config = transformers.GptOssConfig(hidden_size=96, intermediate_size=32, num_local_experts=4)
    config._experts_implementation = "eager"
    theirs, ours = GptOssExperts(config).requires_grad_(False), []
    for name, n, k in (("gate_up_proj", 64, 96), ("down_proj", 96, 32)):
        stored, bias = gpt_oss_tensors(rng, n, k, (122, 126)), rng.standard_normal((4, n), "f4")
        getattr(theirs, name).copy_(convert_moe_packed_tensors(*stored, dtype=torch.float32))
        getattr(theirs, f"{name}_bias").copy_(torch.from_numpy(bias))
        ours += [recipes["gpt_oss_weights"](*stored), bias]
    x, router = (rng.standard_normal(shape, "f4") for shape in ((7, 96), (96, 4)))
    logits, ids = torch.from_numpy(x @ router / 8).topk(2)
    want = theirs(torch.from_numpy(x), ids, logits.softmax(1))
    got = recipes["gpt_oss_experts"](x, router / 8, np.zeros(4, "f4"), *ours, top=2)
    assert_close(got, want.numpy())


@pytest.mark.parametrize("as_type", [torch.int8, torch.uint8, FP4])
def test_deepseek_v4s_mxfp4(as_type, rng):
    stored = [to_mx(w, FP4, 32) for w in torch_weights(rng, 19, 96)]
    experts = [{"weight": x.view(as_type), "scale": scale} for scale, x in stored]
    wanted = [to_dtype(x, scale, FP4, 32, torch.float32) for scale, x in stored]
    assert_read_as(experts, transformers.FineGrainedFP8Config(expert_dtype="fp4"), wanted)


@pytest.mark.parametrize("source", ["float32", "bfloat16"])
def test_our_mxfp4_quantizer_has_torchaos_bits(source, rng):
    weights = torch_weights(rng, 201, 96) * 2.0 ** torch.arange(-100, 101)[:, None]
    weights = weights.to(getattr(torch, source))
    stored = (to_mx(w, FP4, 32, ScaleCalculationMode.FLOOR) for w in weights)
    experts = ({"weight_packed": x, "weight_scale": scale} for scale, x in stored)
    theirs = jaxaclnn.from_checkpoint(experts, {"quant_method": "mxfp4"})
    ours = jaxaclnn.quantize_mxfp4(jnp.asarray(weights.float().numpy(), source).swapaxes(1, 2))
    assert_same_bits(ours, theirs)


def test_our_nvfp4_quantizer_has_torchaos_bits(rng):
    weights, experts = torch_weights(rng, 19, 80), []
    for weight in weights:
        whole = per_tensor_amax_to_scale(weight.abs().max())
        scale, packed = nvfp4_quantize(weight, 16, whole)
        experts.append({"weight": packed, "weight_scale": scale, "weight_scale_2": whole})
    theirs = jaxaclnn.from_checkpoint(experts, {"quant_method": "modelopt"})
    ours = jaxaclnn.quantize_nvfp4(weights.numpy().swapaxes(1, 2))
    assert_same_bits((ours.packed, ours.scale), (theirs.packed, theirs.scale))
    np.testing.assert_allclose(ours.factor, theirs.factor, 2.0**-23)
