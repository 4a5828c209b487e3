"""Both directions of the exchange on simulated devices, against NumPy loops."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import P

from jaxaclnn import attention_to_ffn, combine_slots, ffn_to_attention
from tests.support import assert_close, assert_same_bits, mesh, on_ranks, refused

each_backend = pytest.mark.parametrize("backend", ["xla", "reference"])
each_world = pytest.mark.parametrize(
    ("world", "attention", "capacity", "hops", "backend"),
    [
        (8, 3, 1, None, "xla"),
        (8, 6, None, None, "xla"),
        (3, None, 2, None, "xla"),
        (1, None, 99, None, "xla"),
        (8, 3, 2, 2, "xla"),
        (7, None, 1, 2, "xla"),
        (8, 3, None, None, "reference"),
        (3, None, None, None, "reference"),
    ],
)


def roles(world, attention):
    return (range(world),) * 2 if attention is None else (range(attention), range(attention, world))


@functools.cache
def compiled(function, world, attention, capacity, backend, **options):
    options |= {"num_attention_ranks": attention, "capacity": capacity, "implementation": backend}
    return on_ranks(functools.partial(function, axis_name="ranks", **options), world)


def winners(ranks, slots, attention, window):
    """{(rank, slot): (sender, row)}, and what each sender drops."""
    receivers, senders = roles(len(ranks), attention)
    owners, dropped = {}, np.zeros(len(ranks), int)
    for (sender, row), rank in np.ndenumerate(ranks):
        if sender in senders and rank in receivers and 0 <= slots[sender, row] < window:
            owners[rank, slots[sender, row]] = sender, row
        else:
            dropped[sender] += rank != -1
    return owners, dropped


@pytest.mark.optimized
@each_world
@given(seed=st.integers(0, 999), spread=st.integers(1, 9))
def test_rows_return_bit_for_bit(world, attention, capacity, hops, backend, seed, spread):
    rng = np.random.default_rng(seed)
    x = rng.integers(0, 2**16, (world, 9, 3), np.uint16).view(jnp.bfloat16)
    if backend == "reference":  # its gather may rewrite the payloads of NaN, and flush subnormals
        x = rng.standard_normal(x.shape).astype(x.dtype)
    ranks, slots = rng.integers(-2, spread, (world, 9)), rng.integers(-1, 7, (world, 9))
    options = {"window_shape": (3, 2), "hops": hops}
    window = compiled(ffn_to_attention, world, attention, capacity, backend, **options)(
        x, ranks, slots
    )

    owners, dropped = winners(ranks, slots, attention, 6)
    data, filled = np.zeros((world, 6, 3), x.dtype), np.zeros((world, 6), bool)
    for target, source in owners.items():
        data[target], filled[target] = x[source], True
    assert_same_bits(window[:2], (data.reshape(world, 3, 2, 3), filled.reshape(world, 3, 2)))
    np.testing.assert_array_equal(window.dropped, dropped)


@each_world
@given(seed=st.integers(0, 999), spread=st.integers(1, 9))
def test_tokens_arrive_sorted_by_expert(world, attention, capacity, hops, backend, seed, spread):
    rng = np.random.default_rng(seed)
    x = rng.integers(-128, 128, (world, 4, 3), np.int8), rng.random((world, 4), "f4")
    ids = rng.integers(-2 * (seed % 2), spread, (world, 4, 2))
    send = compiled(attention_to_ffn, world, attention, capacity, backend, num_experts=7, hops=hops)
    batch = jax.device_get(send(x, ids))

    senders, receivers = roles(world, attention)
    share = -(-7 // len(receivers))
    sent = sorted((e, *at) for at, e in np.ndenumerate(ids) if at[0] in senders and 0 <= e < 7)
    for rank in range(world):
        mine = [row for row in sent if receivers[row[0] // share] == rank]
        padding = len(senders) * 8 - len(mine)
        sizes = np.bincount([e % share for e, *_ in mine], minlength=share)
        assert batch.group_sizes[rank].tolist() == sizes.tolist()
        assert batch.ranks[rank].tolist() == [r for _, r, _, _ in mine] + [-1] * padding
        assert batch.slots[rank].tolist() == [2 * t + c for *_, t, c in mine] + [-1] * padding
        for got, source in zip(batch.rows, x, strict=True):
            want = [source[r, t] for _, r, t, _ in mine] + [0 * source[0, 0]] * padding
            np.testing.assert_array_equal(got[rank], want)
        bad = ((ids[rank] < -1) | (ids[rank] >= 7)).sum()
        assert batch.dropped[rank] == (bad if rank in senders else 0)


@each_backend
def test_every_row_aimed_at_one_rank_arrives(backend):
    x = np.arange(32, dtype="f2").reshape(4, 8, 1)
    ranks, slots = np.repeat([[-1], [-1], [0], [0]], 8, 1), np.arange(32).reshape(4, 8) % 16
    window = compiled(ffn_to_attention, 4, 2, 3, backend, window_shape=(4, 4))(x, ranks, slots)
    assert window.data[0].ravel().tolist() == list(range(16, 32))
    assert window.filled.sum((1, 2)).tolist() == [16, 0, 0, 0] and not window.dropped.any()


@each_backend
def test_only_rows_that_arrive_get_a_gradient(backend, rng):
    ranks, slots = rng.integers(-1, 3, (5, 9)), rng.integers(0, 5, (5, 9))
    x, d_data = rng.random((5, 9, 2), "f4"), np.full((5, 4, 2), np.nan, "f4")
    want = np.zeros_like(x)
    for target, source in winners(ranks, slots, 2, 4)[0].items():
        want[source] = d_data[target] = rng.random(2)
    send = compiled(ffn_to_attention, 5, 2, 2, backend, window_shape=4)
    assert_same_bits(jax.vjp(lambda x: send(x, ranks, slots).data, x)[1](d_data), [want])


@each_backend
def test_writing_into_an_earlier_window(backend, rng):
    ranks, slots = rng.integers(-1, 3, (5, 3)), rng.integers(0, 5, (5, 3))
    x, old, d_data = (rng.random((5, rows, 2), "f4") for rows in (3, 4, 4))
    was_filled = rng.random((5, 4)) < 0.5
    data, filled, d_x, d_old = old.copy(), was_filled.copy(), np.zeros_like(x), d_data.copy()
    for target, source in winners(ranks, slots, 2, 4)[0].items():
        data[target], filled[target] = x[source], True
        d_x[source], d_old[target] = d_data[target], 0

    def step(x, old, ranks, slots, was_filled, d_data):
        def send(x, old):
            options = {"window": ({"rows": old}, was_filled), "window_shape": 4}
            options |= {"num_attention_ranks": 2, "hops": 2, "implementation": backend}
            window = ffn_to_attention({"rows": x}, ranks, slots, axis_name="ranks", **options)
            return window.data["rows"], window.filled

        data, pull_back, filled = jax.vjp(send, x, old, has_aux=True)
        return data, filled, *pull_back(d_data)

    got = on_ranks(step, 5)(x, old, ranks, slots, was_filled, d_data)
    assert_same_bits(got, (data, filled, d_x, d_old))


def round_trip(x, ids, weights, backend=None):
    """Expert e multiplies by e + 1."""
    options = {"axis_name": "ranks", "num_attention_ranks": 2, "implementation": backend}
    batch = attention_to_ffn(x, ids, num_experts=2, capacity=2, **options)
    rows = batch.rows * (jax.lax.axis_index("ranks") - 1).astype(x.dtype)
    window = ffn_to_attention(rows, batch.ranks, batch.slots, window_shape=ids.shape, **options)
    return combine_slots(window.data, window.filled, weights)


def exported(function, *batch):
    spec = P("ranks")
    shardings = jax.NamedSharding(mesh(ranks=4), spec)
    arrays = jax.device_put(batch, shardings)
    stored = jax.export.export(on_ranks(jax.vmap(function), 4))(*arrays).serialize()
    return jax.export.deserialize(stored).call(*arrays)


def with_x64(function, *batch):
    with jax.enable_x64(True):
        return on_ranks(jax.vmap(function), 4)(*batch)


def scanned(function, *batch):
    return on_ranks(lambda *xs: jax.lax.map(lambda x: jax.checkpoint(function)(*x), xs), 4)(*batch)


def on_two_axes(function, *batch):
    """Each example gets its own four devices, and needs its own number of passes."""
    spec = P("ranks", "examples")
    whole = jax.vmap(jax.vmap(function))
    return jax.jit(
        jax.shard_map(whole, mesh=mesh(examples=2, ranks=4), in_specs=spec, out_specs=spec)
    )(*batch)


@pytest.mark.parametrize("run", [exported, with_x64, scanned, on_two_axes])
def test_round_trip_and_its_gradients_under_transformations(run, rng):
    def step(x, ids, weights):
        out, pull_back = jax.vjp(lambda x, w: round_trip(x, ids, w), x, weights)
        return out, *pull_back(jnp.ones_like(out))

    x, weights = rng.random((4, 2, 5, 3), "f4"), rng.random((4, 2, 5, 2), "f4")
    ids = rng.integers(-1, 2, weights.shape)
    ids[:, 1, 1:] = -1
    gain = (ids + 1) * (np.arange(4) < 2)[:, None, None, None]
    total = (gain * weights).sum(-1, keepdims=True)
    want = x * total, np.ones_like(x) * total, gain * x.sum(-1, keepdims=True)
    weights[gain == 0] = x[2:] = np.nan
    for got, expected in zip(run(step, x, ids, weights), want, strict=True):
        assert_close(got, expected)


def test_rows_travel_by_ppermute_in_their_own_width():
    x, ids = np.zeros((4, 6, 128), jnp.bfloat16), np.zeros((4, 6, 2), "i4")
    program = on_ranks(round_trip, 4).lower(x, ids, ids.astype("f4")).compile().as_text()
    permutes = [line for line in program.splitlines() if " collective-permute(" in line]
    assert sum(",128]" in line for line in permutes) == 4
    assert all("= u16[" in line or "= s32[" in line for line in permutes)
    assert "all-gather" not in program and "all-to-all" not in program


@pytest.mark.optimized
def test_every_bit_pattern_of_the_narrow_floats_survives():
    halves = np.tile(np.arange(2**16, dtype="u2").reshape(4, -1), (2, 1, 1))
    x = [halves.view(dtype) for dtype in (jnp.bfloat16, "f2", "f4", jnp.float8_e5m2)]
    ranks, slots = np.repeat([[-1], [0]], 4, 1), np.tile(np.arange(4), (2, 1))
    window = compiled(ffn_to_attention, 2, 1, 3, None, window_shape=4)(x, ranks, slots)
    assert_same_bits([np.asarray(rows)[0] for rows in window.data], [rows[1] for rows in x])


def test_no_tokens():
    x, ids = np.zeros((4, 0, 3), "f4"), np.zeros((4, 0, 2), "i4")
    count = on_ranks(lambda _: jnp.array(round_trip(x[0], ids[0], ids[0].astype("f4")).shape), 4)
    assert count(np.zeros(4)).tolist() == [[0, 3]] * 4


OUT = {"x": np.ones((3, 2), "f4"), "expert_ids": [[0]] * 3, "num_experts": 2}
BACK = {"x": np.ones((3, 2), "f4"), "ranks": [0] * 3, "slots": [0, 1, 2], "window_shape": (3, 1)}


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (attention_to_ffn, "x", np.ones((4, 2))),
        (attention_to_ffn, "x", None),
        (attention_to_ffn, "expert_ids", [0, 1, 1]),
        (attention_to_ffn, "num_experts", 0),
        (attention_to_ffn, "num_attention_ranks", 4),
        (attention_to_ffn, "axis_name", "other"),
        (ffn_to_attention, "capacity", 0),
        (ffn_to_attention, "hops", 3),
        (ffn_to_attention, "window", np.zeros((3, 1, 2), "f4")),
        (ffn_to_attention, "window", (np.zeros((3, 1, 2), "f2"), np.zeros((3, 1), bool))),
        (ffn_to_attention, "window", (np.zeros((3, 1, 3), "f4"), np.zeros((3, 1), bool))),
        (ffn_to_attention, "window", (np.zeros((3, 1, 2), "f4"), np.zeros(3, bool))),
        (ffn_to_attention, "slots", [0]),
        (ffn_to_attention, "ranks", [0.0] * 3),
        (ffn_to_attention, "ranks", None),
        (ffn_to_attention, "window_shape", (-1, 2)),
    ],
)
def test_refusals(function, name, value):
    options = (OUT if function is attention_to_ffn else BACK) | {"axis_name": "ranks", name: value}
    with refused(name, 161001 if value is None else 161002):
        on_ranks(lambda _: function(**options), 4)(np.zeros(4))


def test_outside_shard_map():
    with refused("axis_name"):
        attention_to_ffn(**OUT, axis_name="ranks")
