"""`aclnn.ffn_to_attention` on simulated devices, against a NumPy loop."""

import functools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import P

from jaxaclnn import aclnn
from tests.aclnn.exchange_oracle import exchange, loop, owners
from tests.support import assert_same_bits, refused

cached_exchange = functools.cache(exchange)


def test_worked_example():
    x, ids = np.zeros((4, 3, 2), "f2"), np.zeros((4, 4, 3), "i4")
    x[2:] = np.arange(1, 13).reshape(2, 3, 2)
    ids[2] = np.transpose([(0, 0, 0, 0), (1, 0, 1, 0), (0, 0, 1, 1)])
    ids[3] = np.transpose([(1, 0, 0, 1), (1, 0, 1, 1), (0, 0, 0, 1)])
    counts, table = np.array([[0], [0], [2], [3]]), np.array([[1, 0]] * 4)
    data, flags, dropped = jax.device_get(exchange(4, (1, 2, 2, 3))(x, ids, counts, table))
    assert data[0, 0].tolist() == [[[0, 0, 0], [7, 8, 0]], [[3, 4, 0], [9, 10, 0]]]
    assert data[1, 0].tolist() == [[[1, 2, 0], [11, 12, 0]], [[0, 0, 0], [0, 0, 0]]]
    assert flags[:2, 0].tolist() == [[[0, 1], [1, 1]], [[1, 1], [0, 0]]]
    assert not (data[2:].any() or flags[2:].any() or dropped.any())


@pytest.mark.parametrize(("count", "excess"), [(8, 0), (9, 1), (2**31 - 1, 2**31 - 9)])
def test_every_row_for_one_rank_arrives_and_an_excess_count_is_reported(count, excess, rng):
    x, ids = rng.standard_normal((4, 8, 5)).astype(jnp.bfloat16), np.zeros((4, 4, 8), "i4")
    ids[2:, 2], ids[2:, 3] = np.divmod(np.arange(16).reshape(2, 8), 4)
    send = cached_exchange(4, (1, 4, 4, 5), capacity=3)
    data, flags, dropped = jax.device_get(send(x, ids, np.array([[0], [0], [count], [8]])))
    assert_same_bits(data[0].reshape(2, 8, 5), x[2:])
    assert flags[0].all() and not flags[1:].any() and not data[1:].any()
    assert dropped.tolist() == [0, 0, excess, 0]


def random_call(rng, world, shape, workers, wild):
    """Any bits at all in the rows and the window, skew, idle ranks, bad ids and duplicates."""

    def bits(*shape):
        return rng.integers(0, 2**16, shape, np.uint16).view(jnp.bfloat16)

    sizes = (rng.integers(1, workers + 1), *shape[:3])
    ids = np.stack([rng.integers(0, size, (world, 10)) for size in sizes], 1)
    beyond = np.array([workers, *shape[:3]])[:, None]
    for bad in (beyond, -1, -2, 2**31 - 1, -(2**31)):
        ids = np.where(rng.random(ids.shape) < wild, bad, ids)
    table = np.tile(rng.permutation(workers), (world, 1))
    table = np.where(rng.random(table.shape) < 2 * wild, rng.choice([-1, workers]), table)
    window = bits(world, *shape), rng.integers(0, 3, (world, *shape[:3]), np.int32)
    return bits(world, 10, 3), ids, rng.integers(-2, 13, (world, 1)), table, window


@pytest.mark.parametrize(
    ("world", "workers", "has_table", "options"),
    [
        (8, 3, True, {"num_attention_ranks": 3, "capacity": 1}),
        (8, 6, False, {"num_attention_ranks": 6, "hops": 2}),
        (7, 2, True, {"capacity": 2, "hops": 2}),
        (3, 3, False, {}),
    ],
)
@given(seed=st.integers(0, 9999), wild=st.sampled_from([0, 0.02, 0.1]))
def test_against_a_loop(world, workers, has_table, options, seed, wild):
    shape = (2, 3, 2, 5)
    x, ids, counts, table, window = random_call(
        np.random.default_rng(seed), world, shape, workers, wild
    )
    table = table if has_table else None
    got = cached_exchange(world, shape, **options)(x, ids, counts, table, window)
    want = loop(x, ids, counts, shape, table, window, options.get("num_attention_ranks"))
    assert_same_bits(got, want)


def test_gradients_of_the_rows_and_of_the_window_with_x64(rng):
    shape = (2, 3, 2, 5)
    x, ids, counts, table, (old, flags) = random_call(rng, 4, shape, 2, 0.02)
    d_data = rng.standard_normal(old.shape).astype(old.dtype)
    d_x, d_old = np.zeros_like(x), d_data.copy()
    for target, source in owners(ids, counts, shape, table)[0].items():
        d_x[source], d_old[target][:3] = d_data[target][:3], 0
    assert d_x.any()

    @jax.jit
    def step(x, old, *addresses):
        def send(x, old):
            window = exchange(4, shape, capacity=2)(x, *addresses, (old, flags))
            return window.token_data, window

        _, pull_back, window = jax.vjp(send, x, old, has_aux=True)
        return window, pull_back(d_data)

    with jax.enable_x64(True):
        window, gradients = step(x, old, ids, counts, table)
    assert_same_bits(window, loop(x, ids, counts, shape, table, (old, flags)))
    assert_same_bits(gradients, (d_x, d_old))


def test_the_size_of_the_vendors_sample():
    command = [sys.executable, "-m", "tests.aclnn.exchange_sample"]
    root = Path(__file__).parents[2]
    finished = subprocess.run(command, capture_output=True, text=True, cwd=root, timeout=300)
    assert finished.stdout == f"{8 * 8 * 9} rows arrived\n", finished.stderr


IDS = ("session_ids", "micro_batch_ids", "token_ids", "expert_offsets")
TENSORS = ("x", *IDS, "actual_token_num")


def traced(H=4, shape=(1, 2, 2, 4), world=4, axis="ranks", Y=3, calls=1, **changes):
    """The shapes of the result, on a mesh that needs no devices."""
    call = {"x": np.ones((Y, H), "f2"), **dict.fromkeys(IDS, [0] * Y), "actual_token_num": [Y]}
    call |= {"group": axis, "world_size": world}
    call |= {"token_info_table_shape": list(shape[:3]), "token_data_shape": np.array(shape)}

    def one_rank():
        window = None
        for _ in range(calls):
            window = aclnn.ffn_to_attention(**{"window": window} | call | changes)
        return window.token_data[None]

    mesh = jax.sharding.AbstractMesh((world,), (axis,))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.eval_shape(jax.shard_map(one_rank, in_specs=(), out_specs=P(axis))).shape


@pytest.mark.parametrize(
    "name", [*TENSORS, "group", "world_size", "token_info_table_shape", "token_data_shape"]
)
def test_missing_arguments(name):
    with refused(name, 161001):
        traced(**({"x": np.ones((3, 4), "f4")} if name in TENSORS else {}) | {name: None})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", np.ones((3, 4), "f4")),
        ("x", np.ones(3, "f2")),
        *((name, np.zeros(3, "f4")) for name in IDS),
        *((name, [0, 0]) for name in IDS),
        ("token_ids", [0, 0, 2**31]),
        ("actual_token_num", [1.0]),
        ("actual_token_num", [1, 1]),
        ("attn_rank_table", [0.0]),
        ("attn_rank_table", [[0]]),
        ("attn_rank_table", []),
        ("attn_rank_table", [0, 1, 2, 3]),
        ("group", "other"),
        ("world_size", 8),
        ("token_info_table_shape", [1, 2]),
        ("token_info_table_shape", 4),
        ("token_info_table_shape", [1, -2, 2]),
        ("token_data_shape", [1, 2, 2]),
        ("token_data_shape", [1, 2, 3, 4]),
        ("token_data_shape", [1, 2, 2, 3]),
        ("window", np.zeros((1, 2, 2, 4), "f2")),
        ("window", (np.zeros((1, 2, 2, 4), jnp.bfloat16), np.zeros((1, 2, 2), "i4"))),
        ("window", (np.zeros((1, 2, 2, 5), "f2"), np.zeros((1, 2, 2), "i4"))),
        ("window", (np.zeros((1, 2, 2, 4), "f2"), np.zeros((2, 2), "i4"))),
        ("num_attention_ranks", 4),
        ("num_attention_ranks", 0),
        ("capacity", 0),
        ("hops", 3),
        ("strict", "yes"),
    ],
)
def test_invalid_arguments(name, value):
    with refused(name):
        traced(**{name: value})


def test_a_table_of_another_length_than_the_attention_ranks():
    with refused("num_attention_ranks"):
        traced(attn_rank_table=[0, 1], num_attention_ranks=3)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("x", {"H": 1023}),
        ("x", {"H": 8193, "shape": (1, 2, 2, 8320)}),
        ("token_data_shape", {"shape": (1, 2, 2, 1151)}),
        ("token_data_shape", {"shape": (1, 2, 2, 8321)}),
        ("token_data_shape", {"shape": (2, 2, 2, 1152)}),
        ("token_data_shape", {"shape": (1, 513, 2, 1152)}),
        ("token_data_shape", {"shape": (1, 0, 2, 1152)}),
        ("token_data_shape", {"shape": (1, 2, 21, 1152)}),
        ("world_size", {"world": 1}),
        ("world_size", {"world": 769}),
        ("group", {"axis": "é" * 64}),
    ],
)
def test_only_strict_mode_holds_the_vendors_ranges(name, sizes):
    sizes = {"H": 1024, "shape": (1, 2, 2, 1152)} | sizes
    assert traced(**sizes)[1:] == sizes["shape"]
    with refused(name):
        traced(strict=True, **sizes)


@pytest.mark.parametrize(
    "sizes",
    [
        {"H": 1024, "shape": (1, 1, 1, 1024), "world": 2, "Y": 0},
        {"H": 1024, "shape": (1, 1, 1, 1152), "calls": 2},
        {"H": 8192, "shape": (1, 512, 20, 8320), "world": 768, "axis": "a" * 127},
    ],
)
def test_strict_mode_takes_the_ends_of_the_ranges(sizes):
    assert traced(strict=True, **sizes)[1:] == sizes["shape"]
