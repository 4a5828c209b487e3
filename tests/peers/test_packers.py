"""GPTQ's and AWQ's readers, on tensors that those formats' own makers pack and unpack."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.utils.packing_utils import dequantize_gemm
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

import jaxaclnn
from tests.peers.makers import assert_read_as
from tests.support import assert_close

K, N = 160, 96
LAYOUTS = [(True, 32), (False, 32), (False, K)]


def quantized_layer(rng, symmetric, group_size):
    """A layer whose weights lie on a 4-bit grid, with that grid's scales and zeros, [groups, n]."""
    shape = -(-K // group_size), N
    zeros = np.full(shape, 8) if symmetric else rng.permutation(np.prod(shape)).reshape(shape) % 16
    scales = rng.integers(1, 16, shape) / 64
    group = np.arange(K) // group_size
    real = (rng.integers(0, 16, (K, N)) - zeros[group]) * scales[group]
    layer = torch.nn.Linear(K, N)
    layer.weight.data, layer.bias.data = torch.tensor(real.T).float(), torch.zeros(N)
    return layer, torch.tensor(scales).float(), torch.tensor(zeros).float(), real


def saved(module):
    return {name: x.numpy() for name, x in module.state_dict().items()}


@pytest.mark.parametrize(("symmetric", "group_size"), [*LAYOUTS, (False, 64)])  # one ends short
@pytest.mark.parametrize("checkpoint_format", ["gptq", "gptq_v2"])
def test_gptqmodels_packer(symmetric, group_size, checkpoint_format, rng):
    layer, scales, zeros, real = quantized_layer(rng, symmetric, group_size)
    options = {"bits": 4, "group_size": group_size, "sym": symmetric, "desc_act": False}
    module = TorchLinear(in_features=K, out_features=N, bias=True, **options)
    module.pack_original(layer, scales.T, zeros.T, torch.arange(K).int() // group_size)
    module.post_init()
    unpacked = module.dequantize_weight().float().T
    if checkpoint_format == "gptq":
        settings = SimpleNamespace(bits=4, pack_dtype=torch.int32)
        convert_gptq_v2_to_v1_format_module(module, settings)
    weights = jaxaclnn.from_gptq([saved(module)], checkpoint_format=checkpoint_format)
    assert_close(weights.dequantize()[0], real, 0)
    config = transformers.GPTQConfig(format=checkpoint_format, **options)
    assert_read_as([module.state_dict()], config, [unpacked])


@pytest.mark.parametrize(("symmetric", "group_size"), LAYOUTS)
def test_autoawqs_packer(symmetric, group_size, rng):
    layer, scales, zeros, real = quantized_layer(rng, symmetric, group_size)
    module = WQLinear_GEMM.from_linear(layer, 4, group_size, scales=scales, zeros=zeros)
    assert_close(jaxaclnn.from_awq([saved(module)]).dequantize()[0], real, 0)
    unpacked = dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, group_size)
    config = transformers.AwqConfig(group_size=group_size)
    assert_read_as([module.state_dict()], config, [unpacked.T])
