"""Packing and the quantizers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxaclnn
from jaxaclnn import Int4Weights, Int8Weights, quantize_int4, quantize_int8, quantize_int8_weights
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


each_kind = pytest.mark.parametrize("kind", [Int4Weights, Int8Weights])


def by_hand(kind, rng, leading, groups=2):
    """Weights [*leading, 8, 8] with offsets, their integers and their real values."""
    integers = rng.integers(-8, 8, (*leading, 8, 8), "i1")
    scale, offset = rng.integers(1, 9, (2, *leading, groups, 8)).astype("f4")
    real = integers * scale.repeat(8 // groups, -2) + offset.repeat(8 // groups, -2)
    return kind(pack(integers) if kind is Int4Weights else integers, scale, offset), integers, real


@each_kind
@pytest.mark.parametrize(("leading", "groups"), [((3, 2), 1), ((3, 2), 2), ((), 2)])
def test_leading_axes_are_kept(kind, leading, groups, rng):
    weights, integers, real = by_hand(kind, rng, leading, groups)
    assert weights.shape == real.shape
    np.testing.assert_array_equal(weights.unpack(), integers, strict=True)
    np.testing.assert_array_equal(jax.jit(kind.dequantize)(weights), real, strict=True)
    if kind is Int4Weights:
        joined = jax.jit(lambda x: kind.concatenate([x, x]).dequantize())(weights)
        np.testing.assert_array_equal(joined, np.concatenate([real, real], -1))
    with refused("weights"):
        jaxaclnn.grouped_matmul(np.ones((2, 8), "i1"), weights, [1, 1])


@each_kind
@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: jax.tree.map(lambda leaf: leaf.astype("f4"), x),
        lambda x: jax.tree.map(lambda leaf: leaf.astype("i4"), x),
        lambda x: jax.tree.map(lambda leaf: leaf.swapaxes(1, 2), x),
        lambda x: dataclasses.replace(x, scale=x.scale[:1]),
        lambda x: dataclasses.replace(x, offset=x.offset[..., :1]),
    ],
    ids=["floats", "integers", "transposed", "scale", "offset"],
)
def test_every_reader_refuses_parts_that_disagree(kind, spoil, rng):
    good, x = by_hand(kind, rng, (2,))[0], np.ones((1, 8), "f4")
    rows = x.astype("i1")
    readers = [
        (kind.__name__, kind.unpack),
        (kind.__name__, kind.dequantize),
        ("weights", lambda w: jaxaclnn.grouped_matmul(rows, w, [1, 0])),
        ("up", lambda w: jaxaclnn.expert_layer(x, [[0]], [[1]], w, good)),
        ("up", lambda w: jaxaclnn.expert_layer(x, [[0]], [[1]], (good, w), good)),
        ("down", lambda w: jaxaclnn.expert_layer(x, [[0]], [[1]], (good, good), w)),
    ]
    if kind is Int4Weights:
        readers.append(("parts", lambda w: kind.concatenate([good, w])))
    for name, read in readers:
        with refused(name):
            read(spoil(good))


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
