"""Packing and the quantizers."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxaclnn import Int4Weights, quantize_int4, quantize_int8, quantize_int8_weights
from tests.moe.oracle import pack
from tests.support import assert_close, f64, refused

pytestmark = pytest.mark.optimized


def test_the_bit_layout():
    words = np.array([[[0x7F1098E2, 0x80000000]]], np.uint32)
    weights = Int4Weights.from_packed(words, np.ones((1, 1, 16)))
    assert weights.unpack().ravel().tolist() == [2, -2, -8, -7, 0, 1, -1, 7] + [0] * 7 + [-8]


@pytest.mark.parametrize("group_size", [None, 1, 16])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_no_weight_moves_by_more_than_half_a_step(group_size, dtype, rng):
    w = rng.standard_normal((3, 48, 24)).astype(dtype)
    w[0, :, 0], w[1] = 0, np.abs(w[1])
    weights, size = quantize_int4(w, group_size=group_size), group_size or 48
    step = np.repeat(f64(weights.scale), size, 1)
    largest = np.repeat(np.abs(f64(w)).reshape(3, -1, size, 24).max(2), size, 1)
    assert (np.abs(step) <= largest / 7 * 1.000001).all()
    assert (np.abs(f64(weights.unpack()) * step - f64(w)) <= np.abs(step) * 0.50001).all()
    np.testing.assert_array_equal(weights.packed, pack(weights.unpack()))
    assert_close(weights.dequantize(), f64(weights.unpack()) * step)


def test_weights_already_on_the_grid_survive():
    grid = np.arange(-8, 8, dtype="f4")
    w = np.stack([grid, -grid / 4, grid.clip(-7)], 1)[None]
    np.testing.assert_array_equal(quantize_int4(w).dequantize(), w)


@pytest.mark.parametrize("group_size", [None, 16])
def test_int8_weights_move_by_at_most_half_a_step(group_size, rng):
    w, size = rng.standard_normal((2, 48, 5), "f4"), group_size or 48
    w[0, :, 0], w[1, 0, 1] = 0, np.inf
    weights = quantize_int8_weights(w, group_size=group_size)
    step = np.repeat(np.abs(f64(w)).reshape(2, -1, size, 5).max(2), size, 1) / 127
    error, finite = np.abs(f64(weights.dequantize()) - w), np.isfinite(step)
    assert (error <= step * 0.5001)[finite].all() and np.isnan(error[~finite]).all()
    with refused("group_size"):
        quantize_int8_weights(w, group_size=5)


def test_activations(rng):
    x = rng.standard_normal((5, 33)).astype("f4")
    x[1] = 0
    values, scale = quantize_int8(x)
    assert values.dtype == np.int8
    assert_close(scale, np.abs(x).max(1) / 127, 2**-23)
    step = f64(scale)[:, None]
    assert (np.abs(f64(values) * step - x) <= step * 0.5001).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_number_spoils_only_its_own_scale(bad):
    x = np.ones((4, 2), "f4")
    x[1, 0] = bad
    assert np.isnan(quantize_int8(x)[1]).tolist() == [False, True, False, False]
    scale = quantize_int4(x[None], group_size=2).scale
    assert np.isnan(scale).ravel().tolist() == [True, False, False, False]


def test_refusals():
    words = np.zeros((2, 6, 1), "i4")
    for name, arguments in [
        ("w", (words.astype("i1"), np.ones((2, 1, 8)))),
        ("w", (words.astype("i8") + 2**32, np.ones((2, 1, 8)))),
        ("w", ([[[2**32]]], np.ones((1, 1, 8)))),
        ("scale", (words, np.ones((2, 8)))),
        ("scale", (words, np.ones((2, 4, 8)))),
        ("scale", (words, np.ones((2, 1, 8), np.int64))),
        ("offset", (words, np.ones((2, 2, 8)), np.ones((2, 1, 8)))),
    ]:
        with refused(name):
            Int4Weights.from_packed(*arguments)
    with refused("group_size"):
        quantize_int4(np.ones((1, 6, 8)), group_size=4)
    with refused("w"):
        quantize_int4(np.ones((6, 8)))
