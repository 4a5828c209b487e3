"""Conversions among descriptions of a packed batch, and merging partial results."""

import itertools
import operator

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxaclnn
from tests.attention import oracle
from tests.attention.harness import SMALL_TILES
from tests.attention.oracle import draw
from tests.support import assert_close, assert_trees_close, refused


def conversions(lengths, padded):
    offsets = jaxaclnn.lengths_to_offsets(lengths)
    ids = jaxaclnn.offsets_to_segment_ids(offsets, 17)
    positions = jaxaclnn.offsets_to_positions(offsets, 17)
    rows, from_pack = jaxaclnn.pack(padded, lengths, 17)
    return {
        "offsets": (offsets, from_pack, jaxaclnn.segment_ids_to_offsets(ids, 4)),
        "lengths": jaxaclnn.offsets_to_lengths(offsets),
        "ids": ids,
        "positions": positions,
        "from_positions": jaxaclnn.positions_to_offsets(positions, 4),
        "rows": rows,
        "padded": jaxaclnn.unpack(rows, offsets, 4),
    }


@pytest.mark.parametrize("convert", [conversions, jax.jit(conversions)], ids=["known", "traced"])
@given(lengths=st.lists(st.integers(0, 4), min_size=4, max_size=4))
def test_round_trips(convert, lengths):
    live = np.arange(4) < np.array(lengths)[:, None]
    padded = np.where(live, np.arange(1, 17, dtype="f4").reshape(4, 4), np.nan)
    (sequence, position), spare = np.nonzero(live), (0, 17 - sum(lengths))
    assert_trees_close(
        convert(lengths, padded),
        {
            "offsets": (oracle.offsets(lengths),) * 3,
            "lengths": np.array(lengths),
            "ids": np.pad(sequence, spare, constant_values=-1),
            "positions": np.pad(position, spare, constant_values=-1),
            "from_positions": oracle.offsets(sorted(lengths, key=lambda n: n == 0)),
            "rows": np.pad(padded[live], spare),
            "padded": np.nan_to_num(padded),
        },
    )


def test_documents_stay_apart():
    for convert in (
        jaxaclnn.positions_to_offsets,
        jax.jit(jaxaclnn.positions_to_offsets, static_argnums=1),
    ):
        assert convert(np.int32([2, 3, 4, 2, 3]), 2).tolist() == [0, 3, 5]
        assert convert(np.int32([7, 7, 9, -1]), 3).tolist() == [0, 1, 3, 3]
    from_ids = jax.jit(jaxaclnn.segment_ids_to_offsets, static_argnums=1)
    assert from_ids(np.int32([0, 0, 0, 1, 0, 1, 1, 1]), 4).tolist() == [0, 3, 4, 5, 8]
    assert from_ids(np.int32([0, 0, -1, 0, -1]), 4).tolist() == [0, 2, 3, 4, 4]


@pytest.mark.parametrize("count", [2, 7])
@pytest.mark.parametrize(
    ("name", "together"), [("segment_ids", operator.eq), ("positions", operator.lt)]
)
@given(values=st.lists(st.integers(-1, 3), min_size=7, max_size=7))
def test_any_traced_values_keep_their_runs(name, together, count, values):
    convert = jax.jit(getattr(jaxaclnn, f"{name}_to_offsets"), static_argnums=1)
    offsets = convert(np.int32(values), count).tolist()
    end = max((i + 1 for i, x in enumerate(values) if x >= 0), default=0)
    cuts = [
        i
        for i, (a, b) in enumerate(itertools.pairwise(values[:end]), 1)
        if (a < 0) != (b < 0) or (a >= 0 and not together(a, b))
    ]
    assert offsets == sorted(offsets)
    assert sorted(set(offsets)) == sorted({0, *cuts, end})[: count + 1]


@pytest.mark.parametrize(
    ("name", "function", "arguments"),
    [
        ("lengths", "lengths_to_offsets", ([2, -1],)),
        ("lengths", "lengths_to_offsets", ([2**30] * 4,)),
        ("offsets", "offsets_to_lengths", ([2, 5],)),
        ("offsets", "offsets_to_positions", ([0, 5], 4)),
        ("segment_ids", "segment_ids_to_offsets", ([1, 1, 2, 0], 3)),
        ("segment_ids", "segment_ids_to_offsets", ([0, -1, 1], 3)),
        ("segment_ids", "segment_ids_to_offsets", ([0, 3], 3)),
        ("positions", "positions_to_offsets", ([0, 0, 0], 2)),
        ("positions", "positions_to_offsets", ([5, 6, 3], 1)),
        ("lengths", "pack", (np.ones((2, 3)), [1, 4])),
        ("lengths", "pack", (np.ones((2, 3)), [3, 3], 5)),
        ("padded", "pack", (np.int64([[2**32 + 5]]), [1])),
        ("packed", "unpack", (np.int64([2**32 + 5]), [0, 1], 1)),
        ("max_length", "unpack", (np.ones(4), [0, 4], 3)),
        ("lses", "merge_attention", (np.ones((2, 4, 3)), np.ones((2, 3)))),
        ("outputs", "merge_attention", ([np.ones((4, 3)), np.ones((5, 3))], np.ones((2, 4)))),
    ],
)
def test_refusals(name, function, arguments):
    with refused(name):
        getattr(jaxaclnn, function)(*arguments)


def test_merged_parts_equal_the_whole_gradients_too(rng):
    cu_q, cu_kv = [0, 3, 7, 9], [0, 6, 8, 8]  # one sequence lies in one part, and one has no keys
    q, k, v, dy = draw(rng, [3, 4, 2], [6, 2, 0], rows=(10, 8))
    d_lse = np.where(np.arange(10)[:, None] < 7, rng.random((10, 4), "f4"), np.nan)

    def merged(q, k, v):
        options = {"return_lse": True, "implementation": SMALL_TILES}
        first = jaxaclnn.varlen_attention(q, k[:4], v[:4], cu_q, [0, 4, 4, 4], **options)
        second = jaxaclnn.varlen_attention(q, k[4:], v[4:], cu_q, [0, 2, 4, 4], **options)
        return jaxaclnn.merge_attention(*zip(first, second, strict=True))

    result, pull_back = jax.vjp(merged, q, k, v)
    want = oracle.native(q, k, v, dy, cu_q, cu_kv, d_lse=np.nan_to_num(d_lse))
    got = result, pull_back((dy, d_lse))
    assert_trees_close(got, (want.out, want.lse, want.dq, want.dk, want.dv))


def test_an_empty_part_may_hold_nan():
    outputs, lses = np.float32([[[np.nan]], [[3]]]), np.float32([[-np.inf], [500]])
    result, pull_back = jax.vjp(jaxaclnn.merge_attention, outputs, lses)
    assert_trees_close(result, (np.array([[3]]), np.array([500])))
    d_outputs, d_lses = pull_back((np.float32([[1]]), np.float32([1])))
    assert_close([d_outputs.ravel(), d_lses.ravel()], [[0, 1], [0, 1]])
