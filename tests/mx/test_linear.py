"""The MXFP8 linear layer, and summing its weight gradients over micro-batches."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxaclnn import mx_linear
from jaxaclnn.core import compat
from tests.backends import assert_transforms_on, examples, is_interpreted
from tests.mx import oracle
from tests.mx.harness import each_backend, each_backend_and_transformation, traits
from tests.mx.oracle import E4M3, E5M2
from tests.support import assert_close, assert_trees_close, refused


def product(a, b, types=(E4M3, E4M3)):
    lhs, rhs = (oracle.quantize(x, t, "ceil") for x, t in zip((a, b), types, strict=True))
    return oracle.values(lhs).T @ oracle.values(rhs)


@pytest.mark.costly
@each_backend_and_transformation
def test_each_matmul_quantizes_along_its_own_sum(backend, transformation, rng):
    linear = functools.partial(mx_linear, gradient_dtype=E5M2, implementation=backend)

    def step(x, w, dy):
        out, pull_back = jax.vjp(linear, x, w)
        return out, *pull_back(dy)

    rows, k, n = traits(backend).longer(40, 33, 35) if transformation == "x64" else (40, 33, 35)
    shapes = (rows, k), (k, n), (rows, n)
    examples = [tuple(rng.standard_normal(shape, "f4") for shape in shapes) for _ in range(2)]
    wanted = [
        (product(x.T, w), product(dy.T, w.T, (E5M2, E4M3)), product(x, dy, (E4M3, E5M2)))
        for x, w, dy in examples
    ]
    assert_transforms_on(backend, transformation, step, examples, wanted, traits(backend).tolerance)


@pytest.mark.optimized
@each_backend
def test_micro_batches_sum_into_one_donated_buffer(backend, rng):
    w, start = rng.standard_normal((2, 64, 48), "f4")
    xs, dys = rng.standard_normal((3, 2, 20, 64), "f4"), rng.standard_normal((3, 2, 20, 48), "f4")

    @jax.jit(donate_argnums=0)
    def accumulate(total, w, xs, dys):
        ref = jax.new_ref(total)

        def loss(w, x, dy):
            return (mx_linear(x, w, grad_into=ref, implementation=backend) * dy).sum()

        leftovers = jax.lax.map(lambda batch: jax.grad(loss)(w, *batch), (xs, dys))
        return jax.freeze(ref), leftovers

    compiled = accumulate.lower(start, w, xs, dys).compile()
    assert compiled.memory_analysis().alias_size_in_bytes == start.nbytes
    if not is_interpreted(backend):  # an interpreter keeps its own copy of every array
        assert not re.search(r"f32\[64,48\]\S* copy\(", compiled.as_text())

    buffer = jnp.array(start)
    address = buffer.unsafe_buffer_pointer()
    total, leftovers = compiled(buffer, w, xs, dys)
    parts = (product(x.reshape(40, 64), dy.reshape(40, 48)) for x, dy in zip(xs, dys, strict=True))
    assert_close(total, start + sum(parts))
    assert total.unsafe_buffer_pointer() == address and not leftovers.any()


@pytest.mark.optimized
@each_backend
@examples(
    exponents=st.lists(st.integers(-50, 50), min_size=3, max_size=3), seed=st.integers(0, 999)
)
def test_operands_and_cotangents_of_extreme_sizes(backend, exponents, seed):
    rng, shapes = np.random.default_rng(seed), [(40, 33), (33, 35), (40, 35)]
    x, w, dy = (
        np.float32(2.0**e * rng.standard_normal(s)) for e, s in zip(exponents, shapes, strict=True)
    )
    out, pull_back = jax.vjp(functools.partial(mx_linear, implementation=backend), x, w)
    assert_trees_close((out, *pull_back(dy)), (product(x.T, w), product(dy.T, w.T), product(x, dy)))


@pytest.mark.parametrize("padding", [1e6, np.nan])
@pytest.mark.parametrize("side", [0, 1], ids=["x", "cotangent"])
def test_a_row_that_adds_nothing_sets_no_scale(side, padding):
    columns = np.float32([[[1], [1], [0]]] * 2)
    columns[side, 2] = padding
    x, dy = columns
    (dw,) = jax.vjp(functools.partial(mx_linear, x), jnp.ones((1, 1)))[1](dy)
    assert dw.tolist() == [[2]]


@pytest.mark.skipif(not compat.BATCHES_REFERENCES, reason="this jax cannot batch such a reference")
@pytest.mark.parametrize("form", ["own_totals", "grad_of_vmap", "vmap_of_grad"])
def test_examples_under_vmap_add_to_a_total(form, rng):
    xs, dy = rng.standard_normal((2, 3, 40, 33), "f4"), rng.standard_normal((40, 5), "f4")
    parts = np.array([[product(x, dy) for x in batch] for batch in xs])

    def loss(w, x, total):
        return (mx_linear(x, w, grad_into=total) * dy).sum()

    def twice(function, axes):
        return jax.vmap(jax.vmap(function, axes), axes)

    @jax.jit
    def accumulate(w):
        total = jax.new_ref(jnp.ones((2, 3, 33, 5) if form == "own_totals" else (33, 5)))
        axes = None, 0, 0 if form == "own_totals" else None
        if form == "vmap_of_grad":
            twice(jax.grad(loss), axes)(w, xs, total)
        else:
            jax.grad(lambda w: twice(loss, axes)(w, xs, total).sum())(w)
        return jax.freeze(total)

    want = 1 + (parts if form == "own_totals" else parts.sum((0, 1)))
    assert_close(accumulate(jnp.ones((33, 5))), want)


@pytest.mark.parametrize("into_total", [False, *[True] * compat.BATCHES_REFERENCES])
def test_rows_and_weights_that_are_split_over_one_axis(into_total, rng):
    x, w, dy = rng.standard_normal((3, 64, 64), "f4")

    @jax.jit
    def gradient(x, w, dy):
        if not into_total:
            return jax.grad(lambda w: (mx_linear(x, w) * dy).sum())(w)
        total, rows = jax.new_ref(jnp.zeros((64, 64))), jax.P("t")
        linear = jax.shard_map(
            lambda x, w, total: mx_linear(x, w, grad_into=total),
            in_specs=(rows, jax.P(), jax.P()),
            out_specs=rows,
        )
        jax.grad(lambda w: (linear(x, w, total) * dy).sum())(jax.reshard(w, jax.P()))
        return jax.freeze(total)

    with jax.set_mesh(jax.make_mesh((2,), ("t",))):
        got = gradient(*jax.device_put((x, w, dy), jax.P("t")))
    assert_close(got, product(x, dy))


def test_types_follow_the_operands():
    x, w = jnp.ones((3, 4), jnp.bfloat16), jnp.ones((4, 2))
    out, pull_back = jax.vjp(mx_linear, x, w)
    assert [a.dtype for a in (out, *pull_back(out))] == [jnp.bfloat16, jnp.bfloat16, jnp.float32]


@pytest.mark.parametrize("shape", [(0, 4, 2), (3, 0, 2), (3, 4, 0)])
def test_empty_arrays(shape):
    x, w = jnp.ones(shape[:2]), jnp.ones(shape[1:])
    got, want = (jax.vjp(f, x, w) for f in (mx_linear, jnp.matmul))
    assert_trees_close((got[0], got[1](got[0])), (want[0], want[1](want[0])))


def test_refusals():
    x, w = jnp.ones((3, 4)), jnp.ones((4, 2))
    with refused("weight"):
        mx_linear(x, w.T)
    for total in (w, jax.new_ref(w.T), jax.new_ref(w.astype(jnp.bfloat16))):
        with refused("grad_into"):
            mx_linear(x, w, grad_into=total)
