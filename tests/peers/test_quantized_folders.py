"""A tiny folder in each published format, against transformers on the maker's decoded weights."""

import json
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.utils.packing_utils import dequantize_gemm
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.entrypoints.convert.converters import FP8BlockDequantizer
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from modelopt.torch.quantization.qtensor import FP8QTensor
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from jaxaclnn import Fp4Weights, Fp8Weights, Int4Weights, Int8Weights, models
from tests.peers import test_compressed_tensors, test_modelopt, tiny_models

FP4, GROUP = torch.float4_e2m1fn_x2, 32
SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
LATENT = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
LATENT |= {"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 16, "attention_bias": False}
LATENT |= {"n_routed_experts": 8, "n_shared_experts": 1}
WIDTHS = ["hidden_size", "intermediate_size", "moe_intermediate_size"]
WIDTHS += ["kv_lora_rank", "q_lora_rank"]
FAMILIES = dict.fromkeys(("granitemoe", "mixtral", "olmoe", "gpt_oss"), SIZES) | {
    "qwen3_moe": SIZES
    | {"moe_intermediate_size": 32, "decoder_sparse_step": 1, "mlp_only_layers": []},
    "deepseek_v3": LATENT | dict.fromkeys(WIDTHS, 64),
}
LINEAR = r".*(_proj|_mqa|\.w\d)"  # all but the routers and the head
PROMPT = np.random.default_rng(0).integers(2, 53, 16).tolist()


# Each packer takes a float32 [n, k]. It gives the module's tensors, and what they stand for.


def gpt_oss_blocks(weight):
    """From and to [e, k, n]."""
    scales, octets = (x.view(torch.uint8) for x in to_mx(weight.mT.contiguous(), FP4, GROUP))
    blocks = octets.reshape(*scales.shape, GROUP // 2)
    real = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"blocks": blocks, "scales": scales}, real


def fp8_blocks(weight, scale_name="weight_scale_inv", scale_type=torch.float32):
    blocks = [-(-size // 128) for size in weight.shape]
    scale = ((1 + 3 * torch.rand(blocks)) / 400).to(scale_type)
    values = (100 * weight).to(torch.float8_e4m3fn)
    widen = FP8BlockDequantizer(dtype=torch.float32).process
    real = widen({"up.weight": values, "up.weight_scale_inv": scale})["up.weight"]
    return {"weight": values, scale_name: scale}, real


def deepseek_v4s_fp8(weight):
    return fp8_blocks(weight, "scale", torch.float8_e8m0fnu)


def deepseek_v4s_mxfp4(weight):
    scale, octets = to_mx(weight, FP4, GROUP)
    real = to_dtype(octets, scale, FP4, GROUP, torch.float32)
    return {"weight": octets.view(torch.int8), "scale": scale}, real


def fp8_tensor(weight):
    values, scale = FP8QTensor.quantize(weight)
    tensors = {"weight": values._quantized_data, "weight_scale": scale.squeeze()}
    return tensors | {"input_scale": torch.tensor(0.1)}, values.dequantize(scale=scale)


def modelopt_nvfp4(weight):
    """No two global scales are near each other."""
    return test_modelopt.nvfp4(weight * (0.3 + torch.rand(())))


def on_a_grid(weight, symmetric):
    """A layer near `weight`, with the scales and zero points of its 4-bit grid, [n, groups]."""
    groups = weight.reshape(len(weight), -1, GROUP)
    scales = (groups.abs().amax(2) / 7).half().float()
    zeros = torch.full_like(scales, 8) if symmetric else torch.randint_like(scales, 6, 10)
    steps = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = ((steps - zeros[..., None]) * scales[..., None]).reshape(weight.shape)
    return layer, scales, zeros


GPTQ = {"bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}


@torch.compiler.set_stance("force_eager")
def gptq(weight):
    (n, k), (layer, scales, zeros) = weight.shape, on_a_grid(weight, symmetric=True)
    layer.bias = torch.nn.Parameter(torch.zeros(n))
    module = TorchLinear(in_features=k, out_features=n, bias=True, **GPTQ)
    module.pack_original(layer, scales, zeros, torch.arange(k).int() // GROUP)
    module.post_init()
    stored_scales, module.scales = module.scales, module.scales.float()  # or it would round
    real = module.dequantize_weight().T
    convert_gptq_v2_to_v1_format_module(module, SimpleNamespace(bits=4, pack_dtype=torch.int32))
    return module.state_dict() | {"scales": stored_scales}, real


def awq(weight):
    layer, scales, zeros = on_a_grid(weight, symmetric=False)
    module = WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales.T, zeros=zeros.T)
    real = dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, GROUP)
    return module.state_dict(), real.T


def compressed(stored_as, args, modules=LINEAR):
    """The `packers` and the `config` of a case, by compressed-tensors."""

    def pack(weight):
        is_fp4 = "fp4" in stored_as
        (tensors,), _, decompress = test_compressed_tensors.checkpoint(
            [weight], stored_as, args, torch.float32 if is_fp4 else torch.bfloat16
        )
        if "weight_global_scale" not in tensors:
            return tensors, decompress(tensors)
        # `decompress` would round to bfloat16.
        values = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, torch.float32)
        scale, whole = tensors["weight_scale"].float(), tensors["weight_global_scale"]
        real = dequantize(values, scale, args=args, global_scale=whole)
        return tensors | {"input_global_scale": torch.ones(1)}, real

    config = test_compressed_tensors.checkpoint([], stored_as, args)[1]
    return {modules: pack}, config | {"ignore": ["re:.*gate$", "re:.*router.layer$"]}


def preset(name):
    return preset_name_to_scheme(name, ["Linear"]).weights


def modelopt(**settings):
    """Its hf_quant_config.json."""
    return {"producer": {"name": "modelopt"}, "quantization": settings}


class Case(NamedTuple):
    family: str
    attention: list[type]  # the types that the stacks hold
    experts: list[type]
    packers: dict[str, Callable]  # by a pattern for the modules' names; the first that fits counts
    config: dict
    sizes: dict | None = None


FLOATS, FP8 = jax.Array, {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
CASES = {
    "gpt-oss": Case(
        "gpt_oss",
        [FLOATS] * 2,
        [Fp4Weights] * 2,
        {r".*experts\.(gate_up|down)_proj": gpt_oss_blocks},
        {
            "quant_method": "mxfp4",
            "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"],
        },
    ),
    "FP8 blocks": Case(
        "deepseek_v3",
        [Fp8Weights] * 2,
        [Fp8Weights],
        {LINEAR: fp8_blocks},
        FP8 | {"weight_block_size": [128, 128]},
        dict(zip(WIDTHS, (160, 200, 136, 144, 152), strict=True)),
    ),
    "FP8 blocks with MXFP4 experts": Case(
        "qwen3_moe",
        [Fp8Weights],
        [Fp4Weights],
        {r".*experts.*": deepseek_v4s_mxfp4, LINEAR: deepseek_v4s_fp8},
        FP8 | {"weight_block_size": [128, 128], "scale_fmt": "ue8m0", "expert_dtype": "fp4"},
    ),
    "FP8 per channel": Case(
        "olmoe", [Fp8Weights], [Fp8Weights], *compressed("float-quantized", preset("FP8_DYNAMIC"))
    ),
    "FP8 per tensor": Case(
        "mixtral",
        [Fp8Weights],
        [Fp8Weights],
        {LINEAR: fp8_tensor},
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
    ),
    "CT MXFP4": Case(
        "qwen3_moe",
        [Fp4Weights],
        [Fp4Weights],
        *compressed("mxfp4-pack-quantized", preset("MXFP4A16")),
    ),
    "CT NVFP4": Case(
        "mixtral", [Fp4Weights], [Fp4Weights], *compressed("nvfp4-pack-quantized", preset("NVFP4"))
    ),
    "CT int4": Case(
        "deepseek_v3",
        [Int4Weights] * 2,
        [Int4Weights],
        *compressed("pack-quantized", QuantizationArgs(num_bits=4, group_size=GROUP)),
    ),
    "CT int4 that does not join": Case(
        "olmoe",
        [Int4Weights],
        [Int4Weights],
        *compressed(
            "pack-quantized", QuantizationArgs(num_bits=4, strategy="channel", symmetric=False)
        ),
        {"intermediate_size": 22, "head_dim": 10, "hidden_size": 40},
    ),
    "CT int8": Case(
        "mixtral", [Int8Weights], [Int8Weights], *compressed("int-quantized", preset("W8A8"))
    ),
    "a quantized head": Case(
        "granitemoe",
        [Int8Weights],
        [FLOATS],
        *compressed(
            "pack-quantized",
            QuantizationArgs(num_bits=8, group_size=GROUP),
            r"lm_head|.*self_attn.*",
        ),
        {"tie_word_embeddings": False},
    ),
    "ModelOpt NVFP4": Case(
        "qwen3_moe",
        [Fp4Weights],
        [Fp4Weights],
        {LINEAR: modelopt_nvfp4},
        modelopt(quant_algo="NVFP4", kv_cache_quant_algo="FP8", exclude_modules=["lm_head"]),
    ),
    "layers that differ": Case(
        "olmoe",
        [FLOATS] * 2,
        [Fp4Weights, Fp8Weights],
        {r".*layers\.0.*experts.*": modelopt_nvfp4, r".*experts.*": fp8_tensor},
        convert_hf_quant_config_format(modelopt(**test_modelopt.MIXED)),
    ),
    "GPTQ": Case(
        "qwen3_moe",
        [Int4Weights],
        [Int4Weights],
        {LINEAR: gptq},
        GPTQ | {"quant_method": "gptq", "checkpoint_format": "gptq", "static_groups": False},
    ),
    "AWQ": Case(
        "mixtral",
        [Int4Weights],
        [Int4Weights],
        {LINEAR: awq},
        transformers.AwqConfig(group_size=GROUP, modules_to_not_convert=["gate"]).to_dict(),
    ),
}


def written(name, tmp_path):
    """The case's folder, and transformers' model with the weights that it stands for."""
    case, decoded, folder = CASES[name], tmp_path / "decoded", tmp_path / "packed"
    made = tiny_models.network(case.family, **FAMILIES[case.family] | (case.sizes or {}))
    made.to(torch.bfloat16).save_pretrained(decoded)
    real, stored = safetensors.torch.load_file(decoded / "model.safetensors"), {}
    for key, tensor in list(real.items()):
        module = key.removesuffix(".weight")
        pack = next((f for x, f in case.packers.items() if re.fullmatch(x, module)), None)
        if pack is None or tensor.ndim == 1:
            stored[key] = tensor
            continue
        tensors, real[key] = pack(tensor.float())
        stored |= {f"{module}{'_' if module == key else '.'}{x}": y for x, y in tensors.items()}
        if "kv_cache_quant_algo" in str(case.config) and module.endswith(("k_proj", "v_proj")):
            stored[f"{module}.{module[-6]}_scale"] = torch.tensor(0.5)
    config = json.loads((decoded / "config.json").read_text())
    if case.family == "deepseek_v3":  # a layer more, to predict a further token
        last = {x.replace("layers.1.", "layers.2."): y for x, y in stored.items()}
        stored = last | stored | {"model.layers.2.eh_proj.weight": torch.ones(4, 8)}
        config["num_nextn_predict_layers"] = 1

    folder.mkdir()
    if "producer" in case.config and "quantization" in case.config:
        (folder / "hf_quant_config.json").write_text(json.dumps(case.config))
    else:
        config["quantization_config"] = case.config
    (folder / "config.json").write_text(json.dumps(config))
    for path, tensors in ((folder, stored), (decoded, real)):
        apart = {x: y.clone(memory_format=torch.contiguous_format) for x, y in tensors.items()}
        safetensors.torch.save_file(apart, path / "model.safetensors")
    return folder, transformers.AutoModelForCausalLM.from_pretrained(
        decoded, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def assert_held_as(case, model):
    stacks = [stack for loop in model.loops for stack in loop]
    for stack, wanted in zip(stacks, case.attention, strict=True):
        projections = filter(None, (stack.qkv, stack.out, stack.query_up, stack.latent_up))
        assert all(isinstance(x, wanted) for own in projections for x in own.matrices)
    experts = [stack.experts for stack in stacks if stack.experts]
    for own, wanted in zip(experts, case.experts, strict=True):
        assert all(isinstance(x, wanted) for x in (*own.ups, own.down))


@pytest.mark.parametrize("name", CASES)
def test_logits_and_greedy_tokens(name, tmp_path):
    folder, theirs = written(name, tmp_path)
    model = models.load(folder)
    assert_held_as(CASES[name], model)
    assert isinstance(model.head.matrices[0], Int8Weights if "head" in name else FLOATS)
    assert len(model.loops[-1][-1].experts.ups) == (2 if "does not join" in name else 1)
    got = models.logits(model, *tiny_models.packed([PROMPT]))
    np.testing.assert_allclose(got, tiny_models.logits(theirs, [PROMPT]), atol=1e-4, rtol=0)
    (completion,) = models.generate(model, [PROMPT], new_tokens=6)
    assert completion.tokens == tiny_models.greedy(theirs, PROMPT, 6)


def test_w4a8_keeps_the_packed_weights_and_rounds_the_rest(tmp_path):
    folder, theirs = written("GPTQ", tmp_path)
    model = models.load(folder, weights="w4a8")
    jax.tree.map(np.testing.assert_array_equal, model.loops, models.load(folder).loops)
    assert isinstance(model.head.matrices[0], Int8Weights)
    want = tiny_models.logits(theirs, [PROMPT])
    errors = np.abs(models.logits(model, *tiny_models.packed([PROMPT])) - want)
    # The median, since rounding may change a token's experts.
    assert 1e-3 < np.median(errors) / want.std() < 0.05


def test_adapters_have_gradients_through_packed_weights(tmp_path):
    model = models.load(written("CT int4 that does not join", tmp_path)[0])
    fresh = models.init_adapters(model, jax.random.key(0), rank=2)
    adapters = jax.tree.map(lambda x: np.asarray(x) + np.float32(0.01), fresh)  # b starts at 0

    def loss(adapters):
        return -models.log_probs(model, *tiny_models.packed([PROMPT]), adapters=adapters).sum()

    gradients = jax.tree.leaves(jax.grad(loss)(adapters))
    assert len(gradients) == 2 * 6  # two factors for four projections and two experts' matrices
    for gradient in map(np.asarray, gradients):
        assert np.isfinite(gradient).all() and gradient.any((1, 2, 3)).all()
