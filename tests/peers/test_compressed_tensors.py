"""`from_checkpoint` on what compressed-tensors writes, against that project's own readers."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.entrypoints.convert.converters import FP8BlockDequantizer
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import jaxaclnn
from tests.moe.packers import E4M3
from tests.peers.makers import assert_read_as, torch_weights
from tests.support import assert_close, f64


def extremes(weight, args):
    """The least and the greatest weight of each block that shares a scale."""
    if args.strategy == "tensor":
        return weight.aminmax()
    block = tuple(args.block_structure or (1, args.group_size or weight.shape[1]))
    least, greatest = (
        torch.nn.functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] * sign
        for sign in (-1, 1)
    )
    return least, greatest


def checkpoint(weights, stored_as, args, scale_type=torch.float32):
    """The experts' tensors out of a file, the configuration's JSON, and the maker's reader."""
    scheme, experts = QuantizationScheme(targets=["Linear"], weights=args), []
    compressor = BaseCompressor.get_value_from_registry(stored_as)
    for weight in weights:
        state = {"weight": weight}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(*weight.aminmax())
        whole = state.get("weight_global_scale")
        scale, zero = calculate_qparams(*extremes(weight, args), args, whole)
        state |= {"weight_scale": scale.to(scale_type), "weight_zero_point": zero}
        packed = {name: x.contiguous() for name, x in compressor.compress(state, scheme).items()}
        experts.append(safetensors.torch.load(safetensors.torch.save(packed)))
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=stored_as)

    def decompress(tensors):
        scale = tensors["weight_scale"]  # it would round its result to the scale's type
        widened = {"weight_scale": scale.float() if scale.is_floating_point() else scale}
        return compressor.decompress(tensors | widened, scheme)["weight"].float()

    return experts, json.loads(config.model_dump_json()), decompress


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("stored_as", "bits"), [("pack-quantized", 4), ("pack-quantized", 8), ("int-quantized", 8)]
)
@pytest.mark.parametrize(
    ("k", "layout"),
    [
        (96, {"strategy": "group", "group_size": 32}),
        (72, {"strategy": "group", "group_size": 24}),
        (45, {"strategy": "channel"}),
        (45, {"strategy": "tensor"}),
        (40, {"strategy": "block", "block_structure": [19, 8]}),
    ],
)
def test_integers(symmetric, stored_as, bits, k, layout, rng):
    args = QuantizationArgs(num_bits=bits, symmetric=symmetric, **layout)
    weights = torch_weights(rng, 38 if args.block_structure else 19, k)
    experts, config, decompress = checkpoint(weights, stored_as, args, torch.bfloat16)
    assert_read_as(experts, config, map(decompress, experts))


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("k", "n", "group_size"), [(256, 24, 128), (64, 19, 32), (44, 8, None)])
def test_int4_with_float32_scales_and_no_config(symmetric, k, n, group_size, rng):
    """A float32 scale times a zero point is rounded, so only symmetric weights are exact."""
    layout = {"strategy": "group" if group_size else "channel", "group_size": group_size}
    args = QuantizationArgs(num_bits=4, symmetric=symmetric, **layout)
    experts, _, decompress = checkpoint(torch_weights(rng, n, k), "pack-quantized", args)
    got = jaxaclnn.from_compressed_tensors(experts).dequantize()
    assert_close(got, [decompress(x).T.numpy() for x in experts], 0 if symmetric else 2e-7)


@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "layout",
    [
        {"strategy": "block", "block_structure": [128, 128]},
        {"strategy": "block", "block_structure": [32, 96]},
        {"strategy": "channel"},
        {"strategy": "tensor"},
    ],
)
def test_fp8(scale_type, layout, rng):
    args = QuantizationArgs(num_bits=8, type="float", **layout)
    weights = torch_weights(rng, 136, 300)
    experts, config, decompress = checkpoint(weights, "float-quantized", args, scale_type)
    assert_read_as(experts, config, map(decompress, experts))


@pytest.mark.parametrize("scale_type", [torch.float32, torch.float16, torch.float8_e8m0fnu])
def test_deepseeks_fp8_blocks(scale_type, rng):
    experts = [
        {"weight": (30 * w).clamp(-448, 448).to(torch.float8_e4m3fn), "weight_scale_inv": scale}
        for w, scale in zip(
            torch_weights(rng, 136, 300), torch_weights(rng, 2, 3).abs().to(scale_type), strict=True
        )
    ]
    widen = FP8BlockDequantizer(dtype=torch.float32).process
    wanted = [widen({f"up.{name}": x for name, x in e.items()})["up.weight"] for e in experts]
    assert_read_as(experts, transformers.FineGrainedFP8Config(), wanted)


@pytest.mark.parametrize(
    ("preset", "stored_as"), [("MXFP4A16", "mxfp4-pack-quantized"), ("MXFP8A16", "mxfp8-quantized")]
)
def test_mx(preset, stored_as, rng):
    args = preset_name_to_scheme(preset, ["Linear"]).weights
    experts, config, decompress = checkpoint(torch_weights(rng, 19, 96), stored_as, args)
    assert_read_as(experts, config, map(decompress, experts))


def test_nvfp4(rng):
    args = preset_name_to_scheme("NVFP4A16", ["Linear"]).weights
    experts, config, _ = checkpoint(torch_weights(rng, 19, 80), "nvfp4-pack-quantized", args)

    def in_float32(tensors):  # `decompress` always rounds to bfloat16
        values = unpack_fp4_from_uint8(tensors["weight_packed"], 19, 80, torch.float32)
        scale, whole = tensors["weight_scale"].float(), tensors["weight_global_scale"]
        return dequantize(values, scale, args=args, global_scale=whole)

    assert_read_as(experts, config, map(in_float32, experts))


def test_transformers_objects_are_configs(rng):
    args = QuantizationArgs(num_bits=4, strategy="group", group_size=24)
    experts, config, decompress = checkpoint(torch_weights(rng, 8, 72), "pack-quantized", args)
    own = transformers.CompressedTensorsConfig(**config)
    whole = transformers.Qwen3MoeConfig(quantization_config=own)
    nested = transformers.Llama4Config(text_config={"quantization_config": config})
    for held in (own, whole, whole.quantization_config, nested):
        assert_read_as(experts, held, map(decompress, experts))


@pytest.mark.parametrize(
    ("block_size", "layout"),
    [
        ((128, 64), {"strategy": "block", "block_structure": [64, 128]}),
        ((None, 1), {"strategy": "channel"}),
        ((None, None), {"strategy": "tensor"}),
    ],
)
def test_our_fp8_quantizer_rounds_alike(block_size, layout, rng):
    weights = torch_weights(rng, 136, 300)
    args = QuantizationArgs(num_bits=8, type="float", **layout)
    theirs = jaxaclnn.from_checkpoint(*checkpoint(weights, "float-quantized", args)[:2])
    ours = jaxaclnn.quantize_fp8(weights.numpy().swapaxes(1, 2), block_size=block_size)
    np.testing.assert_allclose(ours.scale, theirs.scale, 2.0**-23)
    # XLA divides by way of an inverse, which may take a weight across a tie.
    mine, other = (f64(x.values.view(E4M3)) for x in (ours, theirs))
    scale = f64(theirs.scale)
    steps = f64(weights).swapaxes(1, 2) / scale.repeat(block_size[0] or 300, 1)[:, :300]
    np.testing.assert_allclose(((mine + other) / 2)[mine != other], steps[mine != other], 3e-7)
