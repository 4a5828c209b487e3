"""The TPU kernel's tiles, and the decoding that only a TPU 7x gets."""

import jax
import numpy as np
import pytest

from jaxaclnn import TpuMXTiles
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.mx.format import MXArray
from jaxaclnn.mx.problem import Problem
from jaxaclnn.mx.tpu.tiles import default_tiles
from tests.mx import oracle
from tests.support import f64, refused


@pytest.mark.stand_in("interpreter")
@pytest.mark.sampled
@pytest.mark.parametrize("native_e4m3", [False, True])
def test_every_element_decodes_under_the_outermost_ordinary_codes(native_e4m3):
    from jaxaclnn.mx.tpu import decode

    bits = (np.arange(256) + 37 * np.arange(96)[:, None]).astype("u1")  # in each byte of a word
    x = MXArray(bits.view(oracle.E4M3), np.uint8([[10], [245], [255]]).repeat(256, 1))
    got = jax.jit(lambda x: decode.values(x.elements, x.scales, native_e4m3=native_e4m3))(x)
    np.testing.assert_array_equal(f64(got), oracle.values(x))


def test_default_tiles_share_an_awkward_size_evenly():
    lhs, rhs = (MXArray(np.empty((0, columns)), None) for columns in (1100, 2100))
    assert default_tiles(Chip("TPU v6 lite"), Problem(None, lhs, rhs)) == TpuMXTiles(640, 1280, 512)


@pytest.mark.parametrize(("name", "value"), [("m", 64), ("n", 200), ("k", 128), ("k", 256.0)])
def test_tiles_that_cannot_work_are_refused(name, value):
    with refused(name):
        TpuMXTiles(**{"m": 128, "n": 128, "k": 256, name: value})
