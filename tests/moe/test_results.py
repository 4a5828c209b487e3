"""What the grouped matmuls compute, on every back end, against NumPy float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxaclnn import Int4Weights, grouped_matmul, grouped_matmul_finalize_routing, quantize_int4
from tests.ascend.harness import beyond, with_samples
from tests.backends import is_interpreted
from tests.moe import oracle
from tests.moe.harness import (
    assert_both_matmuls,
    each_backend,
    each_float_backend,
    fitted,
    on_any_routing,
    sizes_for,
)
from tests.moe.oracle import draw_routing, draw_rows, draw_weights, pack
from tests.support import assert_close, assert_same_bits, assert_trees_close, f64

SIZES = st.lists(st.integers(-1, 13), min_size=4, max_size=4)  # they may total more than m


@each_backend
@pytest.mark.parametrize(
    ("kind", "groups", "offset"),
    [("int4", 1, False), beyond("offset", "int4", 3, True), beyond("int4", "int8", 2, True)],
)
@pytest.mark.sampled_on_ascend
def test_any_routing(backend, kind, groups, offset):
    @on_any_routing(backend)
    def _(sizes, rng):
        assert_both_matmuls(backend, rng, kind, sizes, sizes_for(backend), groups, offset)


@each_float_backend
def test_any_routing_with_float_weights(backend):
    @on_any_routing(backend)
    def _(sizes, rng):
        assert_both_matmuls(backend, rng, "float32", sizes, sizes_for(backend))


@jax.jit(static_argnums=0)
def float_gradients(backend, sizes, index, d_out, *operands):
    def finalize(x, weights, x_scale, routing_weights):
        options = {"x_scale": x_scale, "routing_weights": routing_weights, "num_rows": len(d_out)}
        return grouped_matmul_finalize_routing(
            x, weights, sizes, index, implementation=backend, **options
        )

    return jax.vjp(finalize, *operands)[1](d_out)


@each_float_backend
@given(sizes=SIZES, seed=st.integers(0, 999))
def test_float_gradients(backend, sizes, seed):
    rng = np.random.default_rng(seed)
    (weights, real), x = draw_weights(rng, "f4", (4, 18, 21)), draw_rows(rng, "f4", (29, 18))
    index, *factors = draw_routing(rng, sizes, 29, 7)
    x[np.isnan(factors[0]) | (index < 0)] = np.nan
    d_out = rng.standard_normal((7, 21)).astype("f4")
    got = float_gradients(backend, np.array(sizes), index, d_out, x, weights, *factors)
    assert_trees_close(got, oracle.finalize_gradients(x, real, sizes, index, *factors, d_out))


@each_float_backend
@pytest.mark.parametrize(
    "types", [(jnp.bfloat16,) * 2, (jnp.float16,) * 2, (jnp.float32, jnp.bfloat16)]
)
def test_low_precision_floats(backend, types, rng):
    (weights, real), x = draw_weights(rng, types[1], (2, 64, 9)), draw_rows(rng, types[0], (14, 64))
    d_out = rng.standard_normal((14, 9)).astype(types[0]).astype("f4")
    d_out[12:] = np.nan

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


@each_backend
class TestKnownValues:
    def test_worked_example(self, backend):
        weights = by_expert([[1, 1], [7, 7], [2, -1]], [1, 1, 0.5])
        x, weights = fitted(backend, [[1, 2], [3, 4], [-128, 127], [9, 9]], weights)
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
        call = (*fitted(backend, np.ones((8, 32), "i1"), by_expert([[1] * 32] * 2, [1, 1])), [2, 1])
        options = {"routing_weights": [1] * 3 + [np.nan] * 5, "implementation": backend}
        out = grouped_matmul_finalize_routing(
            *call, [0, 1, 1] + [padding] * 5, num_rows=3, **options
        )
        assert out[:, 0].tolist() == [32, 64, 0]

    @pytest.mark.parametrize("others", with_samples([0, 511], 0))
    def test_terms_are_added_in_row_order(self, backend, others):
        weights = by_expert([[1]] * 4, [2**8, 1, -(2**8), 3])
        call = (*fitted(backend, np.ones((3 + others, 1), "i1"), weights), [1, 1, 1, others])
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
        sizes = [1, 2**31 - 1, 2**31 - 1]
        out = grouped_matmul(
            *fitted(backend, np.ones((3, 1), "i1"), weights), sizes, implementation=backend
        )
        assert out[:, 0].tolist() == [1, 2, 2]


def test_sums_are_exact_beyond_float32s_integers():
    x = np.concatenate([np.full(2**15, 127), [1], np.full(2**15, -127)]).astype("i1")[None]
    assert grouped_matmul(x, by_expert([[7] * x.size], [1]), [1])[0, 0] == 7
