"""What attention's operator page forbids: `strict=True` refuses it, and the default takes it."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import checkify

from jaxaclnn import AclnnError
from jaxaclnn.aclnn import flash_attention_varlen_score_v2 as forward
from tests.aclnn.attention_oracle import FLT_MAX, vendor
from tests.aclnn.test_attention import ends
from tests.aclnn.test_attention_arguments import GOOD, SLOPES, SQUARE, TABLE, WIDE, mode, zeros
from tests.support import on_ranks, refused

LONG = dict.fromkeys(("query", "key", "value"), zeros(1026, 1, 1)) | ends([1025], [1025])
HIDDEN_ROW = np.arange(18).reshape(3, 6) >= 12
FORBIDDEN = [
    ("query", {"query": zeros(5, 257, 4)}),
    ("real_shift", SLOPES),
    ("real_shift", SLOPES | {"pse_type": 3}),
    ("real_shift", mode(2) | TABLE | SQUARE),
    ("real_shift", mode(2, real_shift=zeros(1, 1, 1024, 1026)) | LONG),
    ("real_shift", {"real_shift": zeros(18)}),
    ("atten_mask", mode(1, atten_mask=HIDDEN_ROW)),
    ("atten_mask", mode(1, atten_mask=zeros(1, 1, 3, 7, dtype=bool))),
    ("atten_mask", mode(0, next_tokens=0)),
    ("prefix", mode(6, prefix=[0, 6]) | WIDE),
]


def trace(call, strict=True):
    """The arrays are constants of a `jit`, which leaves them known."""
    return jax.eval_shape(lambda: forward(**call, strict=strict, implementation="reference"))


@pytest.mark.parametrize(("name", "change"), FORBIDDEN)
def test_forbidden(name, change):
    trace(GOOD | change, strict=False)
    with refused(name):
        trace(GOOD | change)


@pytest.mark.parametrize(
    "change",
    [
        SLOPES | SQUARE,
        mode(8, q_start_idx=[4]) | SLOPES | {"actual_seq_kvlen": [7, 9]},
        mode(2, real_shift=zeros(1, 1, 1024, 1025)) | LONG,
        mode(0, atten_mask=~np.tri(3, 6, dtype=bool), next_tokens=0),
        mode(6, prefix=[1, 6]) | WIDE,
    ],
)
def test_allowed(change):
    trace(GOOD | change)


@pytest.mark.parametrize(("shape", "prefix"), [((5, 6), None), ((3, 2, 3, 4), [0, 0, 3])])
@given(seed=st.integers(0, 999))
def test_a_mask_is_refused_exactly_if_a_row_sees_no_key(shape, prefix, seed):
    x, mask = zeros(7, 2, 1), np.random.default_rng(seed).random(shape) < 0.25
    options = mode(5, atten_mask=mask, prefix=prefix) | ends([2, 0, 3], [2, 0, 4])
    try:
        trace(options | dict.fromkeys(("query", "key", "value"), x))
    except AclnnError as error:
        assert "a row that hides every key" in str(error)
        is_refused = True
    else:
        is_refused = False
    assert is_refused == (vendor(x, x, x, x, **options).softmax_sum == FLT_MAX).any()


def test_a_traced_mask_is_reported():
    @jax.jit
    @checkify.checkify
    def attend(mask):
        forward(**GOOD | mode(1, atten_mask=mask), strict=True, implementation="reference")

    assert attend(HIDDEN_ROW)[0].get().startswith("atten_mask: expected a visible key")
    assert attend(~HIDDEN_ROW ^ (np.arange(6) == 0))[0].get() is None


def test_a_known_mask_is_refused_inside_shard_map():
    def attend(mask, query):
        call = GOOD | mode(1, atten_mask=mask, query=query)
        return forward(**call, strict=True, implementation="reference").attention_out

    queries = zeros(2, 5, 2, 4)
    jax.eval_shape(on_ranks(functools.partial(attend, zeros(3, 6, dtype=bool)), 2), queries)
    with refused("atten_mask"):
        jax.eval_shape(on_ranks(functools.partial(attend, HIDDEN_ROW), 2), queries)
