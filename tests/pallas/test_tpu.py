"""That the TPU interpreter catches the faults that the suites rely on it for."""

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxaclnn.pallas import tpu
from tests.compat import forget_failed_effects

pytestmark = [pytest.mark.stand_in("interpreter"), pytest.mark.sampled]
X = np.arange(8 * 128, dtype=np.float32).reshape(8, 128)


def doubled(x, *, omit=None):
    def kernel(x_hbm, out_ref, buffer, arrived):
        copy = pltpu.make_async_copy(x_hbm, buffer, arrived)
        if omit != "copy":
            copy.start()
        if omit is None:
            copy.wait()
        out_ref[...] = 2 * buffer[...]
        if omit == "wait":
            copy.wait()

    return tpu.launch(
        kernel,
        [],
        [x],
        name="doubled",
        out_shape=x,
        grid=(1,),
        semantics=("arbitrary",),
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
        out_specs=pl.BlockSpec(x.shape, lambda _: (0, 0)),
        scratch_shapes=[pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA],
        interpret=True,
    )


def test_a_sound_kernel_passes():
    np.testing.assert_array_equal(doubled(X), 2 * X)


def test_unwritten_memory_is_nan():
    assert np.isnan(doubled(X, omit="copy")).all()


def test_a_planted_race_fails():
    with pytest.raises(Exception, match=r"(?i)race detected"):
        jax.block_until_ready(doubled(X, omit="wait"))
    forget_failed_effects()
    pltpu.reset_tpu_interpret_mode_state()
