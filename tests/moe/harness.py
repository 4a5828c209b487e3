"""The back ends of the shared suite, and the sizes at which each is put to the test."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxaclnn import (
    AmpereGroupedMatmulTiles,
    GpuGroupedMatmulTiles,
    GroupedMatmulTiles,
    Int4Weights,
    TpuGroupedMatmulTiles,
    grouped_matmul,
    grouped_matmul_finalize_routing,
)
from tests.ascend.harness import ASCEND
from tests.backends import (
    cpu_params,
    each,
    each_with_transformation,
    is_for_gpu,
    is_interpreted,
    is_pallas,
    kernel_params,
)
from tests.moe import oracle
from tests.support import assert_close, beside_plain, f64

SMALL_TILES = GroupedMatmulTiles((8, 3), slab=160, overhead=1, combine_rows=4)
TPU_TILES = TpuGroupedMatmulTiles(rows=32, block_rows=64, depth=256, dot_depth=128)
GPU_TILES = GpuGroupedMatmulTiles(rows=16, depth=128, stages=2, blocks=3)
AMPERE_TILES = AmpereGroupedMatmulTiles(rows=24, depth=128, stages=3)

BACKENDS = [
    pytest.param(SMALL_TILES, id="xla"),
    pytest.param("reference", id="reference"),
    *cpu_params(),
    ASCEND,
    *kernel_params("tpu", TPU_TILES),
    *kernel_params("gpu", GPU_TILES),
    *kernel_params("ampere", AMPERE_TILES),
]


class Sizes(NamedTuple):
    m: int
    k: int  # which 2 and 3 divide
    n: int


class Traits(NamedTuple):
    """How a test adapts to a back end."""

    sizes: Sizes = Sizes(29, 18, 40)  # they span several of its tiles and fit none
    tolerance: float = 1e-5
    floats: tuple = ("float32", "bfloat16", "float16")  # the float weights that it takes
    decodes: tuple = floats  # the float rows that it multiplies by quantized weights
    least_weights: tuple | None = None  # k, n and scale groups, if it takes no tiny call

    @property
    def widest(self):
        return jnp.dtype(self.floats[0])

    def small_weights(self, k, n, groups):
        """k, n and the number of scale groups, or the least that it takes."""
        return self.least_weights or (k, n, groups)

    def fitted(self, x, weights):
        """A tiny call as it is, or with zeros along k and its 8 columns repeated."""
        if self.least_weights is None:
            return x, weights
        k, n, _ = self.least_weights
        spare, repeats = k - weights.shape[1], n // 8
        words = np.pad(np.tile(weights.packed, repeats), ((0, 0), (0, spare), (0, 0)))
        wide = Int4Weights(words, np.tile(weights.scale, repeats))
        return np.pad(np.int8(x), ((0, 0), (0, spare))), wide


def traits(backend):
    if isinstance(backend, TpuGroupedMatmulTiles):
        return Traits(Sizes(139, 300, 1064), floats=("bfloat16",), decodes=("bfloat16",))
    if is_for_gpu(backend):
        return Traits(Sizes(69, 384, 296), floats=("bfloat16", "float16"), decodes=("bfloat16",))
    if backend == "cpu":
        return Traits(Sizes(69, 300, 296))
    if backend == "ascend":  # CANN rounds partial products to float16
        return Traits(Sizes(29, 192, 72), 2e-3, floats=(), decodes=(), least_weights=(192, 72, 1))
    return Traits()


each_backend = each(BACKENDS)
each_backend_and_transformation = each_with_transformation(BACKENDS)
each_float_backend = each(BACKENDS, lambda backend: traits(backend).floats)
each_decoding_backend = each(BACKENDS, lambda backend: traits(backend).decodes)
each_kernel = each(BACKENDS, is_pallas)


def each_backend_that_takes(*cases):
    """Runs a test on `backend` and `case`, where the back end takes the case's float types."""

    def takes(backend, case):
        types, floats = {x for x in case if isinstance(x, str)}, traits(backend).floats
        return types <= set(floats) and (len(types) == 1 or "float32" in floats)

    return pytest.mark.parametrize(
        ("backend", "case"),
        [
            pytest.param(*x.values, case, id="-".join([*map(str, case), x.id]), marks=x.marks)
            for x in BACKENDS
            for case in cases
            if takes(*x.values, case)
        ],
    )


def wanted_gradients(dtype, *call):
    """The oracle's, each with the error allowed in `dtype`. The cotangent comes last."""
    exact = oracle.finalize_gradients(*call)
    if dtype == np.float32:
        return exact
    plain = oracle.finalize_gradients(*call[:-1], call[-1].astype(dtype))
    return [
        beside_plain(want, functools.partial(rounded.astype, dtype), dtype, times=3)
        for want, rounded in zip(exact, plain, strict=True)
    ]


def on_any_routing(backend):
    """Calls `check(sizes, rng)` with the sizes of four groups, which may total more than m."""
    m = traits(backend).sizes.m
    count = 1 if is_interpreted(backend) else settings.default.max_examples

    def run(check):
        @settings(max_examples=count)
        @example([m // 4, 0, m // 2 + 3, 1], 0)
        @example([-1, 2, m // 2, m], 1)
        @given(st.lists(st.integers(-1, m * 4 // 9), min_size=4, max_size=4), st.integers(0, 999))
        def drawn(sizes, seed):
            check(sizes, np.random.default_rng(seed))

        drawn()

    return run


@jax.jit(static_argnums=0, static_argnames=("implementation", "num_rows", "shared_offset"))
def traced(matmul, *arrays, **options):
    """Sizes past the rows are refused if they are known."""
    return matmul(*arrays, **options)


def assert_both_matmuls(backend, rng, kind, sizes, shape, groups=1, offset=False):
    """Checks random calls of both native functions, with every argument given."""
    m, k, n = shape
    weights, real = oracle.draw_weights(rng, kind, (len(sizes), k, n), groups, offset)
    x = oracle.draw_rows(rng, kind, (m, k))
    index, x_scale, routing_weights = oracle.draw_routing(rng, sizes, m, 7)
    shared = rng.standard_normal((3, n)).astype(jnp.bfloat16)

    call = x, weights, np.int32(sizes)
    plain = traced(grouped_matmul, *call, x_scale=x_scale, implementation=backend)
    assert_close(plain, oracle.matmul(x, real, sizes, x_scale), traits(backend).tolerance)
    assert not np.asarray(plain)[np.isnan(x_scale)].any()

    want = oracle.finalize(x, real, sizes, index, 7, x_scale, routing_weights)
    want[2:5] += 0.5 * f64(shared)
    options = {"x_scale": x_scale, "routing_weights": routing_weights, "implementation": backend}
    options |= {"shared": shared, "shared_weight": 0.5, "shared_offset": 2}
    got = traced(grouped_matmul_finalize_routing, *call, index, num_rows=7, **options)
    assert got.dtype == np.float32
    assert_close(got, want, traits(backend).tolerance)
