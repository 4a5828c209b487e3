"""Heads and columns split over explicit and automatic mesh axes, under plain `jit`."""

import re

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxaclnn
from jaxaclnn import aclnn, varlen_attention
from tests.attention.harness import SMALL_TILES, each_backend, traits
from tests.attention.oracle import draw
from tests.moe import oracle as moe_oracle
from tests.mx import oracle as mx_oracle
from tests.support import assert_trees_close, refused

CU, HEADS, COLUMNS = np.int32([0, 3, 8]), P(None, "model"), P(None, None, "model")


def grid(kind=AxisType.Explicit):
    return jax.make_mesh((2, 4), ("data", "model"), (kind,) * 2)


def place(mesh, arrays, specs):
    return jax.device_put(arrays, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs))


def collectives(function, *arrays):
    """The results, and the kinds of communication that it took."""
    compiled = jax.jit(function).lower(*arrays).compile()
    kinds = re.findall(
        r"\b(all-gather|all-reduce|all-to-all|collective-permute)\(", compiled.as_text()
    )
    return compiled(*arrays), set(kinds)


def attention_step(backend):
    def step(q, k, v, dy, learned):
        def attend(q, k, v, learned):
            options = {"is_causal": True, "dropout_rate": 0.2, "dropout_key": jax.random.key(1)}
            return varlen_attention(q, k, v, CU, implementation=backend, **options, **learned)

        out, pull_back = jax.vjp(attend, q, k, v, learned)
        return out, *pull_back(dy)

    return step


@each_backend
@pytest.mark.beyond_ascend("dropout")
def test_explicitly_split_heads_need_no_communication(backend, rng):
    on, mesh = traits(backend), jax.make_mesh((2,), ("model",), (AxisType.Explicit,))
    learned = {"alibi_slopes": rng.random(4, "f4"), "sinks": rng.random(4, "f4")}
    specs = dict.fromkeys(learned, P("model"))
    if on.tables:
        learned["bias"], specs["bias"] = rng.random((1, 4, 5, 5), "f4"), HEADS
    arrays = (*on.draw(rng, [3, 5]), learned)
    got, kinds = collectives(attention_step(backend), *place(mesh, arrays, (*[HEADS] * 4, specs)))
    on.assert_close(got, jax.jit(attention_step("reference"))(*arrays))
    assert jax.typeof(got[0]).sharding.spec == P(None, "model", None)
    assert not kinds or getattr(backend, "interpret", False)


@pytest.mark.parametrize(
    ("kind", "key_heads", "query_spec", "key_spec"),
    [
        (AxisType.Explicit, 2, HEADS, P()),
        (AxisType.Explicit, 8, P(None, ("data", "model")), P(None, ("data", "model"))),
        (AxisType.Auto, 4, P("data", "model"), HEADS),
    ],
    ids=["few_key_heads", "two_axes", "automatic"],
)
def test_other_shardings_are_right(kind, key_heads, query_spec, key_spec, rng):
    arrays = (*draw(rng, [3, 5], heads=(8, key_heads)), {})
    with jax.set_mesh(grid(kind)):
        placed = place(grid(kind), arrays, (query_spec, key_spec, key_spec, query_spec, {}))
        got = jax.jit(attention_step(SMALL_TILES))(*placed)
    assert_trees_close(got, jax.jit(attention_step("reference"))(*arrays))


@pytest.mark.parametrize("flat_table", [False, True])
def test_the_vendors_functions_on_split_heads(flat_table, rng):
    arrays = draw(rng, [3, 5], heads=(8, 2))
    options = {"actual_seq_qlen": [3, 8], "actual_seq_kvlen": [3, 8], "implementation": SMALL_TILES}
    if flat_table:
        options |= {"drop_mask": rng.integers(0, 256, 34, "u1"), "keep_prob": 0.5}

    @jax.jit
    def step(q, k, v, dy):
        result = aclnn.flash_attention_varlen_score_v2(q, k, v, **options)
        saved = {"softmax_max": result[0], "softmax_sum": result[1], "attention_in": result[3]}
        return result, aclnn.flash_attention_unpadding_score_grad_v2(
            q, k, v, dy, **saved, **options
        )

    assert_trees_close(step(*place(grid(), arrays, (HEADS, P(), P(), HEADS))), step(*arrays))


def test_the_padded_adapter_on_split_heads(rng):
    x = rng.standard_normal((2, 5, 4, 8), "f4")

    @jax.jit
    @jax.value_and_grad
    def step(x):
        options = {"is_causal": True, "query_seq_lengths": np.int32([5, 2])}
        return (
            jaxaclnn.dot_product_attention(x, x, x, implementation=SMALL_TILES, **options) ** 2
        ).sum()

    assert_trees_close(step(place(grid(), x, P(None, None, "model"))), step(x))
    with refused("query"):
        step(place(grid(), x, P("data")))


def test_explicitly_split_tokens_are_refused_rather_than_gathered():
    x = np.ones((8, 4, 2), "f4")
    with refused("value"):
        varlen_attention(x, x, place(grid(), x, P("data")), CU)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_a_quantized_grouped_matmul_split_by_columns(kind, rng):
    weights, real = moe_oracle.draw_weights(rng, "int4", (3, 16, 64), groups=2, offset=True)
    x, sizes, index = moe_oracle.draw_rows(rng, "int4", (9, 16)), [2, 0, 6], np.arange(9) % 4
    shared, ones = rng.standard_normal((4, 64), "f4"), np.ones(9)

    def finalize(weights):
        call = (x, weights, sizes, index)
        return jaxaclnn.grouped_matmul_finalize_routing(*call, num_rows=4, shared=shared)

    got, kinds = collectives(finalize, place(grid(kind), weights, COLUMNS))
    assert_trees_close(got, moe_oracle.finalize(x, real, sizes, index, 4, ones, ones) + shared)
    assert kind == AxisType.Auto or not kinds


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
