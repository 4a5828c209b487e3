"""Key ranges, traced windows, segment ids and lengths, on every back end, against NumPy float64."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.experimental import checkify

from jaxaclnn import dot_product_attention, flax_attention, varlen_attention
from tests.attention import oracle
from tests.attention.harness import SMALL_TILES, each_backend, expected, run, traits
from tests.attention.oracle import offsets
from tests.backends import examples
from tests.support import assert_close, assert_same_bits, refused, scratch_bytes

SEEDS = st.integers(0, 999)


@each_backend
@pytest.mark.beyond_ascend("key ranges")
@examples(interpreted=2, seed=SEEDS)
def test_key_ranges_on_top_of_a_causal_mask(backend, seed):
    on, rng = traits(backend), np.random.default_rng(seed)
    q_lengths, kv_lengths = (on.longer(rng.integers(0, 14, 3)) for _ in range(2))
    rows = on.longer((42, 43))

    def edges(low, high):
        """Some lie outside their sequence, and those of padding are in any order."""
        own = [
            np.sort(rng.integers(low, keys + high, n))
            for n, keys in zip(q_lengths, kv_lengths, strict=True)
        ]
        return np.concatenate([*own, rng.integers(-9, 9, rows[0] - sum(q_lengths))])

    options = {
        "is_causal": True,
        "align": "bottom_right",
        "key_ranges": (edges(-9, 1), edges(0, 9)),
    }
    call = (
        *on.draw(rng, q_lengths, kv_lengths, rows=rows),
        offsets(q_lengths),
        offsets(kv_lengths),
    )
    on.assert_close(run(backend, *call, **options), expected(oracle.native(*call, **options)))


@each_backend
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_a_traced_window(backend, align, rng):
    on = traits(backend)
    q_lengths, kv_lengths = on.longer([9, 0, 14]), on.longer([13, 2, 8])
    call = (*on.draw(rng, q_lengths, kv_lengths), offsets(q_lengths), offsets(kv_lengths))
    for window in (on.longer([4, 1]), [0, 0], [2**31 - 1] * 2):
        options = {"local_window_size": np.int32(window), "align": align}
        on.assert_close(run(backend, *call, **options), expected(oracle.native(*call, **options)))


def test_local_and_global_layers_under_one_scan(rng):
    q, k, v, _ = oracle.draw(rng, [9, 6])
    attend = functools.partial(varlen_attention, q, k, v, [0, 9, 15], is_causal=True)
    got = jax.lax.map(lambda left: attend(local_window_size=(left, 0)), np.int32([2, 99]))
    assert_close(got, np.stack([attend(local_window_size=(2, 0)), attend()]))


def test_bad_ranges_are_refused_when_known():
    x, rising = np.ones((4, 1, 2), "f4"), [1, 2, 0, 1]
    attend = functools.partial(varlen_attention, x, x, x, [0, 2, 4])
    assert_close(attend(key_ranges=([0] * 4, rising)).sum((1, 2)), [2, 2, 0, 2])
    for bad in (([0] * 4, [2, 1, 1, 1]), ([0, 0, 1, 0], rising), (rising,), (rising, [1]), 3):
        with refused("key_ranges"):
            attend(key_ranges=bad)
    with refused("key_ranges"):  # traced offsets hide where a fall is allowed, but not the type
        jax.jit(lambda cu: varlen_attention(x, x, x, cu, key_ranges=(x, x)))(np.int32([0, 4]))


def test_bad_traced_ranges_and_windows_are_reported_and_harmless(rng):
    q, k, v, _ = oracle.draw(rng, [4])
    attend = jax.jit(checkify.checkify(functools.partial(varlen_attention, q, k, v, [0, 4])))
    for name, bad, mended in (
        ("key_ranges", np.int32([[0, 2, 1, 0], [4, 3, 9, 0]]), np.int32([[0, 2, 2, 2], [4] * 4])),
        ("local_window_size", np.int32([-5, 1]), np.int32([0, 1])),
    ):
        (error, got), (no_error, want) = (attend(**{name: tuple(x)}) for x in (bad, mended))
        assert name in error.get() and no_error.get() is None
        assert_same_bits(got, want)


@functools.cache
def padded_step(backend, **static):
    def step(q, k, v, dy, arrays):
        options = {"implementation": backend, "return_residual": True, **arrays, **static}
        attend = functools.partial(dot_product_attention, **options)
        out, pull_back, lse = jax.vjp(attend, q, k, v, has_aux=True)
        return out, lse, *pull_back(dy)

    return jax.jit(step)


def assert_as_packed(on, step, rng, rows, keys, lengths, arrays, **options):
    """The `rows` and `keys` of padded batches hold packed sequences, and all else holds NaN."""
    packed, places = on.draw(rng, *lengths), (rows, keys, keys, rows)
    padded = [
        np.full((*at.shape, *x.shape[1:]), np.nan, x.dtype)
        for x, at in zip(packed, places, strict=True)
    ]
    for target, x, at in zip(padded, packed, places, strict=True):
        target[at] = x
    out, lse, *grads = map(np.asarray, step(*padded, arrays))
    want = oracle.native(*packed, *map(offsets, lengths), **options)
    pairs = list(zip((out, *grads), (rows, rows, keys, keys), strict=True))
    on.assert_close([x[at] for x, at in pairs], [want.out, want.dq, want.dk, want.dv])
    on.assert_close(lse[rows], want.lse)
    assert all((x[~at] == 0).all() for x, at in pairs) and (lse[~rows] == -np.inf).all()


@each_backend
@pytest.mark.sampled(promises=[2])
@pytest.mark.parametrize("mask", [{}, {"is_causal": True}, {"local_window_size": (3, 2)}], ids=str)
@examples(interpreted=1, seed=SEEDS)
def test_segment_ids_with_padding_anywhere(backend, mask, seed):
    """An id that comes back later in its row, or in the next row, is another sequence."""
    on, rng = traits(backend), np.random.default_rng(seed)
    ids = rng.integers(-2, 2, (2, 5)).repeat(on.longer([3, 1, 4, 2, 5]), axis=1)
    ids[1, 0] = ids[0, -1] = 1
    runs = [run for row in ids for run in np.split(row, np.flatnonzero(np.diff(row)) + 1)]
    lengths = [len(run) for run in runs if run[0] >= 0]
    step, live = padded_step(backend, **mask), ids >= 0
    assert_as_packed(on, step, rng, live, live, (lengths, lengths), {"segment_ids": ids}, **mask)


@each_backend
@pytest.mark.parametrize("mask", [{"is_causal": True}, {"local_window_size": (3, 2)}], ids=str)
def test_lengths_leave_the_padding_where_it_is(backend, mask, rng):
    on = traits(backend)
    lengths = on.longer([3, 0, 12, 5]), on.longer([11, 4, 2, 0])
    rows, keys = (
        np.arange(n) < np.array(x)[:, None]
        for n, x in zip(on.longer([12, 13]), lengths, strict=True)
    )
    names = "query_seq_lengths", "key_value_seq_lengths"
    arrays = dict(zip(names, map(np.int32, lengths), strict=True))
    assert_as_packed(on, padded_step(backend, **mask), rng, rows, keys, lengths, arrays, **mask)


@pytest.mark.optimized
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_lengths_copy_no_keys(implementation):
    query, keys = (jax.ShapeDtypeStruct((2, n, 4, 64), "f4") for n in (1, 8192))

    def attend(query, keys, lengths):
        options = {"key_value_seq_lengths": lengths, "implementation": implementation}
        return dot_product_attention(query, keys, keys, **options)

    assert scratch_bytes(attend, query, keys, np.int32([9, 9])) < keys.size * 4 / 8


def test_tables_count_positions_along_the_row_with_segments(rng):
    ids, (q, k, v) = np.int32([[0, 0, 1, 1, 1]]), rng.standard_normal((3, 1, 5, 2, 4), "f4")
    attend = functools.partial(dot_product_attention, q, k, v, rng.random((5, 5), "f4"))
    assert_close(attend(segment_ids=ids), attend(ids == ids.T))


@pytest.mark.parametrize("padding", [{"lengths": [2]}, {"segment_ids": [[0, 0, -1]]}], ids=str)
def test_sinks_learn_nothing_from_padding(padding, rng):
    x, dy = rng.standard_normal((2, 1, 3, 2, 4), "f4")
    x[:, 2] = dy[:, 2] = np.nan

    def gradient(x, dy, **options):
        attend = functools.partial(flax_attention, x, x, x, implementation=SMALL_TILES, **options)
        return jax.vjp(lambda sinks: attend(sinks=sinks), np.ones(2, "f4"))[1](dy)[0]

    assert_close(gradient(x, dy, **padding), gradient(x[:, :2], dy[:, :2]))


def test_bad_segment_ids_are_refused():
    x, ids = np.ones((2, 3, 1, 4), "f4"), np.zeros((2, 3), int)
    for keys, options in (
        (x, {"segment_ids": ids[0]}),
        (x, {"segment_ids": ids * 1.0}),
        (x[:, :2], {"segment_ids": ids}),
        (x, {"segment_ids": ids, "query_seq_lengths": [1, 1]}),
    ):
        with refused("segment_ids"):
            dot_product_attention(x, keys, keys, **options)


@pytest.mark.stand_in("ascend")
def test_more_segments_than_cann_takes_in_one_call(rng):
    x = rng.standard_normal((1, 2100, 1, 2), "f4")
    ids = np.arange(2100)[None]
    assert_close(dot_product_attention(x, x, x, segment_ids=ids, implementation="ascend"), x)
