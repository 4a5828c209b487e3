"""The quantizer and its inverse, bit for bit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaclnn import MXArray, mx_dequantize, mx_quantize
from tests.mx import oracle
from tests.mx.oracle import E4M3, E5M2
from tests.support import assert_same_bits, f64, refused

pytestmark = pytest.mark.optimized

each_type = pytest.mark.parametrize("dtype", [E4M3, E5M2])


@each_type
@pytest.mark.parametrize("rounding", ["floor", "ceil"])
@pytest.mark.parametrize("source", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_every_magnitude_subnormals_included(dtype, rounding, source, rng):
    info = jnp.finfo(source)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp - 3)
    x = rng.standard_normal((70, len(exponents))) * 2.0 ** (
        exponents - rng.integers(0, 20, (70, 1))
    )
    x[0], x[32] = 1.75 * 2.0**exponents, 1.76 * 2.0**exponents  # where the two rules part
    x[3, 5], x[40, 6], x[64:, 7] = np.nan, -np.inf, 0
    x = x.astype(source)
    got = mx_quantize(x, dtype=dtype, rounding=rounding)
    assert_same_bits(got, oracle.quantize(x, dtype, rounding))


@each_type
def test_ties_go_to_even_and_near_ties_do_not(dtype):
    grid = np.arange(124, dtype="u1").view(dtype).astype("f4")
    ties = (grid[1:] + grid[:-1]) / 2
    x = np.stack(
        [
            np.full_like(ties, jnp.finfo(dtype).max),
            ties,
            *np.nextafter(ties, [[0], [1e9]], dtype="f4"),
        ]
    )
    assert_same_bits(mx_quantize(x, dtype=dtype), oracle.quantize(x, dtype))


@pytest.mark.parametrize(
    ("x", "rounding", "code", "elements"),
    [
        ([0, 8, 64, 512], "floor", 128, [0, 4, 32, 256]),
        ([500, 17, -1, 0], "floor", 127, [448, 16, -1, 0]),
        ([500, 17, -1, 0], "ceil", 128, [256, 8, -0.5, 0]),
        ([0] * 4, "floor", 0, [0] * 4),
        ([1e-36] * 4, "floor", 0, [176] * 4),
        ([957] * 4, "floor", 128, [448] * 4),
        ([957] * 4, "ceil", 129, [240] * 4),
    ],
)
def test_worked_examples(x, rounding, code, elements):
    got = mx_quantize(x, rounding=rounding)
    assert (got.scales.tolist(), got.elements.tolist()) == ([code], elements)


@pytest.mark.parametrize("axis", [1, -1])
def test_any_axis(axis, rng):
    x = rng.standard_normal((2, 33, 70)).astype("f4")
    columns = np.moveaxis(x, axis, 0)
    want = oracle.values(oracle.quantize(columns.reshape(len(columns), -1))).reshape(columns.shape)
    round_trip = jax.jit(lambda x: mx_dequantize(mx_quantize(x, axis=axis)))
    np.testing.assert_array_equal(round_trip(x), np.moveaxis(want, 0, axis))


@pytest.mark.parametrize(("shape", "axis"), [((2, 40, 3), 0), ((2, 3, 40), 1), ((2, 1, 40), 0)])
def test_stacked_layers_give_each_layers_values(shape, axis, rng):
    layers = [oracle.quantize(np.moveaxis(x, axis, 0)) for x in rng.standard_normal(shape, "f4")]
    stacked = jax.tree.map(lambda *parts: np.moveaxis(np.stack(parts), 1, 1 + axis), *layers)
    want = np.moveaxis(np.stack([oracle.values(x) for x in layers]), 1, 1 + axis)
    for stated in (axis, axis - 2):
        got = mx_dequantize(MXArray(stacked.elements, stacked.scales, stated))
        np.testing.assert_array_equal(got, want)


def test_parts_that_disagree_are_refused():
    x = oracle.quantize(np.ones((40, 3), "f4"))
    for spoiled in (
        jax.tree.map(lambda leaf: leaf.astype("f4"), x),
        MXArray(x.elements, x.scales.astype("f4")),
        MXArray(x.elements, x.scales[:1]),
        MXArray(x.elements, x.scales, 1),
    ):
        with refused("x"):
            mx_dequantize(spoiled)


@each_type
def test_every_element_under_every_scale(dtype):
    bits, codes = np.indices((256, 256), "u1")
    x = MXArray(bits.view(dtype), codes[:8])
    with np.errstate(over="ignore", invalid="ignore"):
        want = f64(oracle.values(x).astype("f4"))
    normal = ~(np.abs(want) < 2.0**-126)
    got = f64(mx_dequantize(MXArray(x.elements, x.scales.view(jnp.float8_e8m0fnu))))
    np.testing.assert_array_equal(got[normal], want[normal])
    assert (np.abs(got[~normal]) < 2.0**-126).all()


def test_refusals():
    x = np.ones((4, 4), "f4")
    for name, value in [("axis", 2), ("dtype", jnp.int8), ("dtype", "fp8"), ("rounding", "up")]:
        with refused(name):
            mx_quantize(x, **{name: value})
    with refused("x"):
        mx_quantize(x.astype("i4"))
    with pytest.raises(NotImplementedError, match="no gradient"):
        jax.grad(lambda x: mx_dequantize(mx_quantize(x)).sum())(x)
