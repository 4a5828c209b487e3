"""`from_checkpoint` on every format: worked examples, exact values, refusals and memory."""

import contextlib
import functools
import weakref
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaclnn import (
    AclnnError,
    Fp4Weights,
    Fp8Weights,
    Int4Weights,
    Int8Weights,
    from_checkpoint,
)
from tests import manual
from tests.moe.packers import E4M3, E8M0, draw_fp4, draw_fp8, draw_int4, draw_int8
from tests.support import assert_same_bits, f64, refused

pytestmark = pytest.mark.optimized


def compressed(stored_as, *schemes):
    groups = {f"group_{i}": {"targets": ["Linear"], "weights": x} for i, x in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups}


def ints(bits, group_size=None, **others):
    return {"type": "int", "num_bits": bits, "group_size": group_size, **others}


def floats(bits, **others):
    return {"type": "float", "num_bits": bits, **others}


def fp8(*block):
    return {"quant_method": "fp8", "weight_block_size": list(block) or None}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def gptq(**others):
    return {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": False} | others


MXFP4 = {"quant_method": "mxfp4"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "GEMM"}
PACKED, NAIVE = (functools.partial(compressed, x) for x in ("pack-quantized", "naive-quantized"))
WHOLE = 1000  # a block's side that covers any matrix here


def case(kind, config, draw, *args, **kwargs):
    return SimpleNamespace(kind=kind, config=config, draw=lambda rng: draw(rng, *args, **kwargs))


FORMATS = {
    "gpt_oss": case(Fp4Weights, MXFP4, draw_fp4, "gpt_oss"),
    "deepseek_v4": case(Fp4Weights, fp8(128, 128), draw_fp4, "deepseek_v4"),
    "compressed_mxfp4": case(
        Fp4Weights, compressed("mxfp4-pack-quantized"), draw_fp4, "compressed_mxfp4"
    ),
    "modelopt_nvfp4": case(Fp4Weights, modelopt("NVFP4"), draw_fp4, "modelopt_nvfp4", k=80),
    "compressed_nvfp4": case(
        Fp4Weights, compressed("nvfp4-pack-quantized"), draw_fp4, "compressed_nvfp4", n=70
    ),
    "fp8_blocks": case(Fp8Weights, fp8(128, 128), draw_fp8, "weight_scale_inv"),
    "fp8_codes": case(Fp8Weights, fp8(128, 128), draw_fp8, "scale", dtype=E8M0),
    "fp8_odd_blocks": case(Fp8Weights, fp8(50, 96), draw_fp8, block=(50, 96), dtype="f2"),
    "fp8_one_block_deep": case(Fp8Weights, fp8(32, 128), draw_fp8, block=(32, 128), k=100),
    "fp8_tensor": case(Fp8Weights, modelopt("FP8"), draw_fp8, block=(WHOLE, WHOLE)),
    "compressed_fp8_blocks": case(
        Fp8Weights, NAIVE(floats(8, block_structure=[64, 128])), draw_fp8, block=(64, 128)
    ),
    "compressed_fp8_channels": case(
        Fp8Weights, NAIVE(floats(8)), draw_fp8, block=(1, WHOLE), dtype=jnp.bfloat16
    ),
    "compressed_int4": case(Int4Weights, PACKED(ints(4, 16)), draw_int4, "compressed", n=13),
    "compressed_int4_short": case(
        Int4Weights, PACKED(ints(4, 32)), draw_int4, "compressed_asymmetric", 44, 13, 32
    ),
    "compressed_int8": case(Int8Weights, NAIVE(ints(8, 16)), draw_int8, False),
    "compressed_int8_packed": case(Int8Weights, PACKED(ints(8, 16)), draw_int8, True),
    "gptq": case(Int4Weights, gptq(), draw_int4, "gptq", k=40, n=13),
    "gptq_v2": case(Int4Weights, gptq(checkpoint_format="gptq_v2"), draw_int4, "gptq_v2"),
    "gptq_channels": case(Int4Weights, gptq(group_size=-1), draw_int4, "gptq", size=48),
    "awq": case(Int4Weights, AWQ, draw_int4, "awq", k=40),
}
each_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)


def values(tensors, config):
    return f64(from_checkpoint([tensors], config).dequantize()[0])


def octets(text, width=None):
    given = np.frombuffer(bytes.fromhex(text), "u1")
    return np.pad(given, (0, (width or len(given)) - len(given)))[None]


def test_the_worked_example_of_mxfp4():
    got = values({"blocks": octets("21 F7 08", 16)[None], "scales": np.uint8([[125]])}, MXFP4)
    assert_same_bits(got[:6, 0], f64([0.125, 0.25, 1.5, -1.5, -0.0, 0]))


def test_the_worked_examples_of_nvfp4():
    stored, scale = octets("21 F7", 8), {"weight_scale": octets("44")}
    for tensors in (
        {"weight": stored, "weight_scale_2": 0.25},
        {"weight_packed": stored, "weight_global_scale": [4.0]},
    ):
        got = values(tensors | scale, modelopt("NVFP4"))
        assert got[:4, 0].tolist() == [0.375, 0.75, 4.5, -4.5]


def test_the_worked_examples_of_fp8():
    weight, places = np.zeros((1, 130), "u1"), [100, 127, 128, 129]
    weight[:, places] = octets("38 7E C0 01")
    got = values({"weight": weight, "weight_scale_inv": [[0.5, 4]]}, fp8(128, 128))
    assert got[places, 0].tolist() == [0.5, 224, -8, 0.0078125]
    for scale in ([[0.5], [4]], [0.5, 4]):
        got = values({"weight": octets("38 C0").repeat(2, 0), "weight_scale": scale}, fp8())
        assert got.T.tolist() == [[0.5, -1], [4, -8]]


def test_the_worked_examples_of_int4():
    word, eights = np.uint32([[0x76543210]]), np.uint32([[0x88888888]])
    tensors = {"weight_packed": word, "weight_scale": [[0.5]], "weight_shape": [1, 8]}
    assert values(tensors, PACKED(ints(4)))[:, 0].tolist() == list(np.arange(-4, 0, 0.5))
    tensors = {"qweight": word, "qzeros": eights, "scales": np.full((1, 8), 0.5)}
    assert values(tensors, AWQ)[0].tolist() == [-4, -2, -3.5, -1.5, -3, -1, -2.5, -0.5]
    borrowed = {"qweight": np.zeros((1, 8), "i4"), "qzeros": np.int32([[0x4444443F]])}
    assert values(borrowed | {"scales": np.ones((1, 8))}, gptq())[0].tolist() == [0] + [-5] * 7


def test_every_code_keeps_its_meaning():
    codes = np.arange(256, dtype="u1")[:, None]
    got = values({"weight": codes, "weight_scale": 1.0}, fp8())
    np.testing.assert_array_equal(got, f64(codes.view(E4M3)).T)
    ones = np.full((255, 1, 16), 0x22, "u1")
    got = values({"blocks": ones, "scales": codes[1:]}, MXFP4)  # code 0 is not a normal float32
    np.testing.assert_array_equal(got[0], [*2.0 ** np.arange(-126, 128), np.nan])


@each_format
def test_the_values_are_the_checkpoints_own(form, rng):
    experts, real = zip(*(form.draw(rng) for _ in range(3)), strict=True)
    weights = from_checkpoint(iter(experts), form.config)
    assert type(weights) is form.kind
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(weights))
    np.testing.assert_array_equal(f64(weights.dequantize()), real)


@each_format
def test_jax_arrays_and_raw_bytes_give_the_same(form, rng):
    tensors = form.draw(rng)[0]
    want = from_checkpoint([tensors], form.config)

    def raw(x):
        return x.view("u1") if x.itemsize == 1 and form.kind is not Int8Weights else x

    for convert in (jnp.asarray, raw):
        given = {name: convert(np.asarray(x)) for name, x in tensors.items()}
        assert_same_bits(from_checkpoint([given], form.config), want)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, E8M0])
def test_fp8_scales_keep_their_type_and_their_groups(dtype, rng):
    weights = from_checkpoint([draw_fp8(rng, dtype=dtype)[0]], fp8(128, 128))
    assert (weights.scale.dtype, weights.scale.shape) == (dtype, (1, 3, 131))


@pytest.mark.parametrize(
    ("form", "groups"), [("fp8_odd_blocks", 10), ("compressed_int4_short", 11), ("awq", 5)]
)
def test_restated_groups_are_as_large_as_they_can_be(form, groups, rng):
    weights = from_checkpoint([FORMATS[form].draw(rng)[0]], FORMATS[form].config)
    assert weights.scale.shape[1] == groups


@pytest.mark.parametrize(
    ("config", "draws"),
    [
        (fp8(128, 128), [(draw_fp8,), (draw_fp8, "scale", (128, 128), E8M0)]),
        (modelopt("NVFP4"), [(draw_fp4, "modelopt_nvfp4"), (draw_fp4, "compressed_nvfp4")]),
        (PACKED(ints(4, 16)), [(draw_int4, "compressed"), (draw_int4, "compressed_asymmetric")]),
    ],
    ids=["scale_types", "factor_and_divisor", "offsets"],
)
def test_experts_may_differ_in_what_one_type_holds(config, draws, rng):
    experts, real = zip(*(draw(rng, *args) for draw, *args in draws), strict=True)
    np.testing.assert_array_equal(f64(from_checkpoint(experts, config).dequantize()), real)


def test_gate_and_up_keep_their_own_global_scales(rng):
    (gate, first), (up, second) = (draw_fp4(rng, "modelopt_nvfp4", n=8) for _ in range(2))
    joined = Fp4Weights.concatenate([from_checkpoint([x], modelopt("NVFP4")) for x in (gate, up)])
    np.testing.assert_array_equal(joined.dequantize()[0], np.hstack([first, second]))


@pytest.mark.parametrize(
    ("config", "forms"),
    [
        (modelopt("MIXED_PRECISION"), ["modelopt_nvfp4", "fp8_tensor"]),
        (fp8(128, 128), ["deepseek_v4", "fp8_codes", "fp8_tensor"]),
        (
            compressed(
                "mixed-precision", ints(4, 32), ints(8, 16), floats(8, block_structure=[64, 128])
            ),
            ["compressed_int4_short", "compressed_int8_packed", "compressed_fp8_blocks"],
        ),
        (gptq(bits=8, dynamic={"-:.*gate$": {}, "+:.*experts.*": {"bits": 4}}), ["gptq"]),
    ],
    ids=["modelopt", "deepseek_v4", "compressed", "gptq"],
)
def test_formats_mix_in_one_file(config, forms, rng):
    for form in forms:
        tensors, real = FORMATS[form].draw(rng)
        np.testing.assert_array_equal(values(tensors, config), real)


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: {"model_type": "any", "quantization_config": x},
        lambda x: {"quantization_config": None, "text_config": {"quantization_config": x}},
        lambda x: SimpleNamespace(to_dict=lambda: x),
    ],
    ids=["whole", "text_config", "object"],
)
def test_a_config_as_people_hold_it(hold, rng):
    tensors, real = draw_fp8(rng)
    np.testing.assert_array_equal(values(tensors, hold(fp8(128, 128))), real)


def test_modelopts_own_file_is_a_config(rng):
    tensors, real = draw_fp4(rng, "modelopt_nvfp4")
    config = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    np.testing.assert_array_equal(values(tensors, config), real)


@each_format
def test_no_tensor_is_passed_over_but_the_activations_scales(form, rng):
    tensors, real = form.draw(rng)
    dropped = {"input_scale": 3.0, "input_global_scale": [3.0], "bias": np.zeros(4)}
    np.testing.assert_array_equal(values(tensors | dropped, form.config), real)
    with pytest.raises(AclnnError, match=r"(?s)pre_quant_scale.*in expert 1"):
        from_checkpoint([tensors, tensors | {"pre_quant_scale": [1.0]}], form.config)
    for name in tensors:
        changed = np.array(tensors[name], order="C", ndmin=1)
        changed.view("u1")[...] ^= 1
        with contextlib.suppress(AclnnError):
            assert (values(tensors | {name: changed}, form.config) != real).any(), name


ONLINE = {"config_groups": {"u": {"apply": [{"location": "weight_input"}, {"location": "input"}]}}}


@pytest.mark.parametrize(
    ("form", "name", "config"),
    [
        ("awq", "quantization_config", {"model_type": "llama"}),
        ("awq", "quantization_config", "awq"),
        ("awq", "quant_method", {"quant_method": "bitsandbytes"}),
        ("awq", "quant_method", MXFP4),
        ("awq", "version", AWQ | {"version": "gemv"}),
        ("awq", "bits", AWQ | {"bits": 8}),
        ("awq", "group_size", AWQ | {"group_size": 32}),
        ("awq", "group_size", AWQ | {"group_size": 0}),
        ("awq", "group_size", AWQ | {"dynamic": {".*": {"group_size": 18}}}),
        ("awq", "qweight", gptq()),
        ("gptq", "bits", gptq(bits=3)),
        ("gptq", "checkpoint_format", gptq(checkpoint_format="marlin")),
        ("gptq", "checkpoint_format", gptq(checkpoint_format="gptq", format="gptq_v2")),
        ("fp8_blocks", "weight_block_size", fp8(64, 64)),
        ("fp8_blocks", "weight_block_size", fp8(128)),
        ("fp8_blocks", "fmt", fp8(128, 128) | {"fmt": "e5m2"}),
        ("fp8_tensor", "quant_algo", modelopt("W4A8_AWQ")),
        ("compressed_int4", "format", compressed("marlin-24")),
        ("compressed_int4", "weight_packed", PACKED(ints(3, 16))),
        ("compressed_int4", "config_groups", PACKED(ints(4, 16), ints(4, 20))),
        ("compressed_int4", "transform_config", PACKED(ints(4, 16)) | {"transform_config": ONLINE}),
        ("compressed_int8", "quant_method", fp8()),
    ],
)
def test_settings_that_are_unknown_or_do_not_fit_are_named(form, name, config, rng):
    with refused(name):
        from_checkpoint([FORMATS[form].draw(rng)[0]], config)


@pytest.mark.parametrize(
    ("form", "name", "change"),
    [
        ("gptq_v2", "experts", {"g_idx": np.arange(48) % 3}),
        ("gptq_v2", "g_idx", {"g_idx": np.arange(48) // 8}),
        ("gpt_oss", "experts", {"bias": np.ones(13)}),
        ("gpt_oss", "blocks", {"blocks": np.ones((2, 13, 3, 16), "u1")}),
        ("gpt_oss", "blocks", {"blocks": np.ones((13, 0, 16), "u1")}),
        ("gpt_oss", "scales", {"scales": np.ones((13, 3), "f4")}),
        ("compressed_mxfp4", "weight_scale", {"weight_scale": np.ones((13, 6), "u1")}),
        ("compressed_mxfp4", "experts", {"weight_packed": np.ones((13, 20), "u1")}),
        ("modelopt_nvfp4", "weight_scale", {"weight_scale": np.ones((13, 5), "f4")}),
        ("modelopt_nvfp4", "weight_scale_2", {"weight_scale_2": [1.0, 2.0]}),
        ("modelopt_nvfp4", "experts", {"weight_global_scale": [1.0]}),
        ("fp8_blocks", "weight", {"weight": np.ones((131, 300), jnp.float8_e5m2)}),
        ("fp8_blocks", "weight", {"weight": np.ones((131, 300), jnp.float8_e4m3fnuz)}),
        ("fp8_blocks", "weight_scale_inv", {"weight_scale_inv": np.ones((2, 1, 3, 1))}),
        ("fp8_blocks", "weight_scale_inv", {"weight_scale_inv": np.ones((2, 3), "i4")}),
        ("fp8_blocks", "weight_zero_point", {"weight_zero_point": np.ones((2, 3))}),
        ("fp8_blocks", "experts", {"weight": np.ones((131, 300), "f2"), "weight_scale_inv": None}),
        ("compressed_int8", "weight_zero_point", {"weight_zero_point": np.ones((13, 1), "i1")}),
        ("compressed_int8", "weight", {"weight": np.ones((2, 13, 42), "i1")}),
    ],
)
def test_tensors_that_are_unknown_or_do_not_fit_are_named(form, name, change, rng):
    with refused(name):
        from_checkpoint([FORMATS[form].draw(rng)[0] | change], FORMATS[form].config)


@pytest.mark.parametrize(
    ("form", "name", "config"),
    [
        ("awq", "quantization_config", None),
        ("awq", "group_size", AWQ | {"group_size": None}),
        ("fp8_blocks", "weight_block_size", fp8()),
        ("gptq", "g_idx", gptq(desc_act=True)),
        ("compressed_int4", "g_idx", PACKED(ints(4, 16, actorder="group"))),
        ("compressed_int8", "weight_zero_point", NAIVE(ints(8, 16, symmetric=False))),
        ("modelopt_nvfp4", "weight_scale_2", modelopt("NVFP4")),
        ("compressed_nvfp4", "weight_global_scale", compressed("nvfp4-pack-quantized")),
        ("fp8_tensor", "weight_scale", fp8()),
    ],
)
def test_nothing_that_is_missing_is_guessed(form, name, config, rng):
    with refused(name, 161001):
        from_checkpoint([FORMATS[form].draw(rng)[0] | {name: None}], config)


def test_bytes_are_fp8_only_if_the_config_has_it():
    with refused("weight"):
        from_checkpoint([{"weight": octets("38"), "weight_scale": 1.0}], NAIVE(ints(8)))


def test_mistakes_in_the_list(rng):
    first, narrower = (draw_fp4(rng, "gpt_oss", n=n)[0] for n in (8, 7))
    for experts in (first, [], [[first]], 3, [first, narrower], [first, draw_fp8(rng)[0]]):
        with refused("experts"):
            from_checkpoint(experts, fp8(128, 128))
    with refused("blocks"):
        jax.jit(lambda x: from_checkpoint([x], MXFP4))(first)


@each_format
def test_an_experts_tensors_are_let_go_before_the_next_are_read(form, rng):
    held = []

    def load():
        assert not any(reference() is not None for reference in held)
        tensors = {name: np.array(x) for name, x in form.draw(rng)[0].items()}
        held.extend(map(weakref.ref, tensors.values()))
        return tensors

    assert from_checkpoint((load() for _ in range(3)), form.config).shape[0] == 3


@pytest.mark.extended
def test_peak_memory_is_near_the_results_size():
    program = """
import re, jax, numpy as np, jaxaclnn

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

def read(count):
    shapes = {"blocks": (1536, 64, 16), "scales": (1536, 64)}
    experts = ({k: np.ones(x, "u1") for k, x in shapes.items()} for _ in range(count))
    return jax.block_until_ready(jaxaclnn.from_checkpoint(experts, {"quant_method": "mxfp4"}))

jax.config.update("jax_platforms", "cpu")
read(1)
before = peak()
size = sum(x.nbytes for x in jax.tree.leaves(read(64)))
assert 0.8 * size < peak() - before < 1.2 * size, (size, peak() - before)
"""
    manual.run([program])
