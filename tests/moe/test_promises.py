"""The promises that every back end keeps, for the grouped matmuls."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax import ShapeDtypeStruct as Shape

from jaxaclnn import (
    GroupedMatmulTiles,
    Int4Weights,
    grouped_matmul,
    grouped_matmul_finalize_routing,
    quantize_int4,
    quantize_int8,
)
from tests.backends import assert_transforms_on, each_with_transformation
from tests.moe import oracle
from tests.moe.harness import (
    BACKENDS,
    each_backend,
    each_backend_and_transformation,
    each_decoding_backend,
    each_float_backend,
    traits,
    wanted_gradients,
)
from tests.moe.oracle import draw_rows, draw_weights
from tests.support import (
    TRANSFORMATIONS,
    assert_close,
    assert_same_bits,
    f64,
    mesh,
    refused,
    scratch_bytes,
)


@pytest.mark.optimized
@each_backend
@pytest.mark.sampled(promises=[1, 3, 6])
def test_one_compile_serves_any_routing_good_or_bad_and_runs_repeat(backend, rng):
    k, n, groups = traits(backend).small_weights(64, 16, 2)
    (weights, real), x = (
        draw_weights(rng, "int4", (3, k, n), groups),
        draw_rows(rng, "int4", (10, k)),
    )
    traces, ones = [], np.ones(10)

    @jax.jit
    def finalize(sizes, index):
        traces.append(None)
        return grouped_matmul_finalize_routing(
            x, weights, sizes, index, num_rows=4, implementation=backend
        )

    for sizes, lowest in (([2, 0, 7], 0), ([-3, 4, 2**31 - 1], -3)):
        call = np.int32(sizes), rng.integers(lowest, 4 - lowest, 10, np.int32)
        got = finalize(*call)
        assert_close(got, oracle.finalize(x, real, *call, 4, ones, ones), traits(backend).tolerance)
    assert_same_bits(finalize(*call), got)
    assert len(traces) == 1


@each_backend_and_transformation
@pytest.mark.sampled(promises=[5])
def test_transformations(backend, transformation, rng):
    k, n, groups = traits(backend).small_weights(64, 16, 2)
    weights, real = draw_weights(rng, "int4", (3, k, n), groups)

    def finalize(x, sizes, index, routing_weights):
        options = {"routing_weights": routing_weights, "implementation": backend}
        return grouped_matmul_finalize_routing(x, weights, sizes, index, num_rows=4, **options)

    examples, wanted = [], []
    for sizes in (np.int32([2, 0, 7]), np.int32([4, 4, 2])):
        x, index = draw_rows(rng, "int4", (10, k)), rng.integers(0, 4, 10, np.int32)
        examples.append((x, sizes, index, rng.random(10, "f4")))
        wanted.append(oracle.finalize(x, real, sizes, index, 4, np.ones(10), examples[-1][-1]))
    assert_transforms_on(
        backend, transformation, finalize, examples, wanted, traits(backend).tolerance
    )


@each_with_transformation([x for x in BACKENDS if traits(*x.values).floats])
def test_transformations_of_gradients(backend, transformation, rng):
    dtype = traits(backend).widest
    (_, real), ones = draw_weights(rng, dtype, (3, 8, 16)), np.ones(10)

    def step(x, w, sizes, index, routing_weights, d_out):
        def finalize(x, w):
            options = {"routing_weights": routing_weights, "implementation": backend}
            return grouped_matmul_finalize_routing(x, w, sizes, index, num_rows=4, **options)

        out, pull_back = jax.vjp(finalize, x.astype(dtype), w.astype(dtype))
        return out, pull_back(d_out)

    examples, wanted = [], []
    for sizes in (np.int32([2, 0, 7]), np.int32([4, 4, 2])):
        x, index = draw_rows(rng, "int4", (10, 8)), rng.integers(0, 4, 10, np.int32)
        weights, d_out = rng.random(10, "f4"), rng.random((4, 16), "f4")
        examples.append((x, real.astype("f4"), sizes, index, weights, d_out))
        gradients = wanted_gradients(dtype, x, real, sizes, index, ones, weights, d_out)
        wanted.append((oracle.finalize(x, real, sizes, index, 4, ones, weights), gradients[:2]))
    assert_transforms_on(backend, transformation, step, examples, wanted, 1e-5)


@pytest.mark.costly
@each_with_transformation([x for x in BACKENDS if traits(*x.values).decodes])
def test_transformations_of_gradients_through_quantized_weights(backend, transformation, rng):
    """Each transformation has another format, and each example its own weights, as in a stack."""
    kind = dict(zip(TRANSFORMATIONS, oracle.FORMATS, strict=True))[transformation]
    dtype, ones = jnp.dtype(traits(backend).decodes[0]), np.ones(10)

    def step(x, weights, sizes, index, routing_weights, d_out):
        # Under x64 every int32 array comes widened, which words of nibbles must not be.
        weights = jax.tree.map(lambda x, like: x.astype(like.dtype), weights, examples[0][1])

        def finalize(x, routing_weights):
            options = {"routing_weights": routing_weights, "implementation": backend}
            return grouped_matmul_finalize_routing(x, weights, sizes, index, num_rows=4, **options)

        out, pull_back = jax.vjp(finalize, x, routing_weights)
        return out, pull_back(d_out)

    examples, wanted = [], []
    for sizes in (np.int32([2, 0, 7]), np.int32([4, 4, 2])):
        (weights, real), x = draw_weights(rng, kind, (3, 64, 16)), draw_rows(rng, dtype, (10, 64))
        index, factors = rng.integers(0, 4, 10, np.int32), rng.random(10, "f4")
        d_out = rng.random((4, 16), "f4")
        examples.append((x, weights, sizes, index, factors, d_out))
        gradients = oracle.finalize_gradients(x, real, sizes, index, ones, factors, d_out)
        wanted.append((oracle.finalize(x, real, sizes, index, 4, ones, factors), gradients[::3]))
    tolerance = 1e-5 if dtype == np.float32 else 2**-6
    assert_transforms_on(backend, transformation, step, examples, wanted, tolerance)


@pytest.mark.optimized
@pytest.mark.costly
@each_decoding_backend
@pytest.mark.parametrize("kind", ["int4", "nvfp4", "fp8"])
def test_nan_stays_in_its_token_with_quantized_weights_and_runs_repeat(backend, kind, rng):
    weights, _ = draw_weights(rng, kind, (4, 32, 8))
    x, d_out = draw_rows(rng, traits(backend).decodes[0], (8, 32)), np.ones((5, 8), "f4")
    scale = np.array(weights.scale)
    scale[1:3] = np.nan  # an idle expert, and that of rows 3 and 4
    x[[1, 6, 7]] = d_out[0] = np.nan  # a token's row, a dropped one and padding
    call = dataclasses.replace(weights, scale=scale), [3, 0, 2, 2], [0, 1, 2, 3, -1, 4, 9, 4]

    @jax.jit
    def step(x):
        out, pull_back = jax.vjp(
            lambda x: grouped_matmul_finalize_routing(x, *call, num_rows=5, implementation=backend),
            x,
        )
        return out, *pull_back(d_out)

    out, d_x = step(x)
    assert np.isnan(out).any(1).nonzero()[0].tolist() == [1, 3]
    assert np.isnan(f64(d_x)).any(1).nonzero()[0].tolist() == [0, 3]
    assert not f64(d_x)[[4, 6, 7]].any()
    assert_same_bits(step(x), (out, d_x))


@pytest.mark.costly
@each_decoding_backend
@pytest.mark.parametrize(
    ("empty", "kind"),
    [("m", "mxfp4"), ("e", "nvfp4"), ("k", "nvfp4"), ("n", "fp8"), ("tokens", "int8")],
)
def test_empty_arrays_with_quantized_weights(backend, empty, kind, rng):
    m, e, k, n, tokens = (0 if name == empty else 32 for name in ("m", "e", "k", "n", "tokens"))
    weights = draw_weights(rng, kind, (32, 32, 32))[0]
    weights = jax.tree.map(lambda x: x[:e, : k if x.shape[1] > 1 else 1, :n], weights)

    def finalize(x):
        call = (x, weights, [min(m, 1)] * e, list(range(m)))
        return grouped_matmul_finalize_routing(*call, num_rows=tokens, implementation=backend)

    out, pull_back = jax.vjp(finalize, np.ones((m, k), traits(backend).decodes[0]))
    results = (out, *pull_back(jnp.ones_like(out)))
    assert [x.shape for x in results] == [(tokens, n), (m, k)]
    assert not any(x.any() for x in results)


@each_float_backend
def test_replicated_rows_get_the_sum_of_all_column_shards_gradients(backend, rng):
    w = rng.integers(-9, 9, (2, 4, 6)).astype(traits(backend).widest)  # whose sums are exact
    real, x = f64(w), draw_rows(rng, w.dtype, (5, 4))
    split = jax.shard_map(
        lambda x, w: grouped_matmul(x, w, [2, 3], implementation=backend),
        mesh=mesh(columns=2),
        in_specs=(P(), P(None, None, "columns")),
        out_specs=P(None, "columns"),
    )
    assert_close(jax.jit(jax.grad(lambda x: split(x, w).sum()))(x), real.sum(2)[[0, 0, 1, 1, 1]])


@each_float_backend
def test_nan_stays_in_its_token_and_its_expert(backend, rng):
    dtype = traits(backend).widest
    (w, _), x = draw_weights(rng, dtype, (4, 4, 6)), draw_rows(rng, dtype, (6, 4))
    x[2, 0] = w[3] = np.nan

    def finalize(w):
        call = (x, w, [2, 1, 3, 0], [0, 1, 2, 0, 1, 3])
        return grouped_matmul_finalize_routing(*call, num_rows=4, implementation=backend)

    out, pull_back = jax.vjp(finalize, w)
    assert np.isnan(out).any(1).tolist() == [False, False, True, False]
    assert np.isnan(pull_back(jnp.ones_like(out))[0]).any((1, 2)).tolist() == [
        False,
        True,
        False,
        False,
    ]


@each_float_backend
@pytest.mark.parametrize("empty", ["m", "e", "k", "n", "tokens"])
def test_empty_arrays(backend, empty):
    m, e, k, n, tokens = (0 if name == empty else 8 for name in ("m", "e", "k", "n", "tokens"))

    def finalize(x, w):
        call = (x, w, [min(m, 1)] * e, list(range(m)))
        return grouped_matmul_finalize_routing(*call, num_rows=tokens, implementation=backend)

    dtype = traits(backend).widest
    out, pull_back = jax.vjp(finalize, np.ones((m, k), dtype), np.ones((e, k, n), dtype))
    results = (out, *pull_back(jnp.ones_like(out)))
    assert [x.shape for x in results] == [(tokens, n), (m, k), (e, k, n)]
    assert not any(x.any() for x in results)


@each_backend
@pytest.mark.sampled(promises=[2, 7])
def test_a_nan_scale_stays_in_its_token_and_its_expert(backend, rng):
    (weights, _), x = draw_weights(rng, "int4", (4, 32, 8)), draw_rows(rng, "int4", (7, 32))
    weights = Int4Weights(weights.packed, weights.scale.at[1:3].set(np.nan))
    call = (*traits(backend).fitted(x, weights), [3, 0, 2, 2], [0, 1, 2, 3, -1, 4, 9])
    x_scale = [1, np.nan, 1, 1, 1, 1, np.nan]
    out = grouped_matmul_finalize_routing(
        *call, num_rows=5, x_scale=x_scale, implementation=backend
    )
    assert np.isnan(out).any(1).tolist() == [False, True, False, True, False]


@each_backend
@pytest.mark.parametrize(("m", "tokens"), [(0, 3), (3, 0)])
@pytest.mark.beyond_ascend("not 32")
def test_quantized_calls_without_rows(backend, m, tokens, rng):
    call = (np.ones((m, 32), "i1"), draw_weights(rng, "int4", (1, 32, 8))[0], [m], np.arange(m))
    out = grouped_matmul_finalize_routing(*call, num_rows=tokens, implementation=backend)
    np.testing.assert_array_equal(out, np.zeros((tokens, 8), "f4"), strict=True)


def test_quantized_calls_raise_instead_of_giving_a_zero_gradient():
    x, w = np.ones((2, 8), "f4"), np.ones((1, 8, 8), "f4")
    rows, packed = x.astype("i1"), quantize_int4(w)
    for function, point in [
        (lambda w: quantize_int4(w).dequantize(), w),
        (lambda x: quantize_int8(x)[1], x),
        (lambda scale: grouped_matmul(rows, packed, [2], x_scale=scale), x[:, 0]),
        (lambda scale: grouped_matmul(rows, Int4Weights(packed.packed, scale), [2]), packed.scale),
        (lambda scale: grouped_matmul(x, Int4Weights(packed.packed, scale), [2]), packed.scale),
    ]:
        with pytest.raises(NotImplementedError, match="no gradient") as caught:
            jax.grad(lambda at, function=function: function(at).sum())(point)
        assert "stop_gradient" not in str(caught.value)  # which would spoil earlier layers' too

    def with_shared(shared):
        options = {"num_rows": 2, "shared": shared, "shared_weight": 3}
        return grouped_matmul_finalize_routing(rows, packed, [2], [0, 1], **options).sum()

    assert_close(jax.grad(with_shared)(x), 3 * x)


@pytest.mark.parametrize("kind", ["int8", "mxfp4", "nvfp4", "fp8"])
def test_each_float_array_of_quantized_weights_raises_if_it_is_differentiated(kind, rng):
    weights, x = draw_weights(rng, kind, (1, 32, 8), offset=True)[0], np.ones((2, 32), "f4")
    parts = {name: part for name, part in vars(weights).items() if part is not None}
    floats = [name for name, part in parts.items() if jnp.issubdtype(part.dtype, jnp.floating)]
    assert "scale" in floats
    for name in floats:

        def total(x, part, name=name):
            return grouped_matmul(x, dataclasses.replace(weights, **{name: part}), [2]).sum()

        with pytest.raises(NotImplementedError, match=r"no gradient: .* dequantize\(\)"):
            jax.eval_shape(jax.grad(jax.checkpoint(total), (0, 1)), x, parts[name])


def test_a_result_that_the_loss_ignores_gives_zeros():
    def second(x, w):
        return jax.jit(lambda x, w: (grouped_matmul(x, w, [2]), x.sum()))(x, w)[1]

    x, w = np.ones((2, 8), "f4"), np.ones((1, 8, 8), "f4")
    assert_same_bits(jax.grad(second, (0, 1))(x, w), (x, 0 * w))


@pytest.mark.optimized
def test_weights_stay_packed_and_the_program_does_not_grow_with_the_experts():
    def finalize(x, words, scale, sizes, index):
        weights = Int4Weights.from_packed(words, scale)
        return grouped_matmul_finalize_routing(x, weights, sizes, index, num_rows=16)

    def shapes(e, m=128, k=2048, n=7168):
        arrays = Shape((m, k), "i1"), Shape((e, k, n // 8), "i4"), Shape((e, 16, n), "f4")
        return *arrays, Shape((e,), "i4"), Shape((m,), "i4")

    assert scratch_bytes(finalize, *shapes(256)) < 2 * 2048 * 7168 + 4 * 128 * 7168
    few, many = (jax.jit(finalize).lower(*shapes(e)).as_text().count("\n") for e in (8, 256))
    assert few == many


GOOD = {
    "x": np.ones((4, 6), "i1"),
    "weights": Int4Weights(np.ones((2, 6, 1), "i4"), np.ones((2, 1, 8), "f4")),
    "group_sizes": [1, 3],
    "row_index": [0, 1, 1, 2],
    "num_rows": 3,
}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", np.ones((4, 6), "i2")),
        ("x", np.ones((4, 5), "i1")),
        ("x", [[128] * 6] * 4),
        ("weights", np.ones((2, 6, 1), "i4")),
        ("weights", np.ones((6, 8), "f4")),
        ("weights", Int4Weights(np.ones((2, 6, 2), "i4"), np.ones((2, 1, 8), "f4"))),
        ("group_sizes", [0, 1, 4]),
        ("group_sizes", [1.0, 3.0]),
        ("group_sizes", [3, 4]),
        ("group_sizes", [-3, 5]),
        ("group_sizes", [2**31 - 1] * 2),
        ("row_index", [0, 1]),
        ("row_index", np.array([0, 1, 1, 2**32])),
        ("num_rows", -1),
        ("x_scale", np.ones((4, 1), "f4")),
        ("routing_weights", np.ones(4, "i4")),
        ("shared", np.ones((4, 8), "f4")),
        ("shared", np.ones((2, 7), "f4")),
        ("shared_weight", [1.0, 2.0]),
        ("shared_offset", -1),
        ("implementation", 3),
    ],
)
def test_invalid(name, value):
    with refused(name):
        grouped_matmul_finalize_routing(**GOOD | {name: value})


@pytest.mark.parametrize("name", GOOD)
def test_missing(name):
    with refused(name, 161001):
        grouped_matmul_finalize_routing(**GOOD | {name: None})


def test_other_refusals():
    with refused("slab"):
        GroupedMatmulTiles((4,), slab=0)
    too_long = Int4Weights(np.zeros((1, 2**21, 1), "i4"), np.ones((1, 1, 8), "f4"))
    with refused("weights"):
        grouped_matmul(np.zeros((1, 2**21), "i1"), too_long, [1])


@pytest.mark.slow
def test_element_offsets_past_int32():
    words = jax.jit(lambda: jnp.zeros((256, 2048, 896), "i4").at[255].set(0x11111111))()
    weights = Int4Weights.from_packed(words, np.ones((256, 1, 7168), "f4"))
    call = (np.ones((1, 2048), "i1"), weights, [0] * 255 + [1], [0])
    assert (np.asarray(grouped_matmul_finalize_routing(*call, num_rows=1)) == 2048).all()
