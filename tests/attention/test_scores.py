"""Dense masks, bias, ALiBi, the soft cap, sinks and dropout, with their gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaclnn import AttentionTiles, varlen_attention
from tests.ascend.harness import ASCEND, beyond
from tests.attention import oracle
from tests.attention.harness import (
    SMALL_TILES,
    each_backend,
    each_backend_with_tables,
    expected,
    run,
    traits,
)
from tests.attention.oracle import draw, offsets
from tests.support import assert_trees_close, scratch_bytes


@pytest.mark.costly
@pytest.mark.parametrize(
    ("table", "slopes"),
    [((4, 4, 11, 13), (4, 4)), ((1, 1, 12, 16), (4,)), ((4, 1, 1, 13), (4,))],
    ids=["own", "shared", "per_key"],
)
@each_backend_with_tables
@pytest.mark.beyond_ascend("soft cap")
def test_everything_at_once(backend, table, slopes, rng):
    check_learned_terms(backend, table, slopes, rng)


@each_backend
@pytest.mark.parametrize("slopes", [pytest.param((4, 4), marks=pytest.mark.sampled), (4,)], ids=str)
@pytest.mark.beyond_ascend("soft cap")
def test_everything_but_tables_at_once(backend, slopes, rng):
    check_learned_terms(backend, None, slopes, rng)


@pytest.mark.parametrize("backend", [ASCEND])
@pytest.mark.parametrize("slopes", [(4, 4), (4,)], ids=str)
def test_everything_but_tables_and_the_cap_at_once(backend, slopes, rng):
    check_learned_terms(backend, None, slopes, rng, cap=None)


def check_learned_terms(backend, table, slopes, rng, cap=1.5):
    on = traits(backend)
    q_lengths, kv_lengths = on.longer([11, 0, 3, 9]), on.longer([13, 2, 0, 5])
    both = offsets(q_lengths), offsets(kv_lengths)
    q, k, v, dy = on.draw(rng, q_lengths, kv_lengths, rows=on.longer((25, 22)))
    d_lse = rng.standard_normal(q.shape[:2]).astype("f4")
    d_lse[sum(q_lengths) :] = np.nan
    learned = {
        "alibi_slopes": rng.random(slopes).astype("f4") / on.stretch,
        "sinks": rng.standard_normal(4).astype("f4"),
    }
    options = {"local_window_size": tuple(on.longer((9, 3))), "align": "bottom_right"}
    options |= {"logit_softcap": cap, "scale": 0.7}
    if table is not None:
        table = *table[:2], *(size * on.stretch if size > 1 else 1 for size in table[2:])
        learned["bias"] = rng.standard_normal(table).astype("f4")
        options["mask"] = rng.random(table) < 0.7

    def attend(q, k, v, learned):
        return varlen_attention(
            q, k, v, *both, return_lse=True, implementation=backend, **options, **learned
        )

    result, pull_back = jax.vjp(attend, q, k, v, learned)
    *d_qkv, d_learned = pull_back((dy, d_lse))

    want = oracle.native(q, k, v, dy, *both, d_lse=d_lse, **options, **learned)
    d_bias, d_slopes = np.zeros((4, 4, *on.longer((12, 16)))), np.zeros((4, 4))
    for (b, n), d_scores in want.d_scores.items():
        i, j = np.indices(d_scores.shape)
        d_bias[b, n, i, j] = d_scores
        d_slopes[b, n] = -(d_scores * np.abs(i + kv_lengths[b] - q_lengths[b] - j)).sum()
    on.assert_close((result, d_qkv), expected(want))
    on.assert_close(d_learned["alibi_slopes"], d_slopes if len(slopes) == 2 else d_slopes.sum(0))
    on.assert_close(d_learned["sinks"], want.d_sinks)
    if table is not None:
        d_bias = d_bias.sum(tuple(axis for axis in range(4) if table[axis] == 1), keepdims=True)
        on.assert_close(d_learned["bias"], d_bias[:, :, : table[2], : table[3]])


@pytest.mark.costly
@each_backend
@pytest.mark.parametrize(
    "options",
    [
        {"scale": -0.5},
        {"scale": 0.0},
        beyond("soft cap", {"logit_softcap": 0.7}),
        {"sinks": np.float32([3, -np.inf, 0, 90])},
    ],
    ids=["negative_scale", "no_scale", "cap", "sinks"],
)
def test_one_option_at_a_time(backend, options, rng):
    on = traits(backend)
    call = (*on.draw(rng, [7, 5], [4, 0], rows=(14, 5)), [0, 7, 12], [0, 4, 4])
    on.assert_close(run(backend, *call, **options), expected(oracle.native(*call, **options)))


@pytest.mark.optimized
@each_backend_with_tables
@pytest.mark.beyond_ascend("bias")
def test_additive_masks_of_minus_infinity_or_a_huge_number(backend, rng):
    call = (*draw(rng, [10]), [0, 10])
    bias = np.where(rng.random((1, 1, 10, 10)) < 0.5, -np.inf, 0).astype("f4")
    bias[..., 2, :], bias[..., 3, :], bias[..., 4, :9] = -np.inf, -(2.0**100), -np.inf
    out, lse, *grads = run(backend, *call, bias=bias)
    want = oracle.native(*call, bias=bias)
    assert_trees_close((out, grads), (want.out, want.dq, want.dk, want.dv))
    assert (lse[2] == -np.inf).all()


@each_backend_with_tables
def test_a_key_that_the_dense_mask_hides_may_hold_nan(backend, rng):
    q, k, v, dy = draw(rng, [10])
    mask = np.tile(np.arange(10) != 4, (1, 1, 10 if backend == "ascend" else 1, 1)).astype(np.uint8)
    want = oracle.native(q, k, v, dy, [0, 10], mask=mask)
    k[4] = v[4] = np.nan
    assert_trees_close(run(backend, q, k, v, dy, [0, 10], mask=mask), expected(want))


@pytest.mark.costly
@pytest.mark.optimized
@each_backend
@pytest.mark.parametrize("cap", [None, beyond("soft cap", 2.0)])
@pytest.mark.parametrize("cu", [[0, 5], [0, 5, 8]], ids=["padding", "neighbour"])
def test_products_that_overflow_stay_out_of_other_rows(backend, cap, cu, rng):
    on = traits(backend)
    arrays = on.draw(rng, [5], widths=(64, 6), rows=(8, 8))
    want = oracle.native(*arrays, [0, 5], logit_softcap=cap)
    largest = 0.9 * float(np.finfo(on.dtype).max)
    huge = [np.where(np.isnan(x), largest * rng.choice([-1, 1], x.shape), x) for x in arrays]
    got = run(backend, *on.cast(*huge), cu, logit_softcap=cap)
    rows = slice(None if len(cu) == 2 else 5)
    on.assert_close([x[rows] for x in got], [x[rows] for x in expected(want)])


@pytest.mark.optimized
def test_a_bias_gradient_costs_nothing_unless_asked_for():
    x, bias = jnp.zeros((64, 2, 8)), jax.ShapeDtypeStruct((1, 2, 1024, 1024), jnp.bfloat16)

    def total(x, bias):
        return varlen_attention(x, x, x, [0, 64], bias=bias, implementation=SMALL_TILES).sum()

    def has_accumulator(argnums):
        return "f32[1,2,1024,1024]" in str(jax.make_jaxpr(jax.grad(total, argnums))(x, bias))

    assert has_accumulator((0, 1)) and not has_accumulator(0)
    assert scratch_bytes(jax.grad(total), x, jnp.zeros(bias.shape)) < bias.size


def kept_bits(backend, lengths, heads, seed=0, **options):
    """Reads the dropout bits off the output: flat queries, and one-hot values."""
    cu = offsets(lengths)
    q = np.zeros((cu[-1], heads, 1), "f4")
    v = np.concatenate([np.eye(n, max(lengths), dtype="f4") for n in lengths])
    options |= {"dropout_rate": 0.3, "dropout_key": jax.random.key(seed), "implementation": backend}
    out = np.asarray(varlen_attention(q, q[:, :1], v[:, None], cu, **options))
    pairs = np.ndindex(len(lengths), heads)
    return {(b, n): out[cu[b] : cu[b + 1], n, : lengths[b]] > 0 for b, n in pairs}


class TestDropout:
    @pytest.mark.sampled
    @each_backend
    @pytest.mark.beyond_ascend("dropout")
    def test_both_passes_use_the_bits_that_other_tiles_draw(self, backend, rng):
        on = traits(backend)
        lengths = on.longer([12, 7])
        call = (*on.draw(rng, lengths, rows=on.longer((21, 21))), offsets(lengths))
        options = {"dropout_rate": 0.3, "is_causal": True}
        kept = kept_bits(AttentionTiles(((16, 4),)), lengths, 4)
        got = run(backend, *call, dropout_key=jax.random.key(0), **options)
        on.assert_close(got, expected(oracle.native(*call, kept=kept, **options)))

    def test_bits_do_not_depend_on_where_a_sequence_lies_or_on_sharding(self):
        whole = kept_bits(SMALL_TILES, [12, 7], 4)
        shard = kept_bits(SMALL_TILES, [3, 9], 2, head_offset=2)
        for n in range(2):
            np.testing.assert_array_equal(shard[1, n][:7, :7], whole[1, n + 2])

    def test_bits_are_independent_at_the_given_rate(self):
        bits, other_key = (kept_bits(None, [256, 256], 2, seed) for seed in (0, 1))
        first = bits[0, 0]
        assert abs(first.mean() - 0.7) < 0.008  # four standard deviations, as below
        shifted = [np.roll(first, step, axis) for axis in (0, 1) for step in (1, 2, 16)]
        for other in (bits[0, 1], bits[1, 0], other_key[0, 0], *shifted):
            assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 4 / 256
        for lines in (first, first.T):
            assert np.abs(np.corrcoef(lines) - np.eye(256)).max() < 5 / 16


@each_backend_with_tables
def test_a_mask_with_two_axes_is_indexed_by_packed_row(backend, rng):
    cu_q, cu_kv = offsets([3, 0, 5]), offsets([4, 2, 5])
    call = *draw(rng, [3, 0, 5], [4, 2, 5], rows=(10, 12)), cu_q, cu_kv
    mask, by_sequence = rng.random((10, 12)) < 0.6, np.zeros((3, 1, 5, 5), bool)
    for b, own in enumerate(by_sequence):
        block = mask[cu_q[b] : cu_q[b + 1], cu_kv[b] : cu_kv[b + 1]]
        own[0, : len(block), : block.shape[1]] = block
    want = oracle.native(*call, mask=by_sequence)
    assert_trees_close(run(backend, *call, mask=mask), expected(want))
