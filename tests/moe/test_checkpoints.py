"""The readers of single int4 formats, against packers written from each one's description."""

import contextlib
import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jaxaclnn
from jaxaclnn import Int4Weights, from_awq, from_compressed_tensors, from_gptq, from_vllm_ascend
from tests.moe.packers import draw_int4 as draw
from tests.support import assert_close, f64, refused

CONVERTERS = {
    "compressed": from_compressed_tensors,
    "compressed_asymmetric": from_compressed_tensors,
    "gptq": functools.partial(from_gptq, checkpoint_format="gptq"),
    "gptq_v2": functools.partial(from_gptq, checkpoint_format="gptq_v2"),
    "awq": from_awq,
    "ascend_packed": from_vllm_ascend,
    "ascend_bytes": from_vllm_ascend,
}


@pytest.mark.parametrize("layout", CONVERTERS)
@pytest.mark.parametrize("size", [48, 16])
def test_real_weights_survive(layout, size, rng):
    experts, real = zip(*(draw(rng, layout, size=size) for _ in range(2)), strict=True)
    weights, x = CONVERTERS[layout](experts), rng.integers(-128, 128, (2, 48), "i1")
    assert_close(weights.dequantize(), real, 1e-7)
    assert (weights.offset is None) == layout.endswith(("compressed", "packed", "bytes"))
    assert_close(jaxaclnn.grouped_matmul(x, weights, [1, 1]), np.einsum("ek,ekn->en", f64(x), real))


def test_a_gptq_zero_point_of_0_borrows_from_its_neighbour():
    words = {"qweight": np.full((1, 8), 0x88888888, "u4"), "qzeros": np.int32([[0x7777776F]])}
    weights = CONVERTERS["gptq"]([words | {"scales": np.ones((1, 8), "f2")}])
    assert weights.dequantize().tolist() == [[[8] + [0] * 7] * 8]


@pytest.mark.parametrize("word", [0x88888888, 0x77777777, 0x12345678])
def test_gptqs_convention_is_never_guessed(word, rng):
    tensors = draw(rng, "gptq")[0] | {"qzeros": np.full((3, 2), word, "u4")}
    with refused("checkpoint_format", 161001):
        from_gptq([tensors])
    with refused("checkpoint_format"):
        from_gptq([tensors], checkpoint_format="marlin")


@pytest.mark.parametrize("layout", CONVERTERS)
def test_no_tensor_or_argument_is_passed_over(layout, rng):
    convert, tensors = CONVERTERS[layout], draw(rng, layout)[0] | {"bias": np.zeros(16)}
    before = convert([tensors]).dequantize()
    for name in (*tensors, "unknown"):
        changed = tensors | {name: np.asarray(tensors.get(name, 0)) + 9}
        with contextlib.suppress(jaxaclnn.AclnnError):
            assert (convert([tensors, changed]).dequantize()[1:] != before).any(), name
    with refused("group_size"):
        convert([tensors], group_size=8)


def test_a_scale_bias_of_zeros_is_a_placeholder_and_tiny_scales_keep_theirs(rng):
    tensors, real = draw(rng, "ascend_packed")
    zeros = tensors | {"scale_bias": np.zeros((16, 1))}
    assert_close(from_vllm_ascend([zeros]).dequantize(), [real], 1e-7)
    from_vllm_ascend([tensors | {x: tensors[x] / 2**20 for x in ("weight_scale", "scale_bias")}])


BYTES, FP8 = np.ones((8, 16), "u1"), np.ones((8, 2), jnp.float8_e4m3fn)


@pytest.mark.parametrize(
    ("cause", "tensors"),
    [
        ("got NVFP4", {"weight_packed": BYTES, "weight_scale": FP8, "weight_global_scale": [1.0]}),
        ("got NVFP4", {"weight": BYTES, "weight_scale": FP8, "weight_scale_2": 1.0}),
        ("MXFP4", {"weight_packed": BYTES, "weight_scale": BYTES[:, :1]}),
        ("FP8", {"weight": FP8, "weight_scale": [1.0]}),
    ],
)
def test_other_formats_are_named(cause, tensors):
    with pytest.raises(jaxaclnn.AclnnError, match=f"{cause}.*from_checkpoint"):
        from_compressed_tensors([tensors])


@pytest.mark.parametrize("layout", CONVERTERS)
def test_a_bias_of_zeros_is_no_bias(layout, rng):
    tensors, real = draw(rng, layout)
    weights = CONVERTERS[layout]([tensors | {"bias": np.zeros(16, "f2")}])
    assert_close(weights.dequantize(), [real], 1e-7)


def test_joining_gate_and_up(rng):
    (gate, first), (up, second) = draw(rng, "compressed"), draw(rng, "awq", n=8)
    parts = [from_compressed_tensors([gate]), from_awq([up])]
    assert_close(Int4Weights.concatenate(parts).dequantize(), [np.hstack([first, second])], 1e-7)
    for bad in (parts[0], [parts[0], from_awq([up, up])]):
        with refused("parts"):
            Int4Weights.concatenate(bad)


@pytest.mark.parametrize(
    ("layout", "name", "change"),
    [
        ("gptq", "experts", {"g_idx": np.arange(48) % 3}),
        ("gptq", "experts", {"bias": np.ones(16)}),
        ("gptq", "qzeros", {"qzeros": np.ones((3, 4), "i4"), "qweight": np.ones((12, 16), "i4")}),
        ("awq", "qweight", {"qweight": np.ones((6, 16), "i4")}),
        ("compressed", "weight_packed", {"weight_packed": np.ones((16, 12), "i4")}),
        ("compressed", "weight_packed", {"weight_packed": np.ones((16, 6), "i2")}),
        ("compressed", "weight_scale", {"weight_scale": np.ones((2, 3))}),
        ("compressed", "experts", {"weight_g_idx": np.arange(48)[::-1] // 16}),
        ("ascend_bytes", "weight", {"weight": np.full((16, 48), 9, "i1")}),
        ("ascend_packed", "weight_offset", {"weight_offset": np.ones((16, 1))}),
        ("ascend_packed", "scale_bias", {"weight_scale_second": None}),
    ],
)
def test_what_cannot_be_held_is_refused(layout, name, change, rng):
    with refused(name):
        CONVERTERS[layout]([draw(rng, layout)[0] | change])


def test_shapes_that_may_hide_a_short_last_group_need_the_group_size(rng):
    tensors, real = draw(rng, "compressed", size=24)  # 24 + 24, or 32 + 16
    with refused("group_size", 161001):
        from_compressed_tensors([tensors])
    with refused("group_size"):
        from_compressed_tensors([tensors], group_size=16)
    assert_close(from_compressed_tensors([tensors], group_size=24).dequantize(), [real])
    tensors, real = draw(rng, "awq", k=40, size=16)
    with refused("group_size", 161001):
        from_awq([tensors])
    assert_close(from_awq([tensors], group_size=16).dequantize(), [real], 0)


def test_other_mistakes(rng):
    tensors, smaller = draw(rng, "awq")[0], draw(rng, "awq", n=8)[0]
    for experts in (tensors, [], [tensors, smaller]):
        with refused("experts"):
            from_awq(experts)
    with pytest.raises(jaxaclnn.AclnnError, match=r"got GPTQ or AWQ.*from_checkpoint"):
        from_compressed_tensors([tensors])
    with refused("weight_shape", 161001):
        from_compressed_tensors([draw(rng, "compressed")[0] | {"weight_shape": None}])
