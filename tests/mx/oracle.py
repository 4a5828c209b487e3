"""MXFP8 in NumPy float64, which holds every scaled value exactly."""

import jax
import ml_dtypes
import numpy as np
import pytest

from jaxaclnn import GpuMXTiles, MXArray, TpuMXTiles
from tests.ascend.harness import ASCEND
from tests.backends import is_interpreted, kernel_params
from tests.support import TRANSFORMATIONS, assert_transforms, f64

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2

# A new back end joins the whole suite by joining this list.
BACKENDS = [
    *(pytest.param(name, id=name) for name in ("xla", "reference")),
    ASCEND,
    *kernel_params("tpu", TpuMXTiles(128, 128, 256)),
    *kernel_params("gpu", GpuMXTiles(256, 128, 3)),
]
each_backend = pytest.mark.parametrize("backend", BACKENDS)
# An interpreter cannot be exported; tests/compiled exports the kernels for their chips.
each_backend_transformed = pytest.mark.parametrize(
    ("backend", "transformation"),
    [
        pytest.param(*backend.values, name, id=f"{backend.id}-{name}", marks=backend.marks)
        for backend in BACKENDS
        for name in TRANSFORMATIONS
        if not (name == "export" and is_interpreted(*backend.values))
    ],
)


def sizes(backend, k, m, n):
    """For a kernel, k, m and n with a whole tile added to each, so that they span several."""
    if isinstance(backend, str):
        return k, m, n
    staged = backend.k if isinstance(backend, TpuMXTiles) else 64 * backend.stages
    return k + staged, m + backend.m, n + backend.n


def assert_transforms_on(backend, transformation, function, examples, wanted):
    gpu_interpreter = isinstance(backend, GpuMXTiles) and backend.interpret
    was_x64 = jax.config.jax_enable_x64
    if gpu_interpreter and transformation == "x64":
        jax.config.update("jax_enable_x64", True)  # its threads do not see a context manager
    try:
        assert_transforms(transformation, function, examples, wanted)
    finally:
        jax.config.update("jax_enable_x64", was_x64)


def values(x):
    codes = np.repeat(f64(x.scales), 32, x.axis).take(range(x.shape[x.axis]), x.axis)
    return f64(x.elements) * np.where(codes == 255, np.nan, 2.0 ** (codes - 127))


def quantize(x, dtype=E4M3, rounding="floor"):
    """Along axis 0 of a matrix."""
    x, largest = f64(x), float(ml_dtypes.finfo(dtype).max)
    elements, codes = np.zeros(x.shape, dtype), np.full((-(-len(x) // 32), x.shape[1]), 255, "u1")
    for j, column in np.ndindex(codes.shape):
        where = np.s_[32 * j : 32 * j + 32, column]
        peak = np.abs(x[where]).max()
        if np.isfinite(peak):
            s = -127 if peak == 0 else int(np.frexp(peak)[1] - np.frexp(largest)[1])
            s = max(s + (rounding == "ceil" and peak > largest * 2.0**s), -127)
            codes[j, column] = s + 127
            elements[where] = np.clip(x[where] / 2.0**s, -largest, largest).astype("f4")
    return MXArray(elements, codes)


def assert_product(got, acc, lhs, rhs):
    a, b = values(lhs), values(rhs)
    want = f64(acc) + a.T @ b
    allowed = 1e-5 * (np.abs(acc) + np.abs(a).T @ np.abs(b)) + 2.0**-126 * len(lhs.scales)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    assert not (np.abs(f64(got) - want) > allowed).any()
