"""The GPU launcher, and that its interpreter catches the faults that the suites rely on it for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxaclnn.core import compat

if not compat.HAS_INTERPRETERS:
    pytest.skip("older interpreters do not raise on a race", allow_module_level=True)

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.pallas import gpu
from tests.compat import forget_failed_effects, reset_gpu_interpreter
from tests.pallas import interpreter
from tests.support import on_ranks

interpreter.adapt()

pytestmark = pytest.mark.extended

X = np.arange(2 * 64 * 64, dtype=np.float32).reshape(128, 64)


def doubled(x, *, omit=None):
    """One warpgroup loads a block and another doubles and stores it."""

    def kernel(x_gmem, out_gmem, x_smem, out_smem, loaded):
        rows = pl.ds(lax.axis_index("block") * 64, 64)

        @pl.when(gpu.warpgroup() == 0)
        def _():
            plgpu.copy_gmem_to_smem(x_gmem.at[rows], x_smem, loaded)

        @pl.when(gpu.warpgroup() == 1)
        def _():
            if omit != "wait":
                plgpu.barrier_wait(loaded)
            if omit != "write":
                out_smem[...] = 2 * x_smem[...]
            if omit != "commit":
                plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(out_smem, out_gmem.at[rows])
            plgpu.wait_smem_to_gmem(0)
            if omit == "wait":
                plgpu.barrier_wait(loaded)

    block = gpu.swizzled((64, 64), x.dtype)
    return gpu.launch(
        kernel,
        [x],
        name="doubled",
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid={"block": len(x) // 64},
        warpgroups=2,
        scratch_shapes=[block, block, plgpu.Barrier()],
        interpret=True,
    )


@pytest.mark.parametrize("x64", [False, True])
def test_a_sound_kernel_passes(x64):
    with jax.enable_x64(x64):
        np.testing.assert_array_equal(jax.jit(doubled)(X), 2 * X)


@pytest.fixture
def forget_the_failure():
    yield
    forget_failed_effects()
    reset_gpu_interpreter()


@pytest.mark.usefixtures("forget_the_failure")
@pytest.mark.parametrize("omit", ["wait", "commit"])
def test_a_planted_race_fails(omit):
    with pytest.raises(Exception, match=r"(?i)race detected"):
        jax.block_until_ready(doubled(X, omit=omit))


def test_unwritten_memory_is_nan():
    assert np.isnan(doubled(X, omit="write")).all()


def test_a_copy_past_the_end_of_an_axis_of_one_tile_lands_on_it_as_on_a_gpu():
    def kernel(out, block):
        for number in range(2):
            block[...] = jnp.full(block.shape, number + 1, block.dtype)
            plgpu.commit_smem()
            left = (lax.axis_index("block") + number) * 64
            plgpu.copy_smem_to_gmem(block, out.at[:, pl.ds(left, 64)])
            plgpu.wait_smem_to_gmem(0)

    out = jax.ShapeDtypeStruct((64, 64), jnp.float16)
    options = {"out_shape": out, "scratch_shapes": [gpu.swizzled(out.shape, out.dtype)]}
    got = gpu.launch(kernel, [], name="past", grid={"block": 1}, interpret=True, **options)
    np.testing.assert_array_equal(got, 2)


def test_results_vary_as_the_operands_do():
    def on_each_device(x):
        out = doubled(x)
        assert jax.typeof(out).manual_axis_type.varying == {"rows"}
        return out

    mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(
        on_each_device, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows")
    )
    np.testing.assert_array_equal(jax.jit(mapped)(X), 2 * X)


def test_each_device_updates_its_own_ref():
    def increment(ref):
        ref[...] += 1

    def on_each_device(x):
        ref = jax.new_ref(x)
        gpu.launch(increment, [ref], name="increment", grid={"block": 1}, interpret=True)
        return jax.freeze(ref)

    np.testing.assert_array_equal(
        on_ranks(on_each_device, 8)(X.reshape(8, -1)).ravel(), X.ravel() + 1
    )


def test_a_grid_that_cuda_cannot_launch_is_refused():
    with pytest.raises(NotImplementedError, match="too large"):
        gpu.launch(print, [], name="wide", grid={"slow": 2**16, "fast": 1}, interpret=True)


def test_too_few_threads_for_the_interpreter_are_refused(monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "12")
    gpu.require_interpreter(11)
    with pytest.raises(NotImplementedError, match="there are 12: set PJRT_NPROC"):
        gpu.require_interpreter(12)
