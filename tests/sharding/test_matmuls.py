"""The grouped and MX matmuls, and the MX linear layer, on meshes under plain `jit`."""

import functools

import jax
import numpy as np
import pytest
from jax import P

import jaxaclnn
from tests.moe import oracle as moe_oracle
from tests.mx import oracle as mx_oracle
from tests.sharding.meshes import (
    AUTO,
    SUMS,
    assert_as_on_one_device,
    collectives,
    each_kind,
    grid,
    place,
    with_gradients,
)
from tests.support import assert_trees_close, refused

pytestmark = [pytest.mark.extended, pytest.mark.costly]

COLUMNS, ROWS = P(None, None, "model"), P("data")


@each_kind
def test_a_quantized_grouped_matmul_split_by_columns(kind, rng):
    weights, real = moe_oracle.draw_weights(rng, "int4", (3, 16, 64), groups=2, offset=True)
    x, sizes, index = moe_oracle.draw_rows(rng, "int4", (9, 16)), [2, 0, 6], np.arange(9) % 4
    shared, ones = rng.standard_normal((4, 64), "f4"), np.ones(9)

    def finalize(weights):
        call = (x, weights, sizes, index)
        return jaxaclnn.grouped_matmul_finalize_routing(*call, num_rows=4, shared=shared)

    got, kinds = collectives(finalize, place(grid(kind), weights, COLUMNS))
    assert_trees_close(got, moe_oracle.finalize(x, real, sizes, index, 4, ones, ones) + shared)
    assert not kinds


def test_a_float_grouped_matmul_split_by_columns_has_gradients(rng):
    x, w = rng.standard_normal((5, 4), "f4"), rng.standard_normal((2, 4, 8), "f4")
    step = jax.jit(
        jax.grad(lambda x, w: (jaxaclnn.grouped_matmul(x, w, [2, 3]) ** 2).sum(), (0, 1))
    )
    assert_trees_close(step(x, place(grid(), w, COLUMNS)), step(x, w))
    with refused("weights"):
        step(x, place(grid(), w, P("data")))


@pytest.mark.parametrize(
    ("lhs_spec", "rhs_spec", "communication"),
    [(P(None, "data"), P(None, "model"), set()), (P("data"), P("data", "model"), {"all-reduce"})],
    ids=["columns", "k"],
)
def test_a_split_mx_matmul(lhs_spec, rhs_spec, communication, rng):
    lhs, rhs = (mx_oracle.quantize(rng.standard_normal((64, n))) for n in (6, 8))
    acc = rng.standard_normal((6, 8), "f4")
    operands = place(grid(), lhs, lhs_spec), place(grid(), rhs, rhs_spec)
    got, kinds = collectives(jaxaclnn.mx_matmul_add, acc, *operands)
    mx_oracle.assert_product(np.asarray(got), acc, lhs, rhs)
    assert kinds == communication


def test_an_mx_linear_layer_with_split_tokens_and_columns(rng):
    x, w = rng.standard_normal((64, 16), "f4"), rng.standard_normal((16, 128), "f4")
    step = jax.jit(jax.grad(lambda x, w: (jaxaclnn.mx_linear(x, w) ** 2).sum(), (0, 1)))
    assert_trees_close(step(*place(grid(), (x, w), (P("data"), P(None, "model")))), step(x, w))


@each_kind
@pytest.mark.parametrize("groups", [1, 4])
def test_a_quantized_grouped_matmul_split_along_k(kind, groups, rng):
    weights, _ = moe_oracle.draw_weights(rng, "int4", (3, 64, 16), groups=groups, offset=True)
    specs = jax.tree.map(lambda x: P(None, "model" if x.shape[1] > 1 else None), weights)
    arrays = moe_oracle.draw_rows(rng, "int4", (9, 64)), weights
    multiply = functools.partial(jaxaclnn.grouped_matmul, group_sizes=[2, 0, 6])
    assert_as_on_one_device(multiply, grid(kind), arrays, (P(None, "model"), specs), SUMS)


def test_a_split_that_cuts_a_scale_group_is_refused(rng):
    weights, _ = moe_oracle.draw_weights(rng, "int4", (3, 64, 16), groups=2)
    specs = jax.tree.map(lambda x: P(None, "model") if x.shape[1] > 2 else P(), weights)
    with refused("weights"):
        jaxaclnn.grouped_matmul(np.ones((4, 64), "i1"), place(grid(), weights, specs), [1, 1, 1])


@each_kind
def test_vmap_of_a_grouped_matmul_over_a_split_axis(kind, rng):
    x, w, dy = (rng.standard_normal(s, "f4") for s in ((4, 5, 4), (2, 4, 8), (4, 5, 8)))
    arrays = dy, (x, w), np.int32([[2, 3], [0, 5], [1, 1], [4, 0]])
    step = with_gradients(jax.vmap(jaxaclnn.grouped_matmul, (0, None, 0)))
    specs = P("data", None, "model"), (ROWS, COLUMNS), ROWS
    assert_as_on_one_device(step, grid(kind), arrays, specs, SUMS)


@each_kind
def test_vmap_of_an_mx_matmul_over_a_split_axis(kind, rng):
    def multiply(acc, x):
        return jaxaclnn.mx_matmul_add(acc, jaxaclnn.mx_quantize(x), jaxaclnn.mx_quantize(x))

    arrays = rng.standard_normal((4, 6, 6), "f4"), rng.standard_normal((4, 40, 6), "f4")
    assert_as_on_one_device(jax.vmap(multiply), grid(kind), arrays, ROWS, (), kernels=False)


def linear_operands(rng):
    """Five tokens a row, so that no device has whole blocks of them."""
    dy, x, w = (rng.standard_normal(s, "f4") for s in ((4, 5, 128), (4, 5, 128), (128, 128)))
    # In FP8's normal range a block's scale changes nothing, so other blocks give the same result.
    return np.sign(dy) + dy, (np.sign(x) + x, np.sign(w) + w)


LINEAR = {  # the specs of the result, x and the weight, and the communication that they need
    "tokens": (ROWS, ROWS, P(), SUMS),
    "fsdp": (ROWS, ROWS, P("data"), {"all-gather", *SUMS}),
    "fsdp_and_columns": (P("data", None, "model"), ROWS, P("data", "model"), {"all-gather", *SUMS}),
    "rows": (ROWS, P("data", None, "model"), P("model"), SUMS),
}


@each_kind
@pytest.mark.parametrize("layout", LINEAR)
def test_an_mx_linear_layer(kind, layout, rng):
    out, x, weight, allowed = LINEAR[layout]
    if kind == AUTO and "fsdp" in layout:  # older XLA hands x to the weight's gradient by columns
        allowed = {"all-to-all", *allowed}
    step, arrays, specs = (
        with_gradients(jaxaclnn.mx_linear),
        linear_operands(rng),
        (out, (x, weight)),
    )
    assert_as_on_one_device(step, grid(kind), arrays, specs, allowed, kernels=False)


def test_fsdp_gathers_the_weight_and_never_the_tokens(rng):
    arrays = place(grid(), linear_operands(rng), (ROWS, (ROWS, P("data"))))
    choices = jaxaclnn.explain(with_gradients(jaxaclnn.mx_linear), *arrays)
    assert {x.reason.partition("it gathers ")[2] for x in choices} == {"weight", ""}


def test_an_mx_linear_layer_with_a_named_split(rng):
    named = functools.partial(jaxaclnn.mx_linear, split={"tokens": "data", "outputs": "model"})
    specs = P("data", None, "model"), (ROWS, P(None, "model"))
    options = {"kernels": False, "plain": with_gradients(jaxaclnn.mx_linear)}
    step, arrays = with_gradients(named), linear_operands(rng)
    assert_as_on_one_device(step, grid(AUTO), arrays, specs, SUMS, **options)


@each_kind
def test_vmap_of_an_mx_linear_layer_over_a_split_axis(kind, rng):
    step, specs = with_gradients(jax.vmap(jaxaclnn.mx_linear, (0, None))), (ROWS, (ROWS, P()))
    assert_as_on_one_device(step, grid(kind), linear_operands(rng), specs, SUMS, kernels=False)


def accumulate(total, dy, x, w):
    reference = jax.new_ref(total)
    jax.vjp(lambda w: jaxaclnn.mx_linear(x, w, grad_into=reference), w)[1](dy)
    return jax.freeze(reference)


@each_kind
@pytest.mark.parametrize("spec", [P(), P("data")], ids=["whole", "fsdp"])
def test_grad_into_with_split_tokens(kind, spec, rng):
    dy, (x, w) = linear_operands(rng)
    specs, allowed = (spec, ROWS, ROWS, spec), {"all-gather", *SUMS} if any(spec) else SUMS
    assert_as_on_one_device(accumulate, grid(kind), (w, dy, x, w), specs, allowed, kernels=False)


@pytest.mark.parametrize("own", [False, True], ids=["one_total", "a_total_a_device"])
def test_grad_into_under_shard_map(own, rng):
    dy, (x, w) = linear_operands(rng)
    spec, start = (ROWS, np.concatenate([w, 0 * w])) if own else (P(), w)
    specs = spec, ROWS, ROWS, P()
    mapped = jax.shard_map(accumulate, mesh=grid(AUTO), in_specs=specs, out_specs=spec)
    total = np.asarray(jax.jit(mapped)(start, dy, x, w)).reshape(-1, *w.shape).sum(0)
    assert_trees_close(total, jax.jit(accumulate)(w, dy, x, w))
