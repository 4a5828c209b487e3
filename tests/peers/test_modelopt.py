"""`from_checkpoint` on what NVIDIA's ModelOpt quantizes, against its own readers."""

import numpy as np
import pytest
import torch
from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

import jaxaclnn
from tests.peers.makers import assert_read_as, torch_weights
from tests.support import assert_same_bits

MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        "layers.0.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16},
        "layers.1.mlp.experts": {"quant_algo": "FP8"},
    },
}


def configs(algorithm):
    """Those of hf_quant_config.json and of config.json, for this algorithm alone and in a mix."""
    for settings in ({"quant_algo": algorithm}, MIXED):
        own_file = {"producer": {"name": "modelopt"}, "quantization": settings}
        yield from (own_file, convert_hf_quant_config_format(own_file))


def nvfp4(weight):
    packed, scale, whole = NVFP4QTensor.quantize(weight, 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": whole}
    real = packed.dequantize(scale=scale, double_scale=whole, block_sizes={-1: 16})
    return tensors | {"input_scale": torch.tensor(0.1)}, real


@pytest.mark.parametrize("algorithm", ["NVFP4", "W4A16_NVFP4"])
def test_nvfp4(algorithm, rng):
    experts, wanted = zip(*map(nvfp4, torch_weights(rng, 19, 80)), strict=True)
    for config in configs(algorithm):
        assert_read_as(experts, config, wanted)


@pytest.mark.parametrize(("algorithm", "axis"), [("FP8", None), ("FP8_PER_CHANNEL_PER_TOKEN", 0)])
def test_fp8(algorithm, axis, rng):
    stored = [FP8QTensor.quantize(w, axis=axis) for w in torch_weights(rng, 19, 45)]
    experts = [{"weight": x._quantized_data, "weight_scale": s.squeeze()} for x, s in stored]
    for config in configs(algorithm):
        assert_read_as(experts, config, [x.dequantize(scale=s) for x, s in stored])


def test_our_nvfp4_quantizer_has_its_bits_in_tiny_groups_too(rng):
    weights = torch_weights(rng, 25, 80) * 2.0 ** -torch.arange(25)[:, None]
    theirs = jaxaclnn.from_checkpoint((nvfp4(w)[0] for w in weights), MIXED)
    ours = jaxaclnn.quantize_nvfp4(weights.numpy().swapaxes(1, 2))
    assert_same_bits((ours.packed, ours.scale), (theirs.packed, theirs.scale))
    np.testing.assert_allclose(ours.factor, theirs.factor, 2.0**-23)
