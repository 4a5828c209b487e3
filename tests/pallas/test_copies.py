"""That the interpreted `cp.async` shows a missing wait, on which the suites rely."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaclnn import AmpereAttentionTiles, varlen_attention
from jaxaclnn.core import compat

if not compat.HAS_INTERPRETERS:
    pytest.skip("older interpreters lack instructions", allow_module_level=True)

from jaxaclnn.attention.ampere import pipeline
from jaxaclnn.pallas import gpu
from jaxaclnn.pallas.copies import Copies
from jaxaclnn.pallas.inline import Window

pytestmark = pytest.mark.extended

X = np.arange(64 * 32, dtype=np.float32).reshape(2, 32, 32)


def seen_after_waiting(pending, rows=32):
    """Two slots, each filled by a group of its own."""

    def kernel(x, out, copies):
        def fill(slot, copy):
            copy("x", slot, Window(x, 32 * slot, 0, rows))

        copies.begin(*(functools.partial(fill, slot) for slot in (0, 1)))
        copies.wait(pending)
        out[...] = copies.buffers["x"][...]

    shape = jax.ShapeDtypeStruct(X.shape, X.dtype)
    scratch = [Copies.scratch({"x": shape}, True)]
    options = {"out_shape": shape, "grid": {"block": 1}, "scratch_shapes": scratch}
    return gpu.launch(kernel, [X.reshape(64, 32)], name="copy", interpret=True, **options)


@pytest.mark.parametrize("pending", [0, 1, 2])
def test_a_copy_is_nan_until_its_wait(pending):
    wanted = X.copy()
    wanted[2 - pending :] = np.nan
    np.testing.assert_array_equal(seen_after_waiting(pending), wanted)


def test_rows_that_are_not_wanted_are_zero():
    wanted = X.copy()
    wanted[:, 5:] = 0
    np.testing.assert_array_equal(seen_after_waiting(0, rows=5), wanted)


def test_a_wait_left_out_of_attention_spoils_its_gradient(monkeypatch):
    def total(key, x):
        tiles = AmpereAttentionTiles((64, 64), (64, 64), (64, 64), interpret=True)
        return varlen_attention(x, key, x, [0, 8], implementation=tiles).sum()

    x = jnp.asarray(X[0, :8, None] / 256, jnp.bfloat16)
    assert jnp.isfinite(jax.grad(total)(x, x)).all()
    monkeypatch.setattr(pipeline.Share, "await_late", lambda _: None)
    jax.clear_caches()
    assert jnp.isnan(jax.grad(total)(x, x)).all()
    jax.clear_caches()
