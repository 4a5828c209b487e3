"""Arithmetic that a GPU does in a form of its own, in both forms and against NumPy."""

import jax
import numpy as np
import pytest

from jaxaclnn.core import numerics
from tests.support import scratch_bytes


@pytest.fixture(params=["cuda", "default"])
def form(request, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, **f: f[request.param](*x))
    return request.param


@pytest.mark.parametrize("segments", [0, 1, 7, 200])
def test_segment_of_rows(form, segments, rng):
    offsets = np.cumsum([0, *rng.integers(0, 3, segments)], dtype=np.int32)
    for rows in (offsets[-1], offsets[-1] + 3):
        wanted = np.searchsorted(offsets[1:], np.arange(rows), "right")
        np.testing.assert_array_equal(numerics.segment_of_rows(offsets, int(rows)), wanted)


def test_the_segments_of_a_million_rows_take_little_memory():
    offsets = jax.ShapeDtypeStruct((100,), np.int32)
    assert scratch_bytes(lambda x: numerics.segment_of_rows(x, 2**20), offsets) < 2**24


def test_sums_of_int8_products_stay_exact_past_float32s_integers(form, rng):
    if jax.default_backend() == "gpu" and form == "default":
        pytest.skip("this is the form that XLA gets wrong on a GPU")
    lhs, rhs = (rng.integers(-128, -120, shape, np.int8) for shape in ((5, 2500), (2500, 7)))
    wanted = lhs.astype(np.int64) @ rhs
    assert wanted.min() > 2**25
    np.testing.assert_array_equal(jax.jit(lambda *x: numerics.integer_dot(*x))(lhs, rhs), wanted)


def test_sorted_places_are_those_of_a_stable_sort(rng):
    keys = rng.integers(-3, 3, (4, 50), np.int32)
    wanted = keys.argsort(kind="stable").argsort()
    np.testing.assert_array_equal(numerics.sorted_places(keys), wanted)
