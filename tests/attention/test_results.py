"""What attention computes, on every back end, against NumPy float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxaclnn import GpuAttentionTiles, varlen_attention
from tests.attention import oracle
from tests.attention.harness import column, each_backend, expected, flat_ramp, run, traits
from tests.attention.oracle import draw, offsets
from tests.backends import examples, is_for_gpu
from tests.support import assert_trees_close

LENGTHS = st.lists(st.integers(0, 14), min_size=3, max_size=3)
MASKS = {
    "full": {},
    "causal_top_left": {"is_causal": True, "align": "top_left"},
    "causal_bottom_right": {"is_causal": True, "align": "bottom_right"},
    "window": {"local_window_size": (4, 2), "align": "top_left"},
    "causal_window": {"local_window_size": (3, 3), "is_causal": True, "align": "bottom_right"},
    "prefix": {"is_causal": True, "align": "bottom_right", "prefix_lengths": np.array([5, 0, 20])},
}


@pytest.mark.costly
@each_backend
@pytest.mark.parametrize("mask", MASKS)
@examples(q_lengths=LENGTHS, kv_lengths=LENGTHS, seed=st.integers(0, 999))
def test_range_masks_over_any_lengths(backend, mask, q_lengths, kv_lengths, seed):
    on = traits(backend)
    q_lengths, kv_lengths, options = on.longer(q_lengths), on.longer(kv_lengths), {**MASKS[mask]}
    if "local_window_size" in options:
        options["local_window_size"] = tuple(on.longer(options["local_window_size"]))
    if "prefix_lengths" in options:
        options["prefix_lengths"] = on.stretch * options["prefix_lengths"]
    arrays = on.draw(np.random.default_rng(seed), q_lengths, kv_lengths, rows=on.longer((42, 43)))
    call = (*arrays, offsets(q_lengths), offsets(kv_lengths))
    on.assert_close(run(backend, *call, **options), expected(oracle.native(*call, **options)))


@each_backend
@pytest.mark.sampled(promises=[4])
def test_whole_and_partial_and_unseen_tiles(backend, rng):
    on = traits(backend)
    q_lengths, kv_lengths = on.longer([3, 0, 23, 11]), on.longer([1, 2, 31, 0])
    arrays = on.draw(rng, q_lengths, kv_lengths, heads=(2, 1), rows=on.longer((39, 35)))
    call = (*arrays, offsets(q_lengths), offsets(kv_lengths))
    options = {"is_causal": True, "align": "bottom_right"}
    on.assert_close(run(backend, *call, **options), expected(oracle.native(*call, **options)))


@pytest.mark.costly
@each_backend
@pytest.mark.parametrize(
    ("heads", "widths"),
    [((1, 1), (59, 59)), ((3, 1), (80, 64)), ((12, 2), (192, 128)), ((1, 1), (768, 800))],
)
def test_any_heads_and_head_sizes(backend, heads, widths, rng):
    on = traits(backend)
    widths = [min(width, on.largest_head) for width in widths]
    if is_for_gpu(backend):  # its steps have to shrink as the heads grow
        family = "pallas_gpu" if isinstance(backend, GpuAttentionTiles) else "pallas_ampere"
        backend = family + "_interpret" * backend.interpret
    call = (*on.draw(rng, [13, 6], heads=heads, widths=widths), offsets([13, 6]))
    want = oracle.native(*call, is_causal=True)
    on.assert_close(run(backend, *call, is_causal=True), expected(want))


@pytest.mark.optimized
@each_backend
def test_low_precision_is_as_good_as_the_plain_formula(backend, rng):
    on = traits(backend)
    lengths = [70, 1, 29] if on.stretch == 1 else [170, 1, 99]
    for dtype in map(jnp.dtype, on.low_types):
        arrays = draw(rng, lengths, widths=(32, 16), rows=(sum(lengths) + 4,) * 2, dtype=dtype)
        call = (*arrays, offsets(lengths))
        exact = expected(oracle.native(*call, is_causal=True))
        got = run(backend, *call, is_causal=True)
        assert [x.dtype for x in got] == [dtype, np.float32, dtype, dtype, dtype]
        assert_trees_close(got, exact)


def test_default_tiles_on_sequences_that_span_several(rng):
    lengths = [1, 600, 0, 129, 40, 257]
    call = (*draw(rng, lengths, rows=(1031, 1031)), offsets(lengths))
    want = oracle.native(*call, is_causal=True)
    assert_trees_close(run(None, *call, is_causal=True), expected(want))


@each_backend
class TestKnownValues:
    def test_sequences_do_not_see_each_other(self, backend):
        out, *_ = run(backend, *flat_ramp(backend, 5), [0, 2, 5], is_causal=True)
        traits(backend).assert_close(out, column([0, 0.5, 2, 2.5, 3]))

    def test_rows_that_see_nothing(self, backend):
        q, k, _, dy = flat_ramp(backend, 4, 2)
        call = (q, k + 1, column([1, 3]).astype(q.dtype), dy, [0, 4], [0, 2])
        out, lse, dq, _, _ = run(backend, *call, is_causal=True, align="bottom_right")
        traits(backend).assert_close(out, column([0, 0, 1, 2]))
        assert (lse[:2] == -np.inf).all() and not dq[:2].any()

    @pytest.mark.parametrize(
        ("align", "want"), [("top_left", [0, 0.5]), ("bottom_right", [1.5, 2])]
    )
    def test_causal_alignment(self, backend, align, want):
        out, *_ = run(
            backend, *flat_ramp(backend, 2, 5), [0, 2], [0, 5], is_causal=True, align=align
        )
        traits(backend).assert_close(out, column(want))

    def test_ragged_last_tile(self, backend):
        lengths = [1, 127, 129, 192]
        out, *_ = run(backend, *flat_ramp(backend, 449), offsets(lengths))
        traits(backend).assert_close(out, column(np.repeat([0, 64, 192, 352.5], lengths)))

    def test_the_log_sum_exp_has_a_gradient(self, backend):
        q, _, ramp, _ = flat_ramp(backend, 4)

        def total(q):
            options = {"return_lse": True, "implementation": backend}
            return varlen_attention(q, ramp, ramp, [0, 4], **options)[1].sum()

        value, dq = jax.value_and_grad(total)(q)
        traits(backend).assert_close(value, 4 * np.log(4))
        traits(backend).assert_close(dq, column([1.5] * 4))

    def test_positions_start_at_each_sequence(self, backend):
        q, k, v, dy = flat_ramp(backend, 8)
        options = {"is_causal": True, "alibi_slopes": np.log([2.0], dtype=np.float32)}
        together = run(backend, q, k, v - 5, dy, [0, 5, 8], **options)
        last_row = (q[:1], k[5:], v[5:] - 5, dy[:1], [0, 1], [0, 3])
        alone = run(backend, *last_row, align="bottom_right", **options)
        for out, lse, *_ in (together, alone):
            traits(backend).assert_close((out[-1, 0, 0], lse[-1, 0]), (10 / 7, np.log(1.75)))

    def test_a_window_beyond_int32_is_no_window(self, backend):
        out, *_ = run(backend, *flat_ramp(backend, 5), [0, 5], local_window_size=(2**31 - 1, 2**40))
        traits(backend).assert_close(out, column([2] * 5))


@each_backend
def test_many_rows_beyond_the_last_key(backend, rng):
    """Whole tiles of them see nothing, while the earlier rows still owe the keys a gradient."""
    on, options = traits(backend), {"local_window_size": (9, 0), "align": "top_left"}
    lengths = on.longer([45]), [on.stretch + 1]
    call = (*on.draw(rng, *lengths), *map(offsets, lengths))
    on.assert_close(run(backend, *call, **options), expected(oracle.native(*call, **options)))
