"""What the grouped matmuls compute, on every back end, against NumPy float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxaclnn import Int4Weights, grouped_matmul, grouped_matmul_finalize_routing, quantize_int4
from tests.ascend.harness import beyond
from tests.backends import each, examples, is_interpreted
from tests.moe import oracle
from tests.moe.harness import (
    BACKENDS,
    assert_both_matmuls,
    each_backend,
    each_backend_that_takes,
    each_float_backend,
    on_any_routing,
    traced,
    traits,
    wanted_gradients,
)
from tests.moe.oracle import draw_routing, draw_rows, draw_weights, pack
from tests.support import assert_close, assert_same_bits, assert_trees_close, beside_plain, f64

SIZES = st.lists(st.integers(-1, 13), min_size=4, max_size=4)  # they may total more than m


@each_backend
@pytest.mark.parametrize(
    ("kind", "groups", "offset"),
    [("int4", 1, False), beyond("offset", "int4", 3, True), beyond("int4", "int8", 2, True)],
)
@pytest.mark.sampled(promises=[4])
def test_any_routing(backend, kind, groups, offset):
    @on_any_routing(backend)
    def _(sizes, rng):
        assert_both_matmuls(backend, rng, kind, sizes, traits(backend).sizes, groups, offset)


@each_float_backend
def test_any_routing_with_float_weights(backend):
    @on_any_routing(backend)
    def _(sizes, rng):
        assert_both_matmuls(backend, rng, traits(backend).widest, sizes, traits(backend).sizes)


@jax.jit(static_argnums=0)
def float_gradients(backend, sizes, index, d_out, *operands):
    def finalize(x, weights, x_scale, routing_weights):
        options = {"x_scale": x_scale, "routing_weights": routing_weights, "num_rows": len(d_out)}
        return grouped_matmul_finalize_routing(
            x, weights, sizes, index, implementation=backend, **options
        )

    return jax.vjp(finalize, *operands)[1](d_out)


@each_float_backend
@examples(sizes=SIZES, seed=st.integers(0, 999))
def test_float_gradients(backend, sizes, seed):
    rng, dtype = np.random.default_rng(seed), traits(backend).widest
    (weights, real), x = draw_weights(rng, dtype, (4, 18, 21)), draw_rows(rng, dtype, (29, 18))
    index, *factors = draw_routing(rng, sizes, 29, 7)
    x[np.isnan(factors[0]) | (index < 0)] = np.nan
    d_out = rng.standard_normal((7, 21)).astype("f4")
    got = float_gradients(backend, np.array(sizes), index, d_out, x, weights, *factors)
    assert_trees_close(got, wanted_gradients(dtype, x, real, sizes, index, *factors, d_out))


@pytest.mark.optimized
@each(BACKENDS, lambda backend: "float16" in traits(backend).floats)
@pytest.mark.parametrize(("rows", "entry", "cotangent"), [(8, 0.01, 65536), (4096, 1, 2e-8)])
def test_float16_gradients_whose_cotangent_float16_cannot_hold(backend, rows, entry, cotangent):
    x, weights = np.full((rows, 16), entry, "f2"), np.full((1, 16, 4), 0.01, "f2")
    _, pull_back = jax.vjp(
        lambda *xw: grouped_matmul(*xw, [rows], implementation=backend), x, weights
    )
    d_x, d_weights = pull_back(np.full((rows, 4), cotangent, "f4"))
    for got, terms in ((d_x, weights[0, 0]), (d_weights, x[:, 0])):
        np.testing.assert_allclose(f64(got), np.float16(cotangent * f64(terms).sum()), 1e-3)


@pytest.mark.optimized
@each_backend_that_takes(("bfloat16",) * 2, ("float16",) * 2, ("float32", "bfloat16"))
def test_low_precision_floats(backend, case, rng):
    types = list(map(jnp.dtype, case))
    (weights, real), x = draw_weights(rng, types[1], (2, 64, 9)), draw_rows(rng, types[0], (14, 64))
    d_out = rng.standard_normal((14, 9)).astype(types[0]).astype("f4")
    d_out[12:] = x[12:] = np.nan

    out, pull_back = jax.vjp(
        lambda *xw: grouped_matmul(*xw, [5, 7], implementation=backend), x, weights
    )
    assert_close(out, oracle.matmul(x, real, [5, 7]))
    ones = np.ones(14)
    want = oracle.finalize_gradients(x, real, [5, 7], np.arange(14), ones, ones, d_out)
    for got, exact, dtype in zip(pull_back(d_out), want, types, strict=False):
        assert got.dtype == dtype
        rounding = np.abs(f64(exact.astype(dtype)) - exact).max()
        assert np.abs(f64(got) - exact).max() <= max(3 * rounding, 1e-5)


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_default_tiles_with_scale_groups_of_128(kind, rng):
    sizes = [0, 150, 3, 61, 17]
    weights, real = draw_weights(rng, kind, (5, 256, 2056), groups=2, offset=True)
    x = draw_rows(rng, "int4", (240, 256))
    assert_close(grouped_matmul(x, weights, sizes), oracle.matmul(x, real, sizes))


@each_backend
@pytest.mark.beyond_ascend("not 96")
def test_columns_that_do_not_fill_a_word(backend, rng):
    weights = quantize_int4(rng.standard_normal((2, 96, 19)), group_size=32)
    x = draw_rows(rng, "int4", (5, 96))
    want = oracle.matmul(x, f64(weights.dequantize()), [2, 3])
    assert_close(grouped_matmul(x, weights, [2, 3], implementation=backend), want)


def by_expert(columns, scales):
    """Weights whose 8 columns are equal, from one column and one scale for each expert."""
    integers = np.repeat(np.array(columns)[:, :, None], 8, 2)
    return Int4Weights.from_packed(
        pack(integers), np.repeat(np.float32(scales), 8).reshape(-1, 1, 8)
    )


@pytest.mark.optimized
@each_backend
class TestKnownValues:
    def test_worked_example(self, backend):
        weights = by_expert([[1, 1], [7, 7], [2, -1]], [1, 1, 0.5])
        x, weights = traits(backend).fitted([[1, 2], [3, 4], [-128, 127], [9, 9]], weights)
        out = grouped_matmul_finalize_routing(
            x,
            weights,
            [2, 0, 1],
            [2, 0, 2, 1],
            num_rows=4,
            x_scale=[1, 2, 1, np.nan],
            routing_weights=[0.5, 0.25, 1, 1],
            shared=np.full((1, weights.shape[2]), 4, jnp.bfloat16),
            shared_weight=0.5,
            shared_offset=2,
            implementation=backend,
        )
        np.testing.assert_array_equal(out, np.tile([[3.5], [0], [-188], [0]], weights.shape[2]))

    @pytest.mark.parametrize("padding", [0, -1])
    def test_padding_rows(self, backend, padding):
        call = (
            *traits(backend).fitted(np.ones((8, 32), "i1"), by_expert([[1] * 32] * 2, [1, 1])),
            [2, 1],
        )
        options = {"routing_weights": [1] * 3 + [np.nan] * 5, "implementation": backend}
        out = grouped_matmul_finalize_routing(
            *call, [0, 1, 1] + [padding] * 5, num_rows=3, **options
        )
        assert out[:, 0].tolist() == [32, 64, 0]

    @pytest.mark.parametrize("others", [0, 511])
    def test_terms_are_added_in_row_order(self, backend, others):
        weights = by_expert([[1]] * 4, [2**8, 1, -(2**8), 3])
        call = (*traits(backend).fitted(np.ones((3 + others, 1), "i1"), weights), [1, 1, 1, others])
        x_scale = np.float32([2**16, 1, 2**16] + [1] * others)  # CANN's products end at 65504
        index = [others] * 3 + list(range(others))
        first, *later = (
            grouped_matmul_finalize_routing(
                *call, index, num_rows=others + 1, x_scale=x_scale, implementation=backend
            )
            for _ in range(2 if is_interpreted(backend) else 100)
        )
        assert first[others, 0] == 0  # 1 is lost beside 2^24; any other order but one gives 1
        assert_same_bits(later, [first] * len(later))

    def test_huge_counts_do_not_wrap(self, backend):
        weights = by_expert([[1], [2], [3]], [1, 1, 1])
        sizes = np.int32([1, 2**31 - 1, 2**31 - 1])
        call = traits(backend).fitted(np.ones((3, 1), "i1"), weights)
        out = traced(grouped_matmul, *call, sizes, implementation=backend)
        assert out[:, 0].tolist() == [1, 2, 2]


@pytest.mark.optimized
def test_sums_are_exact_beyond_float32s_integers():
    x = np.concatenate([np.full(2**15, 127), [1], np.full(2**15, -127)]).astype("i1")[None]
    assert grouped_matmul(x, by_expert([[7] * x.size], [1]), [1])[0, 0] == 7


SIZES_OF_THREE = st.lists(st.integers(-36, 36), min_size=3, max_size=3)


def assert_rows_close(got, want, tolerance):
    """Each by its own size, so that small rows count beside large ones."""
    for own, wanted in zip(np.asarray(got), want, strict=True):
        assert_close(own, wanted, tolerance)


@pytest.mark.optimized
@each(BACKENDS, lambda backend: backend != "ascend")  # CANN's products end at float16's range
@examples(of_experts=SIZES_OF_THREE, of_rows=SIZES_OF_THREE, seed=st.integers(0, 999))
def test_scales_of_extreme_and_mixed_sizes(backend, of_experts, of_rows, seed):
    rng = np.random.default_rng(seed)
    (weights, real), x = draw_weights(rng, "int4", (3, 64, 16), 2), draw_rows(rng, "int4", (9, 64))
    sizes = 2.0 ** np.reshape(of_experts, (3, 1, 1))
    weights = Int4Weights(weights.packed, weights.scale * np.float32(sizes))
    factors = np.float32(2.0 ** np.tile(of_rows, 3)), np.float32(2.0 ** np.tile(of_rows[::-1], 3))
    call = [3, 3, 3], rng.permutation(9)
    options = {"x_scale": factors[0], "routing_weights": factors[1], "implementation": backend}
    got = grouped_matmul_finalize_routing(x, weights, *call, num_rows=9, **options)
    assert_rows_close(got, oracle.finalize(x, real * sizes, *call, 9, *factors), 1e-5)


@pytest.mark.costly
@pytest.mark.optimized
@each_backend_that_takes(("float32", 1), ("bfloat16", 1), ("float16", 0.1))
@examples(
    exponents=st.lists(st.integers(-35, 35), min_size=9, max_size=9), seed=st.integers(0, 999)
)
def test_gradients_of_extreme_and_mixed_sizes(backend, case, exponents, seed):
    """Each expert has its own size of rows, of weights and of cotangents."""
    rng, dtype, reach = np.random.default_rng(seed), jnp.dtype(case[0]), case[1]
    of_x, of_weights, of_d_out = 2.0 ** np.round(reach * np.reshape(exponents, (3, 3, 1, 1)))
    x = (of_x * rng.standard_normal((3, 4, 18))).reshape(12, 18).astype(dtype)
    weights = (of_weights * rng.standard_normal((3, 18, 21))).astype(dtype)
    d_out = np.float32(of_d_out * rng.standard_normal((3, 4, 21))).reshape(12, 21)
    sizes, index, ones = np.full(3, 4), np.arange(12), np.ones(12, "f4")

    out = grouped_matmul(x, weights, sizes, implementation=backend)
    assert_rows_close(out, oracle.matmul(x, f64(weights), sizes), 1e-5)
    got = float_gradients(backend, sizes, index, d_out, x, weights, ones, ones)
    call = x, f64(weights), sizes, index, ones, ones
    exact, plain = (oracle.finalize_gradients(*call, dy) for dy in (d_out, d_out.astype(dtype)))
    for parts in zip(got[:2], exact, plain, strict=False):
        for own, want, rounded in zip(*(np.split(f64(x), 3) for x in parts), strict=True):
            narrowed = functools.partial(rounded.astype, dtype)
            assert_close(own, beside_plain(want, narrowed, dtype, times=3))
