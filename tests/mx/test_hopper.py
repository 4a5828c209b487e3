"""The Hopper kernel's tiles, and its ring of stages."""

import numpy as np
import pytest

from jaxaclnn import GpuMXTiles, MXArray, mx_matmul_add
from jaxaclnn.dispatch.chips import H100
from jaxaclnn.mx.hopper.tiles import default_tiles
from jaxaclnn.mx.problem import Problem
from tests.backends import kernel_params
from tests.mx import oracle
from tests.support import refused


@pytest.mark.parametrize(
    "tiles",
    [
        *kernel_params("gpu", GpuMXTiles(256, 128, 5)),
        *kernel_params("gpu", GpuMXTiles(128, 64, 3)),
    ],
)
def test_the_ring_goes_round_more_than_twice(tiles, rng):
    k = 64 * 2 * tiles.stages + 70
    lhs, rhs = (oracle.quantize(rng.standard_normal((k, n)) ** 5) for n in (tiles.m, tiles.n))
    acc = rng.standard_normal((tiles.m, tiles.n), "f4")
    oracle.assert_product(mx_matmul_add(acc, lhs, rhs, implementation=tiles), acc, lhs, rhs)


@pytest.mark.parametrize("tiles", kernel_params("gpu", GpuMXTiles(128, 64, 3)))
@pytest.mark.parametrize("m", [pytest.param(128, marks=pytest.mark.sampled), 100])
def test_a_long_sum_leaves_the_tensor_cores_in_parts(tiles, m, monkeypatch, rng):
    """With 100 rows, the first part has nothing to be added to."""
    monkeypatch.setattr("jaxaclnn.mx.hopper.kernel.TENSOR_CORE_ROWS", 128)
    lhs, rhs = (oracle.quantize(rng.standard_normal((7 * 64 - 9, n))) for n in (m, 64))
    acc = rng.standard_normal((m, 64), "f4")
    oracle.assert_product(mx_matmul_add(acc, lhs, rhs, implementation=tiles), acc, lhs, rhs)


@pytest.mark.parametrize(("m", "tile"), [(2048, (256, 128)), (1280, (256, 64)), (512, (128, 64))])
def test_small_results_get_small_tiles(m, tile):
    x = MXArray(np.empty((0, m)), None)
    tiles = default_tiles(H100, Problem(None, x, x))
    assert (tiles.m, tiles.n) == tile


@pytest.mark.parametrize(("name", "value"), [("m", 64), ("n", 256), ("stages", 2), ("stages", 6)])
def test_tiles_that_cannot_work_are_refused(name, value):
    with refused(name):
        GpuMXTiles(**{"m": 256, "n": 128, name: value})
