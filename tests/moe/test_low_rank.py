"""`LowRank` in both grouped matmuls, against the merged weights in NumPy float64."""

import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaclnn import (
    LowRank,
    from_arrays,
    grouped_matmul,
    grouped_matmul_finalize_routing,
    to_arrays,
)
from tests.layers.test_experts import nested
from tests.moe import oracle
from tests.moe.oracle import draw_rows, draw_weights, with_adapter
from tests.support import (
    TRANSFORMATIONS,
    assert_close,
    assert_same_bits,
    assert_transforms,
    assert_trees_close,
    f64,
    refused,
    stack,
)
from tests.test_export import through_bytes

SIZES, M, SHAPE, TOKENS = np.int32([5, 0, 6]), 13, (3, 32, 16), 4


def merged(real, weights):
    return real + f64(weights.a) @ f64(weights.b)


def finalize(x, weights, index, x_scale, routing_weights):
    options = {"x_scale": x_scale, "routing_weights": routing_weights, "num_rows": TOKENS}
    return grouped_matmul_finalize_routing(x, weights, SIZES, index, **options)


def both_passes(base, index, d_out, *floats):
    def adapted(x, a, b, *factors):
        return finalize(x, LowRank(base, a, b), index, *factors)

    out, pull_back = jax.vjp(adapted, *floats)
    return out, *pull_back(d_out)


def draw_example(rng, kind, rows="f4", adapter="f4"):
    """The arguments of `both_passes` and its results. Padding and dropped rows hold NaN."""
    base, real = draw_weights(rng, kind, SHAPE)
    weights = with_adapter(rng, base, 3, adapter, np.abs(real).mean())
    index, *factors = oracle.draw_routing(rng, SIZES, M, TOKENS)
    index[:2] = -1, TOKENS
    x, d_out = draw_rows(rng, rows, (M, SHAPE[1])), rng.standard_normal((TOKENS, SHAPE[2]), "f4")
    x[:2] = x[SIZES.sum() :] = np.nan
    call = x, merged(real, weights), SIZES, index
    d_x, d_w, *d_factors = oracle.finalize_gradients(*call, *factors, d_out)
    d_a, d_b = d_w @ f64(weights.b).mT, f64(weights.a).mT @ d_w
    wanted = oracle.finalize(*call, TOKENS, *factors), d_x, d_a, d_b, *d_factors
    return (base, index, d_out, x, weights.a, weights.b, *factors), wanted


@pytest.mark.costly
@pytest.mark.parametrize(
    ("kind", "rows", "adapter"),
    [
        *((kind, "float32", "float32") for kind in ("float32", *oracle.FORMATS)),
        ("mxfp4", "bfloat16", "bfloat16"),
        ("bfloat16", "bfloat16", "float32"),
        ("int4", "float16", "float16"),
    ],
)
def test_results_and_gradients(kind, rows, adapter, rng):
    arrays, wanted = draw_example(rng, kind, rows, adapter)
    got = jax.jit(both_passes)(*arrays)
    assert [x.dtype for x in got[:4]] == ["float32", rows, adapter, adapter]
    assert_trees_close(got, wanted, {"float32": 1e-5, "float16": 2**-9, "bfloat16": 2**-6}[rows])


@pytest.mark.costly
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_transformations_of_a_stack(transformation, rng):
    examples, wanted = zip(*(draw_example(rng, "fp8") for _ in range(2)), strict=True)
    assert_transforms(transformation, both_passes, examples, wanted)


def test_vmap_over_adapters_that_share_a_base(rng):
    (base, real), x = draw_weights(rng, "fp8", SHAPE), draw_rows(rng, "f4", (M, SHAPE[1]))
    each = [with_adapter(rng, base, 2) for _ in range(2)]
    multiply = jax.vmap(grouped_matmul, (None, LowRank(None, 0, 0), None))
    got = jax.jit(multiply)(x, dataclasses.replace(stack(each), base=base), SIZES)
    assert_close(got, [oracle.matmul(x, merged(real, one), SIZES) for one in each])


def test_a_float_base_is_differentiated_only_when_asked(rng):
    weights = with_adapter(rng, draw_weights(rng, "f4", SHAPE)[0], 2)
    x = draw_rows(rng, "f4", (M, SHAPE[1]))

    def total(x, *parts):
        return grouped_matmul(x, LowRank(*parts), SIZES).sum()

    def passes(*which):
        program = jax.make_jaxpr(jax.grad(total, which))(x, *vars(weights).values())
        return sum(step.primitive.name == "jaxaclnn_mapped" for step in nested(program.eqns))

    assert [passes(*which) - 3 for which in ((3,), (2, 3), (1, 2, 3), (0, 1, 2, 3))] == [1, 3, 4, 6]
    want = [np.outer(f64(rows).sum(0), np.ones(16)) for rows in np.split(x, SIZES.cumsum())[:3]]
    assert_close(jax.jit(jax.grad(total, 1))(x, *vars(weights).values()), want)


def test_int8_rows_have_a_result_and_no_gradient(rng):
    (base, real), x = draw_weights(rng, "int4", SHAPE), draw_rows(rng, "int4", (M, SHAPE[1]))
    weights, x_scale = with_adapter(rng, base, 3, size=4), rng.random(M, "f4")

    def multiply(b):
        return grouped_matmul(x, dataclasses.replace(weights, b=b), SIZES, x_scale=x_scale)

    assert_close(multiply(weights.b), oracle.matmul(x, merged(real, weights), SIZES, x_scale))
    with pytest.raises(NotImplementedError, match=r"no gradient: .* pass float x"):
        jax.vjp(multiply, weights.b)


@pytest.mark.optimized
@pytest.mark.parametrize("rank", [0, 2])
def test_a_zero_b_keeps_the_bases_bits_and_its_negative_zeros(rank, rng):
    base, x = draw_weights(rng, "int4", SHAPE)[0], draw_rows(rng, "f4", (M, SHAPE[1]))
    x[:4], x_scale = 0, np.resize(np.float32([-1, 1]), M)
    multiply = functools.partial(grouped_matmul, x, group_sizes=SIZES, x_scale=x_scale)
    want = np.asarray(multiply(base))
    assert np.signbit(want[want == 0]).any()
    assert_same_bits(multiply(with_adapter(rng, base, rank, size=0)), want)


@pytest.mark.parametrize("kind", ["bfloat16", "nvfp4"])
def test_shape_and_dequantize_keep_a_stacks_axes(kind, rng):
    drawn = [draw_weights(rng, kind, SHAPE) for _ in range(2)]
    layers = [with_adapter(rng, base, 2) for base, _ in drawn]
    assert stack(layers).shape == (2, *SHAPE)
    want = [merged(real, one) for (_, real), one in zip(drawn, layers, strict=True)]
    assert_close(stack(layers).dequantize(), want)


@pytest.mark.parametrize(
    "restored",
    [
        lambda x: from_arrays(to_arrays(x)),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: through_bytes(lambda x: x, x),
    ],
    ids=["arrays", "pickle", "export"],
)
def test_it_is_saved_and_restored(restored, rng):
    weights = with_adapter(rng, draw_weights(rng, "int4", SHAPE, offset=True)[0], 2)
    assert isinstance(to_arrays(weights).base, dict)
    assert jax.tree.structure(restored(weights)) == jax.tree.structure(weights)
    assert_same_bits(restored(weights), weights)


GOOD = LowRank(np.ones((2, 6, 8), "f4"), np.ones((2, 6, 3), "f4"), np.ones((2, 3, 8), "f4"))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("base", GOOD),
        ("base", np.ones((2, 6, 8), "i1")),
        ("base", np.ones(8, "f4")),
        ("a", GOOD.a.mT),
        ("a", GOOD.a[0]),
        ("a", GOOD.a[:1]),
        ("a", GOOD.a.astype("i4")),
        ("b", GOOD.b[:, :2]),
        ("b", GOOD.b[..., :7]),
        ("b", np.float32(0)),
    ],
)
def test_invalid(field, value):
    weights = dataclasses.replace(GOOD, **{field: value})
    with refused(rf"weights\.{field}"):
        grouped_matmul(jnp.ones((2, 6)), weights, [1, 1])
    with refused(rf"LowRank\.{field}"):
        weights.dequantize()
