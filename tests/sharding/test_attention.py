"""Attention split by batch and by heads, on explicit and automatic axes, under plain `jit`."""

import functools

import jax
import numpy as np
import pytest
from jax import P

import jaxaclnn
from jaxaclnn import aclnn, varlen_attention
from tests.attention import pages
from tests.attention.harness import SMALL_TILES, each_backend, traits
from tests.attention.oracle import draw
from tests.sharding.meshes import (
    AUTO,
    EXPLICIT,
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

CU, HEADS, BOTH = np.int32([0, 3, 8]), P(None, "model"), P("data", None, "model")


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
    on, mesh = traits(backend), jax.make_mesh((2,), ("model",), (EXPLICIT,))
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
        (EXPLICIT, 2, HEADS, P()),
        (EXPLICIT, 8, P(None, ("data", "model")), P(None, ("data", "model"))),
        (AUTO, 4, P("data", "model"), HEADS),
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
        step(place(grid(), x, P(None, None, None, "data")))


def test_explicitly_split_tokens_are_refused_rather_than_gathered():
    x = np.ones((8, 4, 2), "f4")
    with refused("value"):
        varlen_attention(x, x, place(grid(), x, P("data")), CU)


SEGMENTS = np.int32([[0, 0, 1, 1, 1, -1], [-1, 4, 4, -1, 4, 4], [7] * 6, [0, 1, 0, 0, -1, -1]])


def batch(rng, key_heads=4):
    """A cotangent, and query, key and value."""
    dy, q, k, v = (rng.standard_normal((4, 6, n, 8), "f4") for n in (8, 8, key_heads, key_heads))
    return dy, (q, k, v)


@each_kind
def test_a_batch_split_with_its_heads_needs_no_communication(kind, rng):
    def attend(q, k, v, ids):
        return jaxaclnn.dot_product_attention(q, k, v, is_causal=True, segment_ids=ids)

    arrays, specs = (*batch(rng), SEGMENTS), (BOTH, BOTH, P("data"))
    assert_as_on_one_device(with_gradients(attend), grid(kind), arrays, specs, ())


@each_kind
@pytest.mark.parametrize("key_heads", [1, 2])
def test_flax_attention_draws_one_devices_dropout_bits(kind, key_heads, rng):
    """With fewer key heads than devices, and with learned terms that the batch shares."""

    def attend(q, k, v, bias, sinks, mask, lengths):
        dropout = {
            "dropout_rate": 0.3,
            "dropout_rng": jax.random.key(2),
            "broadcast_dropout": False,
        }
        return jaxaclnn.flax_attention(q, k, v, bias, mask, lengths=lengths, sinks=sinks, **dropout)

    dy, floats = batch(rng, key_heads)
    floats += rng.random((8, 6, 6), "f4"), rng.random(8, "f4")
    arrays = dy, floats, rng.random((4, 1, 6, 6)) < 0.8, np.int32([6, 0, 3, 5])
    rows = P("data")
    specs = BOTH, (BOTH, rows, rows, P("model"), P("model")), rows, rows
    # XLA may give two key heads half of a mesh axis, and they then have to be copied.
    allowed = {"all-gather", *SUMS} if (kind, key_heads) == (AUTO, 2) else SUMS
    step = with_gradients(attend)
    assert_as_on_one_device(step, grid(kind), arrays, specs, allowed, out_specs=(BOTH, (specs[1],)))


@each_kind
@pytest.mark.parametrize("order", ["grad of vmap", "vmap of grad"])
def test_vmap_over_a_split_axis(kind, order, rng):
    def attend(q, k, v, offsets):
        return varlen_attention(q, k, v, offsets, is_causal=True)

    inside = order == "vmap of grad"
    step = jax.vmap(with_gradients(attend)) if inside else with_gradients(jax.vmap(attend))
    arrays = *batch(rng), np.int32([[0, 2, 6], [0, 0, 5], [0, 6, 6], [0, 1, 2]])
    assert_as_on_one_device(step, grid(kind), arrays, (BOTH, BOTH, P("data")), ())


@each_kind
def test_vmap_over_a_meshs_only_axis_with_a_shared_argument(kind, rng):
    def attend(q, k, v, sinks):
        return jax.vmap(lambda *x: varlen_attention(*x, [0, 2, 6], sinks=sinks))(q, k, v)

    dy, floats = batch(rng)
    arrays, specs = (dy, (*floats, rng.random(8, "f4"))), (P("data"), (*[P("data")] * 3, P()))
    assert_as_on_one_device(with_gradients(attend), grid(kind, data=2), arrays, specs, SUMS)


@each_kind
def test_a_named_split(kind, rng):
    attend = functools.partial(jaxaclnn.dot_product_attention, is_causal=True)
    named = functools.partial(attend, split={"batch": "data", "heads": ["model"]})
    steps = with_gradients(named), with_gradients(attend)
    assert_as_on_one_device(steps[0], grid(kind), batch(rng), (BOTH, BOTH), (), plain=steps[1])


@pytest.mark.parametrize(
    "split",
    [
        P("data"),
        {"rows": "data"},
        {"batch": "nowhere"},
        {"batch": ("data", "model")},
        {"batch": "data", "heads": "data"},
    ],
    ids=str,
)
def test_a_bad_split_is_named(split, rng):
    with refused("split"):
        jaxaclnn.dot_product_attention(*place(grid(AUTO), batch(rng)[1], BOTH), split=split)


def test_a_split_needs_a_mesh(rng):
    with pytest.raises(jaxaclnn.AclnnError, match="set_mesh"):
        jaxaclnn.dot_product_attention(*batch(rng)[1], split={"batch": "data"})


@each_kind
def test_grad_under_a_shard_map_over_one_of_two_axes(kind, rng):
    attend = functools.partial(jaxaclnn.dot_product_attention, is_causal=True)
    rows, mesh = P("data"), grid(kind)
    mapped = jax.shard_map(attend, mesh=mesh, in_specs=rows, out_specs=rows, axis_names={"data"})
    arrays = batch(rng)
    got = jax.jit(with_gradients(mapped))(*place(mesh, arrays, (BOTH, BOTH)))
    assert_trees_close(got, jax.jit(with_gradients(attend))(*arrays))


def test_a_program_for_automatic_axes_can_be_exported(rng):
    attend, arrays = jax.jit(jaxaclnn.dot_product_attention), batch(rng)[1]
    placed = place(grid(AUTO), arrays, BOTH)
    stored = jax.export.export(attend)(*placed).serialize()
    assert_trees_close(jax.export.deserialize(stored).call(*placed), attend(*arrays))


def test_explain_says_what_is_gathered(rng):
    q, k, v = batch(rng)[1]

    def reason(kind, key_spec):
        arrays = place(grid(kind), (q, k, v), (BOTH, key_spec, BOTH))
        return jaxaclnn.explain(jaxaclnn.dot_product_attention, *arrays)[0].reason

    assert "gathers" not in reason(EXPLICIT, BOTH)
    assert "it gathers key" in reason(EXPLICIT, P("model"))
    assert "split it by batch and heads" in reason(AUTO, BOTH)


@each_kind
def test_paged_attention_on_split_heads_needs_no_communication(kind, rng):
    def step(q, keys, values, table, offsets, lengths, scales):
        keys = jaxaclnn.write_pages(keys, q[:, ::2], table, offsets, lengths)
        options = {"key_scale": scales, "sinks": np.arange(8, dtype="f4")}
        return keys, jaxaclnn.paged_attention(q, keys, values, table, offsets, lengths, **options)

    case = pages.draw(rng, [1, 4], [9, 6], 4, rows=5, most=3, heads=(8, 4))
    arrays, pool = (*case.call, rng.random(4, "f4")), P(None, None, "model")
    assert_as_on_one_device(step, grid(kind), arrays, (HEADS, pool, pool, *[P()] * 4), ())
    with refused("pages"):
        step(arrays[0], place(grid(), arrays[1], P("data")), *arrays[2:])
