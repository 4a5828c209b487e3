"""The back ends of the shared suite, and the sizes at which each is put to the test."""

from typing import NamedTuple

import pytest

from jaxaclnn import GpuMXTiles, TpuMXTiles
from tests.ascend.harness import ASCEND
from tests.backends import cpu_params, each, each_with_transformation, kernel_params

BACKENDS = [
    pytest.param("xla", id="xla"),
    pytest.param("reference", id="reference"),
    *cpu_params(),
    ASCEND,
    *kernel_params("tpu", TpuMXTiles(128, 128, 256)),
    *kernel_params("gpu", GpuMXTiles(256, 128, 3)),
    *kernel_params("ampere"),
]


class Traits(NamedTuple):
    """How a test adapts to a back end."""

    tile: tuple = (0, 0, 0)  # the k, m and n that it holds at once
    tolerance: float = 1e-5

    def longer(self, *sizes):
        """k, m and n with a whole tile added to each, so that they span several."""
        return tuple(size + tile for size, tile in zip(sizes, self.tile, strict=True))


def traits(backend):
    if isinstance(backend, TpuMXTiles):
        return Traits((backend.k, backend.m, backend.n))
    if isinstance(backend, GpuMXTiles):
        return Traits((64 * backend.stages, backend.m, backend.n))
    return Traits((64, 48, 64)) if backend == "cpu" else Traits()


each_backend = each(BACKENDS)
each_backend_and_transformation = each_with_transformation(BACKENDS)
