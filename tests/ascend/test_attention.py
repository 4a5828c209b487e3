"""How masks and traced lengths become CANN's calls. The shared suites check the rest."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxaclnn import aclnn, ring_attention, varlen_attention
from jaxaclnn.ascend import calls
from tests.aclnn.attention_oracle import vendor
from tests.aclnn.test_attention import TRIANGLE, ends
from tests.attention import oracle
from tests.attention.harness import expected, run
from tests.attention.oracle import draw, offsets
from tests.support import assert_trees_close, mesh

pytestmark = pytest.mark.stand_in("ascend")
LENGTHS = st.lists(st.sampled_from([0, 1, 2, 5, 5, 9]), min_size=4, max_size=4)
SLOPES = np.linspace(0.1, 0.9, 16, dtype="f4").reshape(4, 4)
MASKS = np.random.default_rng(0).random((4, 4, 10, 11)) < 0.7


def test_self_attention_is_one_call_in_the_masks_own_mode(standin, passed_trials):
    masks = {
        "none": {},
        "2": {"is_causal": True},
        "3": {"is_causal": True, "align": "bottom_right"},
        "4": {"local_window_size": (2, 1)},
        "6": {"is_causal": True, "prefix_lengths": [2, 0, 9, 1]},
        "0": {"mask": MASKS[:1, :1]},
    }

    @jax.jit
    def attend(x, cu):
        return [varlen_attention(x, x, x, cu, **options) for options in masks.values()]

    jax.block_until_ready(attend(np.ones((16, 1, 2), "f4"), offsets([3, 0, 7, 2])))
    wanted = [f"aclnnFlashAttentionVarLenScoreV2 mode={mode} sequences=3" for mode in masks]
    assert sorted(standin.calls()) == sorted(wanted)


CUT = {
    "prefix_top_left": {"is_causal": True, "prefix_lengths": np.array([3, 0, 7, 1])},
    "window_top_left": {"local_window_size": (1, 2)},
    "window_bottom_right": {"local_window_size": (2, 1), "align": "bottom_right"},
    "own_masks": {"mask": MASKS, "is_causal": True, "align": "bottom_right"},
    "masks_by_head": {"mask": MASKS[:1].astype("u1")},
    "shared_mask": {"mask": MASKS[:1, :1], "local_window_size": (3, 1)},
}


@pytest.mark.parametrize("case", CUT)
@given(q_lengths=LENGTHS, kv_lengths=LENGTHS)
def test_sequences_that_must_be_cut_or_sent_apart_keep_their_slopes(case, q_lengths, kv_lengths):
    options = {"align": "top_left", "alibi_slopes": SLOPES} | CUT[case]
    arrays = draw(np.random.default_rng(0), q_lengths, kv_lengths, rows=(37, 38))
    call = (*arrays, offsets(q_lengths), offsets(kv_lengths))
    assert_trees_close(run("ascend", *call, **options), expected(oracle.native(*call, **options)))


@pytest.mark.beyond_ascend("pieces of a ring")
def test_ring_attention():
    def attend(x):
        return ring_attention(x, x, x, [0, 4], axis_name="tokens", implementation="ascend")

    specs = {"in_specs": jax.P("tokens"), "out_specs": jax.P("tokens")}
    jax.jit(jax.shard_map(attend, mesh=mesh(tokens=2), **specs))(np.ones((4, 1, 2), "f4"))


@functools.partial(jax.jit, static_argnums=0)
def as_cann(static, q, k, v, dy, traced):
    def attend(q, k, v):
        options = traced | dict(static) | {"implementation": "ascend"}
        return aclnn.flash_attention_varlen_score_v2(q, k, v, **options).attention_out

    out, pull_back = jax.vjp(attend, q, k, v)
    return out, *pull_back(dy)


@pytest.mark.parametrize(
    ("mode", "mask"),
    [(0, ~MASKS[0, 0]), (4, np.zeros((2048, 2048), bool))],
    ids=["dense", "band"],
)
def test_a_table_wider_than_the_traced_lengths_with_a_drop_mask(standin, mode, mask, rng):
    static = {"sparse_mode": mode, "next_tokens": 0, "scale_value": 0.4, "keep_prob": 0.7}
    traced = {"atten_mask": mask, "real_shift": rng.standard_normal((3, 4, 1024, 10), "f4")}
    traced["drop_mask"] = rng.integers(0, 256, 99, "u1")
    for totals in ([3, 10, 0], [1, 11, 13]):
        traced |= dict.fromkeys(("actual_seq_qlen", "actual_seq_kvlen"), np.int32(totals))
        arrays, longest = draw(rng, [max(totals)], rows=(14, 14)), np.diff([0, *totals]).max()
        got = as_cann(tuple(static.items()), *arrays, traced)
        want = vendor(*arrays, **static, **traced | {"atten_mask": mask[:longest, :longest]})
        assert_trees_close(got, (want.out, want.dq, want.dk, want.dv))
    assert len(standin.calls()) == 4


def test_traced_lengths_that_break_a_mode_which_cannot_be_cut_raise_canns_error(rng):
    traced = {"actual_seq_qlen": np.int32([4]), "actual_seq_kvlen": np.int32([2])}
    traced["atten_mask"] = np.zeros((2048, 2048), bool)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="status 161002: expected"):
        jax.device_get(as_cann((("sparse_mode", 7),), *draw(rng, [4], [2]), traced))


def test_traced_lengths_past_a_mask_are_cut_to_it(rng):
    arrays, mask = draw(rng, [12]), MASKS[:1, :1]
    want = oracle.native(*arrays, [0, 10], [0, 11], mask=mask)
    assert_trees_close(run("ascend", *arrays, [0, 12], mask=mask), expected(want))


def test_the_backward_operator_gets_a_packed_mask_a_sequence_at_a_time(standin, rng):
    arrays, traced = draw(rng, [3, 5]), ends([3, 5], [3, 5]) | {"atten_mask": ~MASKS[0, 0, :8, :8]}
    for extra, count in (({}, 3), ({"drop_mask": rng.integers(0, 256, 99, "u1")}, 1)):
        static = {"keep_prob": 0.7} if extra else {}
        got = as_cann(tuple(static.items()), *arrays, traced | extra)
        want = vendor(*arrays, **static, **traced, **extra)
        assert_trees_close(got, (want.out, want.dq, want.dk, want.dv))
        assert len(standin.calls()) == count


def test_a_window_of_one_key_has_gradients(rng):
    call, options = (*draw(rng, [3, 5]), [0, 3, 8]), {"local_window_size": (0, 0)}
    assert_trees_close(run("ascend", *call, **options), expected(oracle.native(*call, **options)))


BACKWARD_ONLY = {
    "drop bits that nothing rescales": ([3, 5], [3, 5], {"keep_prob": 1.0}),
    "a band behind the diagonal, and no keys": (
        [2, 3],
        [0, 5],
        {"keep_prob": 0.7, "sparse_mode": 4, "pre_tokens": 3, "next_tokens": -1},
    ),
    "a cut sequence with no keys": (
        [3, 2],
        [5, 0],
        {"sparse_mode": 7, "pre_tokens": 9, "next_tokens": -1},
    ),
}


@pytest.mark.parametrize("case", BACKWARD_ONLY)
def test_what_only_the_backward_operator_refuses_or_ignores_has_gradients(case, rng):
    *lengths, static = BACKWARD_ONLY[case]
    arrays, traced = draw(rng, *lengths), ends(*lengths)
    if "sparse_mode" in static:
        traced["atten_mask"] = TRIANGLE
    if "keep_prob" in static:
        traced["drop_mask"] = rng.integers(0, 256, 99, "u1")
    want = vendor(*arrays, **static, **traced)
    got = as_cann(tuple(static.items()), *arrays, traced)
    assert_trees_close(got, (want.out, want.dq, want.dk, want.dv))


@pytest.mark.parametrize(
    ("mode", "keys", "pre", "following"),
    [(0, 3, 0, 0), (4, 3, 0, 0), (4, 0, 3, -1), (7, 0, 9, -1)],
)
def test_the_stand_in_has_the_backward_operators_own_checks(mode, keys, pre, following):
    """These calls bypass the translation, which avoids them. `keys` are the second sequence's."""
    x, twice = np.ones((8, 1, 2), "f4"), functools.partial(np.full, 2)
    extents = [0, 3], [3, 2], [0, 5], [5, keys]
    pieces = np.int32([*extents, twice(pre), twice(following), twice(0), twice(0)])
    mask = ~np.tri(2048, dtype=bool) if mode else ~np.eye(3, 5, dtype=bool)[None, None]
    options = calls.AttentionOptions(calls.Pieces(*pieces), 1.0, mode, mask, inner_precise=2)
    *statistics, out = jax.device_get(jax.jit(lambda: calls.attention(x, x, x, options))())
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"GradV2.* status 161002"):
        jax.device_get(
            jax.jit(lambda: calls.attention_grad(x, x, x, options, x, statistics, out))()
        )
