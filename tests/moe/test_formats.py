"""Every format of weights with float rows, forward and backward, and FP4 with int8 ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaclnn import (
    Fp4Weights,
    Fp8Weights,
    grouped_matmul,
    grouped_matmul_finalize_routing,
    quantize_fp8,
    quantize_int4,
    quantize_mxfp4,
    quantize_nvfp4,
)
from tests.backends import each
from tests.moe import oracle
from tests.moe.harness import BACKENDS, assert_both_matmuls, each_decoding_backend, traits
from tests.moe.packers import E4M3, E8M0
from tests.support import assert_close, beside_plain, f64, refused

SIZES = [5, 0, 41, 1, 2]  # few rows and many take different loops

# Each gives weights for 5 experts and n columns. No k fills a tile, and FP8's groups end short.
FORMATS = {
    "int4": lambda rng, n: oracle.draw_weights(rng, "int4", (5, 328, n)),
    "int4_groups_of_32": lambda rng, n: oracle.draw_weights(rng, "int4", (5, 352, n), 11, True),
    "int8": lambda rng, n: oracle.draw_weights(rng, "int8", (5, 384, n - 3), 3, True),
    "mxfp4": lambda rng, n: oracle.draw_fp4(rng, "mxfp4", (5, 352, n - 3)),
    "nvfp4": lambda rng, n: oracle.draw_fp4(rng, "nvfp4", (5, 336, n)),
    "fp8_blocks": lambda rng, n: oracle.draw_fp8(rng, (5, 300, n - 3)),
    "fp8_channels": lambda rng, n: oracle.draw_fp8(rng, (5, 201, n), 201, jnp.bfloat16),
}


def each_backend_and_type(where=lambda dtype: True):
    return pytest.mark.parametrize(
        ("backend", "dtype"),
        [
            pytest.param(*x.values, jnp.dtype(dtype), id=f"{dtype}-{x.id}", marks=x.marks)
            for x in BACKENDS
            for dtype in traits(*x.values).decodes
            if where(dtype)
        ],
    )


@jax.jit(static_argnums=0)
def with_gradients(backend, weights, sizes, index, d_out, *operands):
    def finalize(x, x_scale, routing_weights):
        options = {"x_scale": x_scale, "routing_weights": routing_weights, "num_rows": len(d_out)}
        return grouped_matmul_finalize_routing(
            x, weights, sizes, index, implementation=backend, **options
        )

    out, pull_back = jax.vjp(finalize, *operands)
    return out, pull_back(d_out)


def assert_both_passes(backend, dtype, rng, weights, real):
    m, (_, k, n) = sum(SIZES) + 3, real.shape
    x, (index, *factors) = (
        oracle.draw_rows(rng, dtype, (m, k)),
        oracle.draw_routing(rng, SIZES, m, 7),
    )
    x[np.isnan(factors[0])] = np.nan
    d_out = rng.standard_normal((7, n)).astype("f4")

    def wanted(real, d_out):
        d_x, _, *d_factors = oracle.finalize_gradients(x, real, SIZES, index, *factors, d_out)
        return oracle.finalize(x, real, SIZES, index, 7, *factors), d_x, *d_factors

    out, gradients = with_gradients(backend, weights, np.int32(SIZES), index, d_out, x, *factors)
    assert (out.dtype, gradients[0].dtype) == (np.float32, dtype)
    narrow = dtype if dtype == jnp.bfloat16 else np.float32  # float16 meets float32 weights
    plain = wanted(f64(real.astype(narrow)), d_out.astype(narrow))
    results = zip((out, *gradients), wanted(real, d_out), plain, (2, 3, 3, 3), strict=True)
    for got, want, rounded, times in results:
        if got.dtype != np.float32 or narrow != np.float32:
            want = beside_plain(
                want, functools.partial(rounded.astype, got.dtype), dtype, times=times
            )
        assert_close(got, want)


@pytest.mark.costly
@pytest.mark.sampled(promises=[4])
@each_backend_and_type()
@pytest.mark.parametrize("kind", FORMATS)
def test_results_and_gradients(backend, dtype, kind, rng):
    assert_both_passes(backend, dtype, rng, *FORMATS[kind](rng, traits(backend).sizes.n))


@each(BACKENDS, lambda backend: "float32" in traits(backend).decodes)
@pytest.mark.parametrize("size", [1, 4, 12])
def test_tiny_scale_groups(backend, size, rng):
    weights = oracle.draw_weights(rng, "int4", (5, 132, 72), 132 // size, True)
    assert_both_passes(backend, np.dtype("f4"), rng, *weights)


@each_decoding_backend
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
def test_fp4_with_int8_rows(backend, kind, rng):
    assert_both_matmuls(backend, rng, kind, SIZES, (52, 352, traits(backend).sizes.n))


@pytest.mark.optimized
@pytest.mark.parametrize("quantize", [quantize_mxfp4, quantize_nvfp4, quantize_fp8, quantize_int4])
def test_xla_holds_no_expert_in_floats_and_copies_no_weights(quantize):
    (e, k, n), shape = (256, 1024, 1024), jax.ShapeDtypeStruct

    def both_passes(x, weights, sizes):
        out, pull_back = jax.vjp(
            lambda x: grouped_matmul(x, weights, sizes, implementation="xla"), x
        )
        return out, pull_back(out)

    call = shape((8, k), "f4"), jax.eval_shape(quantize, shape((e, k, n), "f4")), shape((e,), "i4")
    memory = jax.jit(both_passes).lower(*call).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * k * n


def test_wide_integer_rows_are_told_of_both_types_that_fit():
    weights = quantize_int4(np.ones((1, 8, 8)))
    with pytest.raises(ValueError, match="x: got dtype int32, expected floats, or int8"):
        grouped_matmul(np.ones((1, 8), "i4"), weights, [1])
    assert_close(grouped_matmul([[1] * 8], weights, [1]), np.full((1, 8), 8.0), 1e-6)


def test_fp8_weights_refuse_int8_rows():
    with refused("x"):
        grouped_matmul(np.ones((1, 8), "i1"), quantize_fp8(np.ones((1, 8, 8))), [1])


@pytest.mark.parametrize(
    ("quantize", "rows", "reason"),
    [(quantize_mxfp4, "i1", "int4 weights only"), (quantize_int4, "f4", "int8 activations only")],
)
@pytest.mark.stand_in("ascend")
@pytest.mark.sampled
def test_ascend_refuses_with_the_reason(quantize, rows, reason, standin):
    weights = quantize(np.ones((1, 192, 72)))
    with pytest.raises(NotImplementedError, match=reason):
        grouped_matmul(np.ones((1, 192), rows), weights, [1], implementation="ascend")


def every_code(kind):
    """Weights with one pair of an element's code and a scale's in each column, and their values.

    Only the first of the k rows is not zero.
    """
    if kind.endswith("fp4"):
        codes, scales = (x.ravel() for x in np.meshgrid(np.arange(16), np.arange(256)))
        scales = np.uint8(scales).view(E8M0 if kind == "mxfp4" else E4M3)
        elements = np.pad(codes[None], ((0, 31 if kind == "mxfp4" else 15), (0, 0)))
        weights = Fp4Weights(oracle.pack(elements)[None], scales[None, None])
        return weights, oracle.E2M1[codes], f64(scales)
    every, ones = np.arange(256, dtype="u1"), np.ones(256)
    values = np.concatenate([every.view(E4M3), (1.5 * ones).astype(E4M3)])
    scales = np.concatenate([(ones / 4).astype(E8M0), every.view(E8M0)])
    elements = np.concatenate([values[None], np.zeros((31, 512), E4M3)])
    return Fp8Weights(elements.view("u1")[None], scales[None, None]), f64(values), f64(scales)


def assert_exact(got, values, scales):
    """Where float32 holds the product. A subnormal one, or scale, may count as zero."""
    got, want = f64(got), values * scales
    tiny = (np.abs(want) < 2.0**-126) | (np.abs(scales) < 2.0**-125)
    want = np.where(np.abs(want) >= 2.0**128, np.copysign(np.inf, want), want)
    np.testing.assert_array_equal(np.where(tiny & (got == 0), want, got), want)


def assert_every_code(backend, dtype, kind):
    weights, values, scales = every_code(kind)
    weights = jax.tree.map(lambda part: np.concatenate([part] * 2), weights)
    for rows_type in (dtype, np.int8)[: 1 + (kind != "fp8")]:
        x = np.eye(1, weights.shape[1], dtype=rows_type).repeat(41, 0)
        out = grouped_matmul(x, weights, [1, 40], implementation=backend)
        for row in (0, 1, 40):
            assert_exact(out[row], values, scales)


@pytest.mark.optimized
@each_backend_and_type(lambda dtype: dtype != "float16")
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "fp8"])
def test_every_code(backend, dtype, kind):
    assert_every_code(backend, dtype, kind)


@pytest.mark.optimized
@each_backend_and_type(lambda dtype: dtype != "float16")
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "fp8"])
def test_every_code_transposed(backend, dtype, kind):
    """An expert for each 8 columns of `every_code`, and a row for each of those columns."""
    weights, values, scales = every_code(kind)
    if kind != "fp8":  # every scale, each with 8 of the elements' codes
        kept = np.arange(256) * 2 + np.arange(256) % 2
        weights = Fp4Weights(weights.packed[..., kept], weights.scale[..., kept.repeat(8) * 8])
        values, scales = (x.reshape(-1, 8)[kept].ravel() for x in (values, scales))
    experts = len(values) // 8
    weights = jax.tree.map(lambda x: np.stack(np.split(x[0], experts, -1)), weights)

    def product(x):
        return grouped_matmul(x, weights, [8] * experts, implementation=backend)

    x = np.zeros((len(values), weights.shape[1]), dtype)
    (d_x,) = jax.vjp(product, x)[1](np.tile(np.eye(8, dtype="f4"), (experts, 1)))
    # A weight that is not finite meets the zeros of its expert's other rows.
    spoils = ~(np.abs(values * scales) < 2.0**128).reshape(-1, 8)
    spoiled = (spoils.sum(1, keepdims=True) > spoils).ravel()
    assert_exact(d_x[:, 0], np.where(spoiled, np.nan, values), scales)
