"""The quantizers, by their properties. tests/peers holds them to other projects' bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaclnn import (
    quantize_fp8,
    quantize_int4,
    quantize_int8,
    quantize_int8_weights,
    quantize_mxfp4,
    quantize_nvfp4,
)
from tests.moe.oracle import E2M1, pack
from tests.moe.packers import E4M3
from tests.support import assert_close, assert_same_bits, f64, refused, scratch_bytes

pytestmark = pytest.mark.optimized

# Each has groups of 32 rows or fewer, in one column.
QUANTIZERS = {
    "int4": functools.partial(quantize_int4, group_size=32),
    "int8": functools.partial(quantize_int8_weights, group_size=32),
    "mxfp4": quantize_mxfp4,
    "nvfp4": quantize_nvfp4,
    "fp8": functools.partial(quantize_fp8, block_size=(32, 1)),
}
each_quantizer = pytest.mark.parametrize("quantize", QUANTIZERS.values(), ids=QUANTIZERS)
FINITE_E4M3 = f64(np.arange(127, dtype="u1").view(E4M3))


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


def largest_of_blocks(w, rows, columns=1):
    """For each weight, the largest magnitude in its block."""
    largest = np.empty(w.shape)
    for t in range(0, w.shape[1], rows):
        for j in range(0, w.shape[2], columns):
            block = np.s_[:, t : t + rows, j : j + columns]
            largest[block] = np.abs(f64(w[block])).max((1, 2), keepdims=True)
    return largest


def assert_nearest(got, wanted, magnitudes):
    """No number of the format is nearer to what is wanted, but for float32's roundings."""
    best = np.abs(np.abs(wanted)[..., None] - magnitudes).min(-1)
    assert (np.abs(got - wanted) <= best + 1e-6 * np.abs(wanted)).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_mxfp4_has_the_ocps_scale_and_the_nearest_elements(dtype, rng):
    w = (rng.standard_normal((2, 96, 13)) * 2.0 ** np.linspace(-120, 124, 13)).astype(dtype)
    weights = quantize_mxfp4(w)
    scale = f64(weights.scale).repeat(32, 1)
    np.testing.assert_array_equal(scale, 2 ** (np.floor(np.log2(largest_of_blocks(w, 32))) - 2))
    assert_nearest(f64(weights.dequantize()) / scale, f64(w) / scale, E2M1[:8])


def test_fp4s_ties_go_to_even_codes():
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7]
    w = np.float32([ties, np.negative(ties)] * 2).reshape(1, 32, 1)
    assert quantize_mxfp4(w).dequantize()[0, :8, 0].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]
    np.testing.assert_array_equal(quantize_mxfp4(-w).dequantize(), -quantize_mxfp4(w).dequantize())


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_nvfp4_has_the_nearest_scales_and_elements(dtype, rng):
    w = (rng.standard_normal((2, 48, 13)) * 2.0 ** np.linspace(-20, 0, 13)).astype(dtype)
    weights = quantize_nvfp4(w)
    factor, scale = f64(weights.factor), f64(weights.scale).repeat(16, 1)
    assert_close(factor, largest_of_blocks(w, 48, 13)[:, :1] / (6 * 448), 1e-6)
    assert_nearest(scale, largest_of_blocks(w, 16) / 6 / factor, FINITE_E4M3[1:])
    step = scale * factor
    assert_nearest(f64(weights.dequantize()) / step, f64(w) / step, E2M1[:8])


@pytest.mark.parametrize("block_size", [(16, 5), (128, 128), (None, 1), (None, None), (1, 1)])
def test_fp8_has_each_blocks_largest_at_448_and_the_nearest_elements(block_size, rng):
    w = rng.standard_normal((2, 41, 13), "f4")
    weights = quantize_fp8(w, block_size=block_size)
    scale = largest_of_blocks(w, *(size or 41 for size in block_size)) / 448
    assert_nearest(f64(weights.values.view(E4M3)), w / scale, FINITE_E4M3)
    assert_close(weights.dequantize(), f64(weights.values.view(E4M3)) * scale, 1e-6)


@each_quantizer
def test_zeros_stay_zeros(quantize):
    w = np.zeros((2, 64, 3), "f4")
    w[0, 0, 0] = 1
    assert_close(quantize(w).dequantize(), w, 1e-6)


@each_quantizer
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_bad_weight_spoils_only_its_own_group(quantize, bad, rng):
    w = rng.standard_normal((2, 64, 3), "f4")
    w[1, 63, 2] = 0
    want = f64(quantize(w).dequantize())
    w[1, 63, 2] = bad
    weights = quantize(w)
    want[1, -64 // weights.scale.shape[1] :, 2] = np.nan
    np.testing.assert_array_equal(f64(weights.dequantize()), want)


@each_quantizer
def test_stacked_layers_go_through_vmap_and_grad_raises(quantize, rng):
    w = rng.standard_normal((2, 2, 32, 3), "f4")
    last = jax.tree.map(lambda x: x[1], jax.jit(jax.vmap(quantize))(w))
    assert_same_bits(last, quantize(w[1]))
    with pytest.raises(NotImplementedError, match="gradient"):
        jax.grad(lambda w: quantize(w).dequantize().sum())(w[0])


@each_quantizer
def test_scratch_does_not_grow_with_the_experts(quantize):
    few, many = (jax.ShapeDtypeStruct((e, 256, 256), jnp.float32) for e in (2, 32))
    assert scratch_bytes(quantize, many) < 1.1 * scratch_bytes(quantize, few)


@pytest.mark.parametrize(
    ("name", "quantize", "shape"),
    [
        *(("w", quantize, (32, 8)) for quantize in QUANTIZERS.values()),
        *(("w", quantize, (1, 0, 8)) for quantize in QUANTIZERS.values()),
        ("group_size", QUANTIZERS["int4"], (1, 48, 8)),
        ("w", quantize_mxfp4, (1, 48, 8)),
        ("w", quantize_nvfp4, (1, 24, 8)),
        *(
            ("block_size", functools.partial(quantize_fp8, block_size=size), (1, 48, 8))
            for size in (16, (16,), (24, 1), (16, 0))
        ),
    ],
)
def test_refusals(name, quantize, shape):
    with refused(name):
        quantize(np.ones(shape, "f4"))
