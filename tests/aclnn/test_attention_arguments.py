"""What CANN's attention operators refuse, and the helpers for their encodings."""

import re
import warnings

import jax
import numpy as np
import pytest
from jax.experimental import checkify

from jaxaclnn import AclnnError, aclnn
from jaxaclnn.aclnn import flash_attention_unpadding_score_grad_v2 as backward
from jaxaclnn.aclnn import flash_attention_varlen_score_v2 as forward
from tests.support import refused


def zeros(*shape, dtype="f4"):
    return np.zeros(shape, dtype)


GOOD = {"query": zeros(5, 2, 4), "key": zeros(9, 1, 4), "value": zeros(9, 1, 4)}
GOOD |= {"actual_seq_qlen": [3, 5], "actual_seq_kvlen": [3, 9]}
WIDE, SQUARE = {"actual_seq_kvlen": [1, 9]}, {"actual_seq_kvlen": [3, 5]}  # Sq > Skv; Sq = Skv
SLOPES, TABLE = {"real_shift": zeros(2), "pse_type": 2}, {"real_shift": zeros(1, 2, 1024, 3)}


def mode(number, **options):
    shape = (3, 6) if number in (0, 1, 5) else (3072 if number == 6 else 2048, 2048)
    return {"sparse_mode": number, "atten_mask": zeros(*shape, dtype=bool), **options}


# Faults in the lengths' values, which only `checkify` can see once the lengths are traced.
BY_VALUE = [
    ("actual_seq_qlen", {"actual_seq_qlen": [3, 2]}),
    ("actual_seq_qlen", {"actual_seq_qlen": [-1, 5]}),
    ("actual_seq_qlen", {"actual_seq_qlen": [3, 0, 5], "actual_seq_kvlen": [3, 4, 9]}),
    ("actual_seq_kvlen", {"actual_seq_kvlen": [3, 10]}),
    ("pre_tokens", mode(0, pre_tokens=1, atten_mask=zeros(3, 8, dtype=bool)) | WIDE),
    ("atten_mask", mode(1, atten_mask=zeros(3, 5, dtype=bool))),
    ("atten_mask", mode(1, atten_mask=zeros(4, 6, dtype=bool))),
    ("atten_mask", mode(1, atten_mask=zeros(6, 9, dtype=bool))),
    ("atten_mask", mode(1, atten_mask=zeros(1, 1, 3, 5, dtype=bool))),
    ("sparse_mode", mode(3) | WIDE),
    ("next_tokens", mode(4, pre_tokens=5, next_tokens=-1)),
    ("prefix", mode(6, prefix=[0, 3])),
    ("prefix", mode(6, prefix=[4, 4])),
    ("sparse_mode", mode(7, next_tokens=0) | WIDE),
    ("pre_tokens", mode(7, pre_tokens=5, next_tokens=0)),
    ("next_tokens", mode(7, next_tokens=1)),
    ("next_tokens", mode(7, next_tokens=-5)),
    ("pre_tokens", mode(8, pre_tokens=2)),
    ("next_tokens", mode(8, next_tokens=-1)),
    ("q_start_idx", mode(8) | SLOPES),
    ("q_start_idx", mode(8, q_start_idx=[1]) | SLOPES | SQUARE),
    ("real_shift", SLOPES | {"actual_seq_qlen": [3, 3]}),
    ("real_shift", {"real_shift": zeros(16)}),
    ("real_shift", {"real_shift": zeros(40)}),
    ("real_shift", {"real_shift": zeros(44)}),
    ("real_shift", mode(2, real_shift=zeros(1, 2, 1024, 6))),
    ("real_shift", mode(4, pre_tokens=2, next_tokens=0) | TABLE | SQUARE),
    ("drop_mask", {"drop_mask": zeros(5, dtype="u1")}),
]
BY_SHAPE = [
    ("query", {"query": zeros(5, 8)}),
    ("query", {"query": zeros(5, 2, 4, dtype="i4")}),
    ("key", {"key": zeros(9, 1, 4, dtype="f2")}),
    ("key", {"key": zeros(9, 1, 8)}),
    ("value", {"value": zeros(9, 1, 8)}),
    ("actual_seq_kvlen", {"actual_seq_kvlen": [9]}),
    ("actual_seq_qlen", {"actual_seq_qlen": []}),
    ("input_layout", {"input_layout": "BSH"}),
    ("softmax_layout", {"softmax_layout": "NTD"}),
    ("head_num", {"head_num": 0}),
    ("head_num", {"head_num": 1}),
    ("keep_prob", {"keep_prob": 0}),
    ("keep_prob", {"keep_prob": 1.1}),
    ("inner_precise", {"inner_precise": 3}),
    ("sparse_mode", {"sparse_mode": 9}),
    ("pse_type", {"pse_type": 4}),
    ("pse_type", {"pse_type": 0}),
    ("pse_type", {"pse_type": 2}),
    ("real_shift", SLOPES | {"real_shift": zeros(2, dtype="f2")}),
    ("real_shift", SLOPES | {"real_shift": zeros(3)}),
    ("real_shift", {"real_shift": zeros(18, dtype="f2")}),
    ("real_shift", {"real_shift": zeros(2, 2, 3, 6)}),
    ("real_shift", mode(7, next_tokens=0) | SLOPES),
    ("real_shift", {"real_shift": zeros(41)}),
    ("real_shift", TABLE | SQUARE),
    ("real_shift", mode(8) | TABLE | SQUARE),
    ("atten_mask", mode(0, atten_mask=zeros(3, 6))),
    ("atten_mask", mode(0, atten_mask=zeros(2, 3, 6, dtype=bool))),
    ("atten_mask", mode(2, atten_mask=zeros(3, 6, dtype=bool))),
    ("atten_mask", mode(2, atten_mask=zeros(2048, 2048))),
    ("atten_mask", mode(2) | {"sparse_mode": 6, "prefix": [0, 4]}),
    ("next_tokens", mode(0, next_tokens=-1)),
    ("pre_tokens", mode(0, pre_tokens=-2, next_tokens=1)),
    ("pre_tokens", mode(4, pre_tokens=-1)),
    ("prefix", mode(6, prefix=[0])),
    ("drop_mask", {"drop_mask": zeros(6, dtype=bool)}),
    ("drop_mask", {"drop_mask": [256] * 6}),
    ("q_start_idx", SLOPES | {"q_start_idx": [2**40]}),
]


@pytest.mark.parametrize(("name", "change"), BY_VALUE + BY_SHAPE)
def test_invalid(name, change):
    with refused(name):
        forward(**GOOD | change)


@pytest.mark.parametrize(("name", "change"), BY_VALUE)
def test_invalid_traced_lengths_are_reported(name, change):
    call = GOOD | change

    def attend(lengths):  # its results are unused, so only the checks are compiled
        forward(**call | lengths, implementation="reference")

    lengths = {key: np.array(call[key]) for key in ("actual_seq_qlen", "actual_seq_kvlen")}
    assert jax.jit(checkify.checkify(attend))(lengths)[0].get().startswith(name)


@pytest.mark.parametrize("name", [*GOOD, "input_layout", "prefix"])
def test_missing(name):
    with refused(name, 161001):
        forward(**GOOD | mode(6, prefix=[0, 4]) | {name: None})


def trace(function=forward, **change):
    return jax.eval_shape(lambda: function(**GOOD | change, implementation="reference"))


SAVED = dict.fromkeys(("dy", "attention_in"), zeros(5, 2, 4))
SAVED |= dict.fromkeys(("softmax_max", "softmax_sum"), zeros(5, 2, 8))


@pytest.mark.parametrize(
    ("name", "change"),
    [*(("atten_mask", {"sparse_mode": x}) for x in range(2, 9)), ("drop_mask", {"keep_prob": 0.5})],
)
def test_an_option_needs_its_array_in_both_passes(name, change):
    for function, saved in ((forward, {}), (backward, SAVED)):
        with refused(name, 161001):
            trace(function, **saved, **change)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("padding_mask", {"padding_mask": zeros(9, dtype=bool)}),
        ("prefix", mode(2, prefix=[0, 1])),
        ("q_start_idx", mode(2, q_start_idx=[1])),
        ("kv_start_idx", {"kv_start_idx": [1], "real_shift": zeros(18)}),
        ("q_start_idx[1:]", SLOPES | {"q_start_idx": [0, 4]}),
        ("next_tokens", {"next_tokens": 0}),
        ("next_tokens", mode(1, next_tokens=4)),
        ("next_tokens", mode(2, next_tokens=-1)),
        ("pre_tokens", mode(2, pre_tokens=1)),
        ("pre_tokens", mode(3, pre_tokens=4)),
        (None, mode(1, pre_tokens=2, next_tokens=5)),
        (None, mode(3, pre_tokens=5, next_tokens=0)),
        (None, mode(4, pre_tokens=1, next_tokens=0)),
        (None, {"prefix": [0], "q_start_idx": [0], "kv_start_idx": [0]}),
    ],
)
def test_what_cann_ignores_draws_a_warning_unless_it_could_change_nothing(name, change):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trace(**change)
    own = [(str(x.message).split()[0], x.filename) for x in caught if x.category is UserWarning]
    assert own == ([(name, __file__)] if name else [])


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("pack_drop_mask", {"drop_mask": zeros(42, dtype=bool)}),
        ("pack_drop_mask", {"drop_mask": zeros(2, 3, 7, dtype="u1")}),
        ("no padding", {"real_shift": zeros(2, 2, 3, 6)}),
        ("1 where hidden", mode(1, atten_mask=zeros(3, 6))),
        ("your own takes mode 0", mode(2, atten_mask=zeros(3, 6, dtype=bool))),
        ("by packed row", mode(1, atten_mask=zeros(4, 4, dtype=bool))),
        ("rows see every key", {"sparse_mode": 2}),
        ("end to end", {"input_layout": "BSH"}),
        ("statistics_to_vendor_order", {"softmax_max": zeros(5, 2)}),
    ],
)
def test_an_error_names_the_convention_where_the_obvious_cure_is_wrong(words, change):
    with pytest.raises(AclnnError, match=re.escape(words)):
        trace(backward, **SAVED | change)


@pytest.mark.parametrize("name", ["dy", "attention_in", "softmax_max", "softmax_sum"])
def test_the_backward_operators_own_arguments(name):
    call = GOOD | SAVED
    with refused(name, 161001):
        backward(**call | {name: None})
    with refused(name):
        backward(**call | {name: zeros(2, 5, 8)})


@pytest.mark.parametrize(
    ("name", "shape", "sequences", "prefix"),
    [
        ("query", (2**20 + 1, 1, 1), 1, None),
        ("query", (1, 257, 1), 1, None),
        ("query", (1, 1, 769), 1, None),
        ("actual_seq_qlen", (1, 1, 1), 2049, None),
        ("actual_seq_qlen", (1, 1, 1), 1025, [0] * 1025),
    ],
)
def test_only_strict_holds_the_chips_limits(name, shape, sequences, prefix):
    def attend(strict):
        lengths = dict.fromkeys(("actual_seq_qlen", "actual_seq_kvlen"), [1] * sequences)
        options = {"prefix": prefix, "strict": strict, **lengths}
        return jax.eval_shape(
            lambda x: forward(x, x, x, **options), jax.ShapeDtypeStruct(shape, "f4")
        )

    assert attend(False).attention_out.shape == shape
    with refused(name):
        attend(True)


def test_the_stand_in_masks():
    triangle = np.triu(np.ones((2048, 2048), bool), 1)
    np.testing.assert_array_equal(aclnn.triangle_mask(), triangle)
    below = np.tile(np.arange(2048) >= 1024, (1024, 1))
    np.testing.assert_array_equal(aclnn.prefix_mask(), np.vstack([triangle, below]))


def test_packing_a_drop_mask():
    first, second = [[[1, 0, 1]], [[1, 1, 0]]], [[[0, 1], [1, 1]], [[0, 0], [0, 1]]]
    assert aclnn.pack_drop_mask([first, second]).tolist() == [0x9D, 0x23]
    with refused("keep"):
        aclnn.pack_drop_mask([first, second[:1]])


def test_reordering_statistics():
    plain = np.float32([[0, 1], [10, 11], [20, 21], [np.nan, np.nan]])
    stored = aclnn.statistics_to_vendor_order(plain, [2, 2, 3, 0])
    assert stored.ravel().tolist() == np.repeat([0, 10, 1, 11, 20, 21, 0, 0], 8).tolist()
    back = jax.jit(aclnn.statistics_to_token_major)(stored, np.array([2, 2, 3, 0]))
    np.testing.assert_array_equal(back, np.nan_to_num(plain))
