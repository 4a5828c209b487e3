"""CANN's attention operators on every back end, against NumPy float64 and worked examples."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxaclnn import aclnn
from jaxaclnn.aclnn import flash_attention_unpadding_score_grad_v2 as backward
from jaxaclnn.aclnn import flash_attention_varlen_score_v2 as forward
from jaxaclnn.attention.formula import tables
from jaxaclnn.attention.problem import Pairs, Problem
from tests.aclnn.attention_oracle import vendor
from tests.attention.harness import (
    BACKENDS,
    SMALL_TILES,
    column,
    each_backend,
    each_backend_with_tables,
    traits,
)
from tests.attention.oracle import draw
from tests.backends import examples
from tests.support import (
    TRANSFORMATIONS,
    assert_close,
    assert_transforms,
    assert_trees_close,
    scratch_bytes,
)

TRIANGLE = np.zeros((2048, 2048), bool)  # only the shapes of these two matter
PREFIX = np.zeros((3072, 2048), np.uint8)


def ends(q_lengths, kv_lengths):
    return {"actual_seq_qlen": np.cumsum(q_lengths), "actual_seq_kvlen": np.cumsum(kv_lengths)}


def both_ways(backend, arrays, traced, **static):
    """The outputs, `jax.vjp`'s gradients, and then the explicit operator's."""
    q, k, v, dy = arrays
    options = {**traced, **static, "implementation": backend}

    def attend(q, k, v, shift):
        result = forward(q, k, v, **options | {"real_shift": shift})
        return result.attention_out, result

    _, pull_back, result = jax.vjp(attend, q, k, v, options.get("real_shift"), has_aux=True)
    saved = {"softmax_max": result.softmax_max, "softmax_sum": result.softmax_sum}
    explicit = backward(q, k, v, dy, attention_in=result.attention_out, **saved, **options)
    return result, pull_back(dy), explicit


def assert_matches(got, want, tolerance=1e-5):
    result, (*by_grad, d_shift), explicit = got
    assert_close(result.attention_out, want.out, tolerance)
    np.testing.assert_allclose(result.softmax_max, want.softmax_max, 1e-5, 1e-5)
    np.testing.assert_allclose(result.softmax_sum, want.softmax_sum, 1e-5)
    assert result.softmax_out.size == 0
    assert_trees_close((by_grad, explicit[:3]), (want.dq, want.dk, want.dv) * 2, tolerance)
    assert explicit.dpse.shape == want.d_shift.shape and not explicit.dpse.any()
    if d_shift is not None:
        # A slope's gradient multiplies the rounding of a float16 output by the distances.
        rounded = result.attention_out.dtype == np.float16
        assert_close(d_shift, want.d_shift, 3 * tolerance if rounded else tolerance)


@functools.cache
def compiled(backend, **static):
    return jax.jit(functools.partial(both_ways, backend, **static))


# Each mode's token counts, and whether it wants no fewer keys than queries.
MODES = {
    0: ({"pre_tokens": 9, "next_tokens": 1}, False),
    1: ({}, False),
    2: ({}, False),
    3: ({}, True),
    4: ({"pre_tokens": 2, "next_tokens": 1}, True),
    5: ({}, False),
    6: ({}, False),
    7: ({"pre_tokens": 30, "next_tokens": -1}, True),
    8: ({"pre_tokens": 30, "next_tokens": 1}, True),
}


def covered(cases, with_tables, **marks):
    """Each case on each back end, but those `with_tables` only where tables are taken."""
    return [
        pytest.param(
            *backend.values,
            case,
            id=f"{backend.id}-{case}",
            marks=[*backend.marks, *marks.get(case, [])],
        )
        for case in cases
        for backend in BACKENDS
        if traits(*backend.values).tables or case not in with_tables
    ]


@pytest.mark.costly
@pytest.mark.parametrize(("backend", "mode"), covered(MODES, with_tables=(0, 1, 5)))
@examples(
    interpreted=2,
    lengths=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=3),
    seed=st.integers(0, 999),
)
def test_sparse_modes_with_traced_lengths(backend, mode, lengths, seed):
    rng, (tokens, tall) = np.random.default_rng(seed), MODES[mode]
    on = traits(backend)
    sq, skv = on.stretch * np.array(lengths).T
    tokens = {name: count * on.stretch if count > 0 else count for name, count in tokens.items()}
    skv = np.maximum(skv, sq + 1) if tall else skv
    tail = (0, 3 - len(sq))
    traced = {name: np.pad(totals, tail) for name, totals in ends(sq, skv).items()}
    if mode in (5, 6):
        traced["prefix"] = np.pad(rng.integers(np.maximum(skv - sq, 0), skv + 1), tail)
    dense = {0: (1, 1, *on.longer((9, 9))), 1: on.longer((28, 31)), 5: (3, 4, *on.longer((9, 9)))}
    traced["atten_mask"] = PREFIX if mode == 6 else TRIANGLE
    if mode in dense:
        traced["atten_mask"] = rng.random(dense[mode]) < 0.4
    arrays = on.draw(rng, sq.tolist(), skv.tolist(), rows=on.longer((28, 31)))
    options = {"sparse_mode": mode, "scale_value": 0.5, **tokens}
    got = compiled(backend, **options)(arrays, traced)
    assert_matches(got, vendor(*arrays, **traced, **options), on.tolerance)


RAGGED, SQUARE = ([5, 9, 2], [7, 3, 10]), ([11, 4, 1],) * 2
CAUSAL = {"atten_mask": TRIANGLE, "sparse_mode": 2}
FORMS = {
    "per_key": (RAGGED, {"real_shift": (4 * 20,), "pse_type": 0, "atten_mask": (9, 10)}),
    "full": (RAGGED, {"real_shift": (4 * 82,), "atten_mask": (3, 1, 9, 10), "drop_mask": (48,)}),
    "slopes": (RAGGED, {"real_shift": (4,), "pse_type": 2, "q_start_idx": [3]}),
    "roots": (RAGGED, {"real_shift": (3, 4), "pse_type": 3, "kv_start_idx": [2], **CAUSAL}),
    "cut": (
        ([4, 6], [9, 6]),
        {"real_shift": (4,), "pse_type": 2, "q_start_idx": [7], "kv_start_idx": [2]}
        | {"atten_mask": TRIANGLE, "sparse_mode": 8, "next_tokens": 0},
    ),
    "table": (SQUARE, {"real_shift": (3, 4, 1024, 11), **CAUSAL}),
}
PACKED = [pytest.mark.beyond_ascend("compressed table")]


@pytest.mark.costly
@pytest.mark.parametrize(
    ("backend", "form"),
    covered(FORMS, ("per_key", "full", "table"), per_key=PACKED, full=PACKED),
)
def test_forms_of_bias_mask_and_dropout(backend, form, rng):
    check_form(backend, form, rng, traced=False)


@pytest.mark.costly
@pytest.mark.parametrize("form", FORMS)
def test_forms_with_traced_arrays(form, rng):
    check_form(SMALL_TILES, form, rng, traced=True)


def draw_form(backend, form, rng):
    lengths, options = FORMS[form]
    makers = {
        "real_shift": lambda shape: rng.standard_normal(shape, "f4"),
        "atten_mask": lambda shape: (rng.random(shape) < 0.4).astype("u1"),
        "drop_mask": lambda shape: rng.integers(0, 256, shape, "u1"),
    }
    options = {k: makers[k](x) if isinstance(x, tuple) else x for k, x in options.items()}
    options |= ends(*lengths) | {"scale_value": 0.4, "keep_prob": 0.6 if form == "full" else 1}
    return traits(backend).draw(rng, *lengths, rows=(17, 20)), options


def check_form(backend, form, rng, traced):
    arrays, options = draw_form(backend, form, rng)
    dynamic = {k: x for k, x in options.items() if traced and not np.isscalar(x)}
    static = {k: x for k, x in options.items() if k not in dynamic}
    got = jax.jit(functools.partial(both_ways, backend, **static))(arrays, dynamic)
    assert_matches(got, vendor(*arrays, **options), traits(backend).tolerance)


def test_a_table_reaches_rows_that_it_does_not_store(rng):
    arrays = draw(rng, [1060, 50], heads=(1, 1), widths=(4, 4))
    options = {"real_shift": rng.standard_normal((1, 1, 1024, 1060), "f4"), "pse_type": 0}
    options |= ends([1060, 50], [1060, 50]) | CAUSAL
    assert_matches(both_ways(None, arrays, {}, **options), vendor(*arrays, **options))

    table = aclnn.compressed_bias(-0.1 * np.arange(1060, dtype="f4").reshape(1, 1, -1))
    slopes = {"real_shift": np.float32([0.1]), "pse_type": 2}
    got = forward(*arrays[:3], **options | {"real_shift": table}).attention_out
    assert_close(got, vendor(*arrays, **options | slopes).out)


@pytest.mark.parametrize(
    ("lengths", "options", "hidden"),
    [
        (([3], [5]), {"pre_tokens": 1, "next_tokens": 1}, "00111 00011 10001"),
        (([3], [5]), {"sparse_mode": 2}, "01111 00111 00011"),
        (([3], [5]), {"sparse_mode": 3}, "00011 00001 00000"),
        (([3], [5]), {"sparse_mode": 4, "pre_tokens": 1, "next_tokens": 1}, "10001 11000 11100"),
        (([3], [5]), {"sparse_mode": 6, "prefix": [4]}, "00001 00001 00000"),
        (([3], [5]), {"sparse_mode": 1, "atten_mask": None}, "00000 00000 00000"),
        (
            ([3, 2], [3, 6]),
            {"sparse_mode": 7, "pre_tokens": 6, "next_tokens": -2},
            "011 001 000 000111 000011",
        ),
        (
            ([3, 2], [4, 3]),
            {"sparse_mode": 8, "pre_tokens": 4, "next_tokens": 1},
            "0001 0000 0000 011 001",
        ),
    ],
)
def test_worked_masks(lengths, options, hidden):
    sq, skv = lengths
    mask = {0: np.zeros((3, 5), bool), 6: PREFIX}.get(options.get("sparse_mode", 0), TRIANGLE)
    v = np.concatenate([np.eye(n, 6, dtype="f4") for n in skv])[:, None]
    call = {"atten_mask": mask, **ends(sq, skv), **options, "implementation": "reference"}
    out = np.asarray(forward(np.zeros((sum(sq), 1, 6), "f4"), v, v, **call).attention_out)
    rows = zip(out[:, 0], np.repeat(skv, sq), strict=True)
    assert " ".join("".join("01"[int(x == 0)] for x in row[:n]) for row, n in rows) == hidden


ONES, KEYS, VALUES = column([1, 1, 1]), column([1, 2, 3]), column([10, 20, 40])
EXAMPLE = {"scale_value": 0.5, **ends([3], [3]), **CAUSAL}
DISTANCE = -np.abs(np.subtract(*np.indices((3, 3)))).astype("f4").ravel()


@each_backend
@pytest.mark.parametrize(
    ("options", "sums", "out"),
    [
        ({}, [1.606531, 1.974410], [10, 16.224593, 28.266371]),
        pytest.param(
            {"real_shift": DISTANCE, "pse_type": 0},
            [1.223130, 1.272917],
            [10, 18.175745, 35.320815],
            marks=PACKED,
        ),
        ({"real_shift": [1.0], "pse_type": 2}, [1.223130, 1.272917], [10, 18.175745, 35.320815]),
        pytest.param(
            {"real_shift": DISTANCE}, [1.367879, 1.503215], [10, 17.310586, 32.404513], marks=PACKED
        ),
        ({"real_shift": [1.0], "pse_type": 3}, [1.223130, 1.312568], [10, 18.175745, 34.555914]),
        (
            {"drop_mask": [0x59, 1], "keep_prob": 0.5},
            [1.606531, 1.974410],
            [20, 32.449187, 44.244906],
        ),
    ],
)
def test_worked_numbers(backend, options, sums, out):
    on = traits(backend)
    if options.get("real_shift") is DISTANCE:
        options = options | {"real_shift": DISTANCE.astype(on.dtype)}
    call = functools.partial(forward, *on.cast(ONES, KEYS, VALUES), **EXAMPLE, **options)
    if not on.tables and options and options.get("pse_type", 1) < 2:
        with pytest.raises(NotImplementedError, match=r"it takes no (dense mask|bias|drop mask)"):
            call(implementation=backend)
        return
    result = call(implementation=backend)
    assert_close(result.softmax_max[:, 0, 0], [0.5, 1, 1.5], 1e-6)
    assert_close(result.softmax_sum[:, 0, 0], [1, *sums], 1e-6)
    assert_close(result.attention_out, column(out), max(1e-6, np.finfo(on.dtype).eps))


@each_backend
def test_worked_gradients_and_a_block_of_keys_under_the_whole_rows_statistics(backend):
    options = {**EXAMPLE, "implementation": backend, "softmax_layout": "TND"}
    on = traits(backend)
    ones, keys, values = on.cast(ONES, KEYS, VALUES)
    result = forward(ones, keys, values, **options)
    options |= {"softmax_max": result[0], "softmax_sum": result[1], "attention_in": result[3]}
    dq, dk, dv, _ = backward(ones, keys, values, ones, **options)
    on.assert_close(dq, column([0, 1.175019, 4.673156]))
    on.assert_close(dk, column([-2.876748, -0.094679, 2.971427]))
    on.assert_close(dv, column([1.563864, 0.929655, 0.506480]))
    part = backward(ones, keys[:2], values[:2], ones, **options | {"actual_seq_kvlen": [2]})
    on.assert_close(part[1:3], (dk[:2], dv[:2]))


@each_backend_with_tables
def test_the_operator_pages_sample(backend):
    x, zero = np.ones((256, 1, 128), "f2"), [0]
    options = {"prefix": zero, "q_start_idx": zero, "kv_start_idx": zero, **ends([256], [256])}
    options |= {"pre_tokens": 65536, "next_tokens": 65536, "scale_value": 0.088388, "head_num": 1}
    mask = np.zeros((256, 256), "u1")
    result = forward(x, x, x, atten_mask=mask, strict=True, implementation=backend, **options)
    assert result.attention_out.dtype == x.dtype and (result.attention_out == 1).all()
    assert_close(result.softmax_max, np.full((256, 1, 8), 11.313664))
    assert (result.softmax_sum == 256).all()


@pytest.mark.costly
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_transformations(transformation, rng):
    options = {"atten_mask": TRIANGLE, "sparse_mode": 8, "next_tokens": 2, "keep_prob": 0.5}

    def step(arrays, traced):
        result, _, explicit = both_ways(SMALL_TILES, arrays, traced, **options)
        return result.attention_out, result.softmax_sum, explicit[:3]

    examples, wanted = [], []
    for totals in (np.int32([2, 5, 0]), np.int32([0, 3, 6])):
        traced = {"actual_seq_qlen": totals, "actual_seq_kvlen": totals}
        traced["drop_mask"] = rng.integers(0, 256, 9, "u1")
        examples.append((draw(rng, [totals.max()], rows=(7, 7)), traced))
        r = vendor(*examples[-1][0], **traced, **options)
        wanted.append((r.out, r.softmax_sum, (r.dq, r.dk, r.dv)))
    assert_transforms(transformation, step, examples, wanted)


def test_the_statistics_raise_instead_of_giving_a_zero_gradient():
    def total(q):
        return forward(q, KEYS, VALUES, **EXAMPLE, implementation="reference").softmax_sum.sum()

    with pytest.raises(NotImplementedError, match="no gradient"):
        jax.grad(total)(ONES)


@pytest.mark.optimized
def test_no_form_is_expanded_to_all_pairs():
    tokens, longest = 2**16, 128
    x = jax.ShapeDtypeStruct((tokens, 2, 8), "f4")
    traced = {
        "atten_mask": jax.ShapeDtypeStruct((longest, longest), bool),
        "real_shift": jax.ShapeDtypeStruct((2 * tokens,), "f4"),
        "drop_mask": jax.ShapeDtypeStruct((2 * tokens * longest // 8,), "u1"),
        **dict.fromkeys(ends([], []), jax.ShapeDtypeStruct((512,), "i4")),
    }
    step = functools.partial(both_ways, SMALL_TILES)
    assert scratch_bytes(step, (x,) * 4, traced) < 16 * 4 * x.size < tokens**2 / 8


def test_drop_bits_past_2_to_the_32():
    lengths, heads, (b, n, i, j) = [30001, 29999], 3, (1, 2, 29990, 12345)
    bit = heads * lengths[0] ** 2 + (n * lengths[1] + i) * lengths[1] + j
    assert bit > 2**32

    @jax.jit
    def read():
        bits = (jnp.arange(bit // 8 + 1, dtype=jnp.int32) == bit // 8).astype(jnp.uint8) << bit % 8
        offsets = jnp.cumsum(jnp.array([0, *lengths]))
        head, keys = jnp.arange(heads)[:, None, None], j + jnp.arange(-9, 1)[None, None]
        pairs = Pairs(jnp.int32(b), head, jnp.full((1, 1, 1), i), keys)
        return tables.read_bits(Problem(offsets, offsets, 1.0), bits, pairs)

    assert np.argwhere(read()).tolist() == [[n, 0, 9]]


def test_a_traced_prefix_leaves_known_lengths_known(rng):
    arrays = draw(rng, [3, 2], heads=(2, 2), rows=(8, 8))
    options = {"sparse_mode": 6, "atten_mask": PREFIX, **ends([3, 2], [3, 2])}
    options["real_shift"] = rng.standard_normal(10, "f4")
    traced = {"prefix": np.array([2, 1])}
    got = jax.jit(functools.partial(both_ways, "reference", **options))(arrays, traced)
    assert_matches(got, vendor(*arrays, **traced, **options))
