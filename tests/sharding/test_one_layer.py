"""A layer of stacked weights or pages on a mesh, which must never gather the stack."""

import functools

import jax
import numpy as np
import pytest
from jax import P

from jaxaclnn import LowRank, OneLayer, grouped_matmul, paged_attention, quantize_int4, write_pages
from tests.attention import pages
from tests.moe.oracle import among_nan, with_adapter
from tests.sharding.meshes import (
    AUTO,
    EXPLICIT,
    SUMS,
    assert_as_on_one_device,
    each_kind,
    grid,
    place,
    with_gradients,
)
from tests.sharding.test_experts import SPLITS, layer, operands, specs
from tests.support import assert_trees_close, refused

pytestmark = [pytest.mark.extended, pytest.mark.costly]


def stacked_layer(x, weights, up, down, up_bias, down_bias, shared, ids, number, **options):
    def own(matrices):
        return tuple(map(own, matrices)) if type(matrices) is tuple else OneLayer(matrices, number)

    matrices = own(up), own(down), up_bias, down_bias, shared and own(shared)
    return layer(x, weights, *matrices, ids, **options)


def stacked(rng, split):
    """The arguments of `with_gradients(stacked_layer)`, and their specs."""
    (dy, floats, ids), (rows, own, _) = operands(rng, shared=True), specs(**split, shared=True)
    floats, own = list(floats), list(own)
    for i in (2, 3, 6):
        floats[i] = among_nan(floats[i])
        own[i] = jax.tree.map(lambda spec: P(None, *spec), own[i])
    return (dy, floats, ids, np.int32(1)), (rows, own, rows, P())


@pytest.mark.parametrize(
    ("kind", "name", "named"),
    [
        (EXPLICIT, "tokens_and_inner", False),
        (EXPLICIT, "exchange", False),
        (EXPLICIT, "experts_beside_tokens", False),
        (AUTO, "tokens_and_inner", False),
        (AUTO, "tokens_and_inner", True),
        (AUTO, "exchange", True),
    ],
)
def test_the_layer_and_its_gradients(kind, name, named, rng):
    split, allowed = SPLITS[name]
    step = with_gradients(functools.partial(stacked_layer, split=split if named else None))
    plain = with_gradients(stacked_layer)
    assert_as_on_one_device(step, grid(kind), *stacked(rng, split), allowed, plain=plain)


@pytest.mark.parametrize(
    ("kind", "name"), [(EXPLICIT, "exchange"), (EXPLICIT, "inner"), (AUTO, "inner")]
)
def test_quantized_experts(kind, name, rng):
    split, allowed = SPLITS[name]
    (_, floats, *rest), (_, own, *others) = stacked(rng, split)
    for i in (2, 3):
        floats[i] = jax.tree.map(lambda w: among_nan(quantize_int4(w[1], group_size=8)), floats[i])
    assert_as_on_one_device(stacked_layer, grid(kind), (*floats, *rest), (*own, *others), allowed)


@each_kind
@pytest.mark.parametrize(("k", "n"), [("model", None), (None, "model")])
def test_a_grouped_matmul_with_an_adapter(kind, k, n, rng):
    def multiply(x, weights, number):
        return grouped_matmul(x, OneLayer(weights, number), [3, 4])

    dy, x, base = (rng.standard_normal(shape, "f4") for shape in ((8, 16), (8, 32), (2, 32, 16)))
    arrays = dy, (x, among_nan(with_adapter(rng, base, 4))), np.int32(1)
    weights = LowRank(P(None, None, k, n), P(None, None, k), P(None, None, None, n))
    given = P(None, n), (P(None, k), weights), P()
    assert_as_on_one_device(with_gradients(multiply), grid(kind), arrays, given, SUMS)


def test_split_layers_are_refused_on_explicit_axes_and_gathered_on_automatic_ones(rng):
    (_, floats, *rest), _ = stacked(rng, {})
    floats[3] = floats[3][:2]
    want = stacked_layer(*floats, *rest)
    whole, floats[3] = floats[3], place(grid(AUTO), floats[3], P("data"))
    assert_trees_close(jax.jit(stacked_layer)(*floats, *rest), want)
    floats[3] = place(grid(), whole, P("data"))
    with refused(r"down\.stack"):
        stacked_layer(*floats, *rest)


@pytest.mark.parametrize(("kind", "named"), [(EXPLICIT, False), (AUTO, False), (AUTO, True)])
def test_pages_with_split_heads_need_no_communication(kind, named, rng):
    def step(q, keys, values, *places, split=None):
        options = {"layer": places[3], "split": split}
        keys = write_pages(keys, q[:, ::2], *places[:3], **options)
        return keys, paged_attention(q, keys, values, *places[:3], **options)

    q, *pools = (call := pages.draw(rng, [1, 4], [9, 6], 4, rows=5, most=3, heads=(8, 4)).call)[:3]
    arrays, pool = (q, *among_nan(pools), *call[3:], np.int32(1)), P(None, None, None, "model")
    own = functools.partial(step, split={"heads": "model"} if named else None)
    given = P(None, "model"), pool, pool, *[P()] * 4
    assert_as_on_one_device(own, grid(kind), arrays, given, (), plain=step)
    with refused("pages"):
        step(q, place(grid(), arrays[1][:2], P("data")), *arrays[2:])
