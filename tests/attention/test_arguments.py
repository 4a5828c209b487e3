"""What `varlen_attention` accepts and refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from jaxaclnn import AttentionTiles, varlen_attention
from tests.attention.harness import column, flat_ramp
from tests.support import assert_close, refused


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


GOOD = {"query": ones(8, 4, 2), "key": ones(8, 2, 2), "value": ones(8, 2, 3)}
GOOD["cu_seqlens_q"] = [0, 3, 8]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("query", ones(1, 8, 4, 2)),
        ("query", ones(8, 4, 2, dtype="i4")),
        ("query", "text"),
        ("key", ones(8, 2, 2, dtype="f2")),
        ("key", ones(8, 3, 2)),
        ("key", ones(8, 2, 5)),
        ("value", ones(7, 2, 3)),
        ("value", ones(8, 4, 3)),
        ("cu_seqlens_q", [3, 8]),
        ("cu_seqlens_q", jnp.array([0, 5, 3])),
        ("cu_seqlens_q", [0, 3, 9]),
        ("cu_seqlens_q", [0.0, 3.0, 8.0]),
        ("cu_seqlens_q", [[0, 3], [8]]),
        ("cu_seqlens_q", []),
        ("cu_seqlens_q", np.array([0, 3, 2**32 + 8])),
        ("cu_seqlens_kv", [0, 8]),
        ("scale", float("nan")),
        ("is_causal", "yes"),
        ("local_window_size", -1),
        ("local_window_size", (1, 2, 3)),
        ("local_window_size", 1.5),
        ("align", "left"),
        ("prefix_lengths", [1, 1]),
        ("mask", ones(2, 4, 5, 5)),
        ("mask", ones(5, 6, dtype=bool)),
        ("mask", ones(2, 4, 4, 5, dtype=bool)),
        ("bias", ones(3, 4, 5, 5)),
        ("bias", ones(2, 4, 5, 4)),
        ("alibi_slopes", ones(2)),
        ("logit_softcap", 0),
        ("sinks", ones(2, 4)),
        ("dropout_rate", 1.0),
        ("head_offset", -1),
        ("implementation", "cudnn"),
    ],
)
def test_invalid(name, value):
    with refused(name):
        varlen_attention(**GOOD | {name: value})


@pytest.mark.parametrize(
    ("name", "change"),
    [
        *((name, {name: None}) for name in GOOD),
        ("align", {"cu_seqlens_kv": [0, 3, 8], "is_causal": True}),
        ("align", {"cu_seqlens_kv": [0, 3, 8], "local_window_size": 2}),
        ("dropout_key", {"dropout_rate": 0.5}),
    ],
)
def test_missing(name, change):
    with refused(name, 161001):
        varlen_attention(**GOOD | change)


def test_invalid_together():
    with refused("prefix_lengths"):
        varlen_attention(**GOOD, prefix_lengths=[1, 1], is_causal=True, local_window_size=2)
    with refused("dropout_key"):
        varlen_attention(**GOOD, dropout_rate=0.5, dropout_key=7)
    with refused("key"):
        varlen_attention(**GOOD | {"query": ones(9, 4, 2)})
    with refused("scale"):
        jax.jit(lambda scale: varlen_attention(**GOOD, scale=scale))(0.5)
    with refused("shapes"):
        AttentionTiles(((0, 4),))


@pytest.mark.parametrize("kind", [list, tuple, np.uint8, np.int16, np.uint64, np.int64, jnp.array])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["traced", "known"])
def test_offsets_as_people_hold_them(kind, wrap):
    q, k, v, _ = flat_ramp(None, 5)
    out = wrap(varlen_attention)(q.tolist(), k, v.astype("f8"), kind([0, 2, 5]))
    assert_close(out, column([0.5, 0.5, 3, 3, 3]))


def test_traced_int64_saturates_and_is_reported():
    q, k, v, _ = flat_ramp(None, 5)
    with jax.enable_x64(True):
        attend = jax.jit(checkify.checkify(lambda cu: varlen_attention(q, k, v, cu)))
        error, out = attend(np.array([0, 2**32 + 2]))
    assert "cu_seqlens_q: must fit int32" in error.get()
    assert_close(out, column([2] * 5))


def test_a_traced_length_beyond_the_mask_is_reported():
    q, k, v, _ = flat_ramp(None, 5)
    attend = checkify.checkify(jax.jit(varlen_attention))
    error, _ = attend(q, k, v, np.array([0, 5]), mask=ones(1, 1, 4, 4, dtype=bool))
    assert "mask" in error.get()


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ({"cu_seqlens_q": [0, 9]}, r"axis 0 of \[tokens, heads, size\]"),
        ({"cu_seqlens_q": [2, 5]}, "start with 0"),
        ({"mask": np.zeros((1, 1, 5, 5), "f4")}, "goes in `bias`"),
        ({"mask": np.ones((1, 5, 5), bool)}, "inside each sequence, or .* by packed row"),
        ({"bias": np.ones((5, 5), "f4")}, r"by position inside each sequence \["),
        ({"local_window_size": (4, -1)}, "for no limit"),
        ({"implementation": "pallas"}, "'pallas_tpu'.*TpuAttentionTiles"),
    ],
)
def test_the_usual_mistakes_get_advice(mistake, advice):
    with pytest.raises(ValueError, match=advice):
        varlen_attention(*flat_ramp(None, 5)[:3], **{"cu_seqlens_q": [0, 5]} | mistake)
