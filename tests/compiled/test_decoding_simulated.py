"""The decoding of quantized weights as it is compiled, in the simulator.

The interpreter takes only its meaning. Hopper's kernel has the same instructions for it.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.static.formats import FORMATS, Experts, product
from jaxaclnn import grouped_matmul
from tests.compiled.simulator.launcher import simulating
from tests.compiled.test_ampere_gpu import on
from tests.moe.test_formats import assert_exact, every_code


def draw(rng, shape):
    """Any bits for signed integers, and for floats any finite code of a size that sums can hold."""
    bits = rng.integers(0, 256, (*shape.shape, shape.dtype.itemsize), "u1")
    if shape.dtype in (jnp.float8_e4m3fn, jnp.uint8):  # FP8 weights are held as bytes
        bits = np.where(bits & 127 == 127, 0, bits).astype("u1")
    elif shape.dtype == jnp.float8_e8m0fnu:
        bits = bits // 4 + 96
    elif jnp.issubdtype(shape.dtype, jnp.floating):
        return rng.standard_normal(shape.shape).astype(shape.dtype)
    return bits.view(shape.dtype)[..., 0]


def picked_weights(chip, name, transposed):
    """Each row has a single one, and so picks a row or column of its expert's decoded weights."""
    rng, experts = np.random.default_rng(0), Experts(2, 192, 272)
    weights = jax.tree.map(lambda x: draw(rng, x), FORMATS[name].shapes(experts))
    factor = getattr(weights, "factor", None)
    if factor is not None:  # or it would be rounded in the cotangent
        weights = type(weights)(weights.packed, weights.scale, 2 ** factor.round())
    real = np.asarray(weights.dequantize().astype(jnp.bfloat16), "f4")
    real = real.mT if transposed else real
    picks, expert = rng.permutation(real.shape[1])[:61], np.repeat([0, 1], [3, 58])
    function, rows, *_ = product(weights, len(picks), transposed, "pallas_gpu")
    ones = np.eye(real.shape[1], dtype=rows.dtype)[picks]
    with simulating(chip):
        got = jax.device_get(jax.jit(function)(ones, weights, np.int32([3, 58])))
    return got.astype("f4"), real[expert, picks]


@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.sampled] * (x == "NVFP4")) for x in FORMATS]
)
def test_each_weight_is_rounded_once(name, transposed):
    np.testing.assert_array_equal(*on("a100", picked_weights, name, transposed))


def first_row(chip, weights):
    x = np.eye(1, weights.shape[1], dtype=jnp.bfloat16)
    with simulating(chip):
        return jax.device_get(grouped_matmul(x, weights, [1], implementation="pallas_gpu"))[0]


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "fp8"])
def test_every_code(kind):
    weights, values, scales = every_code(kind)
    assert_exact(on("a100", first_row, weights), values, scales)
