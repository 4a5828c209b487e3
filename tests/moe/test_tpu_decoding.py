"""The paths of the TPU's decoding that the shared suite's sizes leave out, and its refusals."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape

from jaxaclnn import grouped_matmul
from jaxaclnn.core import compat
from jaxaclnn.moe.problem import Combine, Problem
from jaxaclnn.moe.weights import described
from tests.backends import kernel_params
from tests.moe import oracle
from tests.moe.harness import TPU_TILES
from tests.moe.packers import E4M3, E8M0
from tests.moe.test_formats import assert_both_passes
from tests.support import assert_close, f64

pytestmark = pytest.mark.skipif(not compat.HAS_KERNELS, reason="this jax has no kernels")
BF16 = jnp.dtype(jnp.bfloat16)
on_tpu = pytest.mark.parametrize("backend", kernel_params("tpu", TPU_TILES))

# Transposed, each has two blocks of k, which fetch their own scales or all of them.
LARGE = {
    "own_groups": lambda rng: oracle.draw_fp4(rng, "mxfp4", (5, 1120, 24)),
    "own_groups_and_steps": lambda rng: oracle.draw_fp8(rng, (5, 1100, 3100), 128, E8M0),
    "groups_across_blocks": lambda rng: oracle.draw_weights(rng, "int4", (5, 1152, 2056), 12, True),
    "long_groups": lambda rng: oracle.draw_fp8(rng, (5, 1300, 24), 256, BF16),
    "one_group": lambda rng: oracle.draw_fp8(rng, (5, 1100, 24), 1100, E8M0),
}


@on_tpu
@pytest.mark.parametrize("kind", LARGE)
def test_several_blocks_and_steps(backend, kind, rng):
    assert_both_passes(backend, BF16, rng, *LARGE[kind](rng))


@on_tpu
def test_the_smallest_groups_with_the_combine_outside_the_kernel(backend, rng):
    weights = oracle.draw_weights(rng, "int8", (5, 72, 24), 9, True)
    assert_both_passes(replace(backend, fuse_combine=False), BF16, rng, *weights)


@pytest.mark.parametrize("backend", kernel_params("tpu"))
def test_default_tiles(backend, rng):
    assert_both_passes(backend, BF16, rng, *oracle.draw_fp4(rng, "nvfp4", (5, 1040, 24)))


@on_tpu
def test_a_transposed_product_with_a_combine_and_experts_that_span_blocks(backend, rng):
    from jaxaclnn.moe.tpu.passes import forward

    sizes, m = [70, 0, 75], 200
    weights, real = oracle.draw_fp4(rng, "mxfp4", (3, 64, 40))
    x, (index, *factors) = (
        oracle.draw_rows(rng, BF16, (m, 40)),
        oracle.draw_routing(rng, sizes, m, 7),
    )
    combine = Combine(np.int32(np.where(np.isnan(factors[0]), -1, index)), factors[1], 7)
    offsets = np.cumsum([0, *sizes], dtype="i4")
    problem = Problem(x, described(weights), offsets, factors[0], combine, transposed=True)
    got = jax.jit(functools.partial(forward, tiles=backend))(problem)
    assert_close(got, oracle.finalize(x, real.mT, sizes, index, 7, *factors))


@pytest.mark.stand_in("interpreter")
@pytest.mark.sampled
@pytest.mark.parametrize("native_e4m3", [False, True])
def test_every_e4m3_code_as_each_chip_widens_it(native_e4m3):
    from jaxaclnn.moe.tpu.formats import element_values

    stored = (np.arange(256) + 37 * np.arange(128)[:, None]).astype("u1").view(E4M3)
    got = jax.jit(functools.partial(element_values, "e4m3", native_e4m3=native_e4m3))(stored)
    np.testing.assert_array_equal(f64(got), f64(stored))


@pytest.mark.parametrize(
    ("dtype", "draw", "reason"),
    [
        ("f4", lambda rng: oracle.draw_fp8(rng, (2, 256, 8)), "must be bfloat16, not float32"),
        ("f2", lambda rng: oracle.draw_fp8(rng, (2, 256, 8)), "must be bfloat16, not float16"),
        (BF16, lambda rng: oracle.draw_fp8(rng, (2, 256, 8), 128, "f2"), "float16 scales"),
        (BF16, lambda rng: oracle.draw_weights(rng, "int4", (2, 24, 8), 2), "groups of 12 rows"),
        (BF16, lambda rng: oracle.draw_fp8(rng, (2, 2**16, 8)), "VMEM"),
    ],
)
def test_refusals(dtype, draw, reason, rng):
    weights, _ = draw(rng)
    multiply = functools.partial(grouped_matmul, implementation="pallas_tpu_interpret")
    with pytest.raises(NotImplementedError, match=reason):
        jax.eval_shape(multiply, Shape((4, weights.shape[1]), dtype), weights, np.int32([1, 3]))
