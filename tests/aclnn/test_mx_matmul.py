"""CANN's MXFP8 matmul on every back end: its scale layout, and what it accepts and refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaclnn import aclnn
from jaxaclnn.aclnn import quant_batch_matmul_inplace_add as inplace_add
from tests.mx import oracle
from tests.mx.harness import each_backend, traits
from tests.mx.oracle import E4M3, E5M2
from tests.support import refused


@each_backend
@pytest.mark.parametrize(
    ("k", "values", "x1_scale", "x2_scale", "y", "want"),
    [
        (70, (1, 2), [[[127, 128]], [[130, 255]]], [[[126, 127]], [[125, 255]]], 1, [185]),
        (70, (1, 1), [[[127, 128]], [[129, 255]]], [[[127, 127]]] * 2, 257, [377]),
        (
            128,
            (1, 1),
            [[[127, 128], [129, 130]], [[131, 132], [133, 134]]],
            [[[127, 127]]] * 2,
            0,
            [1632, 6528],
        ),
        (32, (2, 2), [[[0, 0]]], [[[254, 0]]], 0, [128]),
        (16, (1, 1), [[[255, 127], [127, 255]]], [[[127, 255]]], 0, [np.nan, 16]),
    ],
)
def test_worked_examples(backend, k, values, x1_scale, x2_scale, y, want):
    x1, x2 = np.full((k, len(want)), values[0], E4M3), np.full((k, 1), values[1], E5M2)
    scales = np.uint8(x1_scale), np.uint8(x2_scale).view(jnp.float8_e8m0fnu)
    got = inplace_add(x1, x2, *scales, np.full((len(want), 1), y, "f4"), implementation=backend)
    np.testing.assert_array_equal(got[:, 0], want)


@each_backend
@pytest.mark.parametrize("k", [16, 70, 128])
def test_quantized_data_into_a_donated_buffer(backend, k, rng):
    k, m, n = traits(backend).longer(k, 33, 40)
    lhs, rhs = (oracle.quantize(rng.standard_normal((k, columns)) ** 5) for columns in (m, n))
    scales = [aclnn.paired_scales(x) for x in (lhs, rhs)]
    last_slot = np.asarray(scales[0]).view("u1")[-1, :, 1]
    np.testing.assert_array_equal(last_slot, lhs.scales[-1] if k % 64 == 0 else 0)
    start = rng.standard_normal((m, n), "f4")
    y = jnp.array(start)
    address = y.unsafe_buffer_pointer()
    add = jax.jit(inplace_add, donate_argnums=4, static_argnames="implementation")
    got = add(lhs.elements, rhs.elements, *scales, y, implementation=backend)
    oracle.assert_product(got, start, lhs, rhs)
    assert got.unsafe_buffer_pointer() == address


def call(k=512, m=128, n=256, types=(E4M3, E4M3), **change):
    arrays = {"x1": np.ones((k, m), types[0]), "x2": np.ones((k, n), types[1])}
    for name, columns in (("x1_scale", m), ("x2_scale", n)):
        arrays[name] = np.full((-(-k // 64), columns, 2), 127, "u1")
    return inplace_add(**arrays | {"y": np.ones((m, n), "f4")} | change)


@pytest.mark.parametrize(
    "change",
    [
        {"strict": True},
        {"types": (E5M2, E5M2)},
        {"types": (E4M3, E5M2)},
        {"m": 0},
        {"n": 0},
        {"group_size": 0},
        {"group_size": 4295032864},
        {"group_size": 32 - 2**48},
    ],
)
def test_accepted(change):
    want = np.full((change.get("m", 128), change.get("n", 256)), 513)
    np.testing.assert_array_equal(call(**change), want)


@pytest.mark.parametrize("m", [128, 0])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("x1", {"x1": np.ones((1, 512, 128), E4M3)}),
        ("x1", {"types": ("f2", "f2")}),
        ("x1", {"k": 0}),
        ("x2", {"x2": np.ones((448, 256), E4M3)}),
        ("x2_scale", {"x2_scale": np.ones((8, 256, 3), "u1")}),
        ("x2_scale", {"x2_scale": np.ones((16, 256, 2), "u1")}),
        ("x2_scale", {"x2_scale": np.ones((8, 256, 2), "f4")}),
        ("y", {"y": np.ones((1, 256), "f4")}),
        ("y", {"y": np.ones((128, 256), "f2")}),
        ("group_size", {"group_size": 111}),
        ("group_size", {"group_size": 32 + (2 << 16)}),
        ("group_size", {"group_size": 32 + (2 << 32)}),
        ("group_size", {"group_size": 0, "k": 32}),
        ("transpose_x1", {"transpose_x1": False}),
        ("transpose_x1", {"transpose_x1": False, "transpose_x2": True}),
        ("transpose_x2", {"transpose_x2": True}),
    ],
)
def test_invalid(name, change, m):
    with refused(name):
        call(m=m, **change)


@pytest.mark.parametrize("name", ["x1", "x2", "x1_scale", "x2_scale", "y"])
def test_missing(name):
    with refused(name, 161001):
        call(**{name: None}, transpose_x2=True)


def test_torch_npus_conventions_get_advice():
    x, scales = np.ones((128, 4), E4M3), np.full((2, 4, 2), 127, "u1")
    call = {"x2": x, "x2_scale": scales, "y": np.zeros((4, 4), "f4")}
    with pytest.raises(ValueError, match="not transposed views"):
        aclnn.quant_batch_matmul_inplace_add(x1=x.T, x1_scale=scales.swapaxes(0, 1), **call)
    with pytest.raises(ValueError, match="one integer, 32"):
        aclnn.quant_batch_matmul_inplace_add(x1=x, x1_scale=scales, group_size=[1, 1, 32], **call)


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("plain reshape", {"x1_scale": np.ones((16, 128), "u1")}),
        ("cannot be cast", {"x1_scale": np.ones((8, 128, 2), "f4")}),
        ("k is first", {"transpose_x2": True}),
    ],
)
def test_an_error_names_the_convention_where_the_obvious_cure_is_wrong(words, change):
    with pytest.raises(ValueError, match=words):
        call(**change)
