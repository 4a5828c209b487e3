"""`expert_layer` split by tokens, by experts and by its inner width, under plain `jit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from jaxaclnn import expert_layer, explain, quantize_int4
from jaxaclnn.core import compat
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
from tests.support import assert_trees_close, refused

pytestmark = [pytest.mark.extended, pytest.mark.costly]

EXCHANGE = {"collective-permute", *SUMS}


def layer(x, weights, up, down, up_bias, down_bias, shared, ids, **options):
    extras = {"up_bias": up_bias, "down_bias": down_bias, "shared_experts": shared}
    return expert_layer(x, ids, weights, up, down, **extras, **options)


def operands(rng, shared=False):
    """A cotangent, the floats of `layer`, and the ids. One token is padding and holds NaN."""

    def draw(*shape):
        return rng.standard_normal(shape, "f4") / 3

    x, weights, ids = draw(16, 8), draw(16, 2), rng.integers(-1, 4, (16, 2))
    x[5], weights[5], ids[5] = np.nan, np.nan, -1
    routed = (
        (draw(4, 8, 32), draw(4, 8, 32)),
        draw(4, 32, 8),
        (draw(4, 32), draw(4, 32)),
        draw(4, 8),
    )
    more = ((draw(1, 8, 16), draw(1, 8, 16)), draw(1, 16, 8)) if shared else None
    return draw(16, 8), (x, weights, *routed, more), ids


def specs(tokens=None, experts=None, inner=None, shared=False, fsdp=None):
    rows, up, down = P(tokens), P(experts, fsdp, inner), P(experts, inner, fsdp)
    more = (P(None, None, inner), P(None, inner)) if shared else None
    return rows, (rows, rows, up, down, P(experts, inner), P(experts), more), rows


ALL = ("data", "model")
SPLITS = {
    "tokens": ({"tokens": ALL}, SUMS),
    "inner": ({"inner": "model"}, SUMS),
    "tokens_and_inner": ({"tokens": "data", "inner": "model"}, SUMS),
    "exchange": ({"tokens": ALL, "experts": "model"}, EXCHANGE),
    "experts_beside_tokens": ({"tokens": "data", "experts": "model"}, SUMS),
    "exchange_and_inner": ({"tokens": "data", "experts": "data", "inner": "model"}, EXCHANGE),
}


@pytest.mark.parametrize(
    ("kind", "name"),
    [*((EXPLICIT, name) for name in SPLITS), (AUTO, "tokens"), (AUTO, "tokens_and_inner")],
)
def test_it_follows_its_arrays(kind, name, rng):
    split, allowed = SPLITS[name]
    if name == "exchange_and_inner" and not compat.KEEPS_UNMAPPED_SPLITS:
        allowed = {"all-gather", *allowed}
    shared = name in ("tokens_and_inner", "exchange")
    arrays, given = operands(rng, shared), specs(**split, shared=shared)
    assert_as_on_one_device(with_gradients(layer), grid(kind), arrays, given, allowed)


@pytest.mark.parametrize("name", ["tokens", "inner", "experts_beside_tokens"])
def test_an_eager_call_finds_the_mesh_in_its_arrays(name, rng):
    arrays = operands(rng)[1:]
    floats, ids = place(grid(), arrays, specs(**SPLITS[name][0])[1:])
    assert_trees_close(layer(*floats, ids), layer(*arrays[0], arrays[1]))


@pytest.mark.parametrize(
    ("kind", "name"), [(AUTO, "exchange"), (AUTO, "tokens_and_inner"), (EXPLICIT, "tokens")]
)
def test_a_named_split(kind, name, rng):
    split, allowed = SPLITS[name]
    step, plain = with_gradients(functools.partial(layer, split=split)), with_gradients(layer)
    assert_as_on_one_device(step, grid(kind), operands(rng), specs(**split), allowed, plain=plain)


@pytest.mark.parametrize("name", ["tokens_and_inner", "exchange_and_inner", "all_apart"])
def test_bfloat16_gradients_are_summed_beside_an_explicit_axis(name, rng):
    apart = name == "all_apart"
    split = {"tokens": "data", "experts": "expert", "inner": "model"} if apart else SPLITS[name][0]
    *floats, ids = operands(rng, shared=True)
    arrays = *jax.tree.map(lambda x: x.astype(jnp.bfloat16), floats), ids
    step, mesh = jax.jit(with_gradients(layer)), grid(data=2, expert=2, model=2)
    got = step(*place(mesh, arrays, specs(**split, shared=True)))
    assert_trees_close(got, step(*arrays), 2**-6)


@pytest.mark.parametrize("how", ["explicit", "automatic", "named"])
def test_an_activation_sees_whole_rows_and_may_learn(how, rng):
    split = {"tokens": "data", "inner": "model"}

    def learned(gain, *arrays, split=None):
        def activation(gate, up):
            return gain[None] * up * jax.nn.softmax(gate)

        return layer(*arrays, activation=activation, split=split)

    (dy, floats, ids), (rows, own, _) = operands(rng), specs(**split)
    arrays, given = (dy, (rng.random(32, "f4"), *floats), ids), (rows, (P("model"), *own), rows)
    step = with_gradients(functools.partial(learned, split=split if how == "named" else None))
    mesh = grid(EXPLICIT if how == "explicit" else AUTO)
    assert_as_on_one_device(step, mesh, arrays, given, SUMS, plain=with_gradients(learned))


@pytest.mark.parametrize(
    ("kind", "name"),
    [(EXPLICIT, "tokens_and_inner"), (EXPLICIT, "exchange"), (AUTO, "tokens_and_inner")],
)
def test_quantized_experts(kind, name, rng):
    split, allowed = SPLITS[name]
    (_, (x, weights, up, down, *rest), ids), (rows, own, _) = operands(rng), specs(**split)
    up, down = jax.tree.map(lambda w: quantize_int4(w, group_size=8), (up, down))
    arrays = x, weights, up, down, *rest, ids
    assert_as_on_one_device(layer, grid(kind), arrays, (*own, rows), allowed)


@each_kind
def test_weights_split_over_the_tokens_axes_are_gathered_and_explain_says_so(kind, rng):
    arrays, given = operands(rng), specs(tokens="data", fsdp="data", inner="model")
    allowed = {"all-gather", *SUMS}
    assert_as_on_one_device(with_gradients(layer), grid(kind), arrays, given, allowed)
    choices = explain(with_gradients(layer), *place(grid(kind), arrays, given))
    assert "gathers" in choices[0].reason


def test_experts_on_automatic_axes_are_right_without_a_name(rng):
    arrays, given = operands(rng), specs(**SPLITS["exchange"][0])
    got = jax.jit(with_gradients(layer))(*place(grid(AUTO), arrays, given))
    assert_trees_close(got, jax.jit(with_gradients(layer))(*arrays))


@each_kind
def test_vmap_over_a_split_axis(kind, rng):
    def by_row(x, weights, *rest):
        *experts, ids = rest
        rows = jax.vmap(lambda x, weights, ids: layer(x, weights, *experts, ids))
        return rows(*(part.reshape(4, 4, -1) for part in (x, weights, ids))).reshape(x.shape)

    given = specs(tokens="data", inner="model")
    step = with_gradients(by_row)
    assert_as_on_one_device(step, grid(kind), operands(rng), given, SUMS, set_mesh=True)


@each_kind
def test_grad_under_a_shard_map_over_one_of_two_axes(kind, rng):
    (rows, own, _), mesh, arrays = specs(tokens="data"), grid(kind), operands(rng)
    options = {"in_specs": (*own, rows), "out_specs": rows, "axis_names": {"data"}}
    step = jax.jit(with_gradients(jax.shard_map(layer, mesh=mesh, **options)))
    got = step(*place(mesh, arrays, specs(tokens="data", inner="model")))
    assert_trees_close(got, jax.jit(with_gradients(layer))(*arrays))


def test_a_pair_is_right_inside_a_hand_written_shard_map(rng):
    def part(x, weights, up, down, ids):
        return jax.lax.psum(expert_layer(x, ids, weights, up, down), "model")

    (_, floats, ids), (rows, own, _) = operands(rng), specs(tokens="data", inner="model")
    mapped = jax.shard_map(part, mesh=grid(AUTO), in_specs=(*own[:4], rows), out_specs=rows)
    x, weights, up, down = floats[:4]
    want = expert_layer(x, ids, weights, jnp.concatenate(up, 2), down)
    assert_trees_close(jax.jit(mapped)(*floats[:4], ids), want)


def test_splits_that_cannot_work_are_named(rng):
    _, (x, weights, up, down, *_), ids = operands(rng)
    fused = np.concatenate(up, 2)
    with pytest.raises(ValueError, match=r"^up: .* a pair \(gate, up\)"):
        expert_layer(x, ids, weights, *place(grid(), (fused, down), specs(inner="model")[1][2:4]))
    mesh = grid(data=2, model=2)
    with refused("up"):
        expert_layer(place(mesh, x, P("data")), ids, weights, *place(mesh, (fused, down), P(ALL)))
    with refused("split"):
        split = {"tokens": "data", "inner": "data"}
        expert_layer(place(mesh, x, P("data")), ids, weights, up, down, split=split)
