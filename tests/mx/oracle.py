"""MXFP8 in NumPy float64, which holds every scaled value exactly."""

import ml_dtypes
import numpy as np

from jaxaclnn import MXArray
from tests.support import f64

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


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
    got, finite = f64(got), np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    assert (np.abs(got[finite] - want[finite]) <= allowed[finite]).all()
