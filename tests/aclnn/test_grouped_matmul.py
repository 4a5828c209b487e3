"""CANN's grouped matmul on every back end, against its literal formula in NumPy float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from jaxaclnn import AclnnError, aclnn
from jaxaclnn.aclnn import grouped_matmul_finalize_routing as finalize
from tests.ascend.harness import beyond
from tests.backends import assert_transforms_on
from tests.moe.harness import (
    each_backend,
    each_backend_and_transformation,
    each_kernel,
    on_any_routing,
    traits,
)
from tests.moe.oracle import experts_of_rows, pack
from tests.support import assert_close, f64, refused


def draw(rng, sizes, m, k, n, groups, tokens, backend=None):
    """A whole call with a random bias, and its result. CANN's operator takes no offset."""
    e, x = len(sizes), rng.integers(-128, 128, (m, k), "i1")
    integers = rng.integers(-8, 8, (e, k, n), "i1")
    scale, offset = rng.standard_normal((2, e, groups, n), "f4")
    offset = None if backend == "ascend" else offset
    bias, index = 50 * rng.standard_normal((e, n), "f4"), rng.integers(-1, tokens + 1, m, "i4")
    pertoken, logit = rng.standard_normal((2, m), "f4")
    shared, owners = rng.standard_normal((2, n)).astype(jnp.bfloat16), experts_of_rows(sizes, m)
    pertoken[len(owners) :] = logit[len(owners) :] = np.nan

    y = np.zeros((tokens, n))
    y[1:3] = 0.5 * f64(shared)
    for g in set(owners):
        real = np.repeat(f64(scale[g]), k // groups, 0)
        shift = 0 * real if offset is None else np.repeat(f64(offset[g]), k // groups, 0)
        h = (f64(x) - 8) @ (integers[g] * real) + bias[g] + f64(x) @ shift
        for i in np.flatnonzero(owners == g):
            if 0 <= index[i] < tokens:
                y[index[i]] += h[i] * pertoken[i] * logit[i]
    arrays = {
        "x": x,
        "w": pack(integers),
        "scale": scale.view("i4"),
        "bias": bias,
        "offset": offset,
    }
    arrays |= {"pertoken_scale": pertoken, "logit": logit, "row_index": index}
    return arrays | {"group_list": np.int32(sizes), "shared_input": shared}, y


PLACEMENT = {"shared_input_weight": 0.5, "shared_input_offset": 1}


@each_backend
@pytest.mark.parametrize("groups", [1, beyond("G = 3", 3)])
def test_any_bias_has_its_literal_meaning(backend, groups):
    @on_any_routing(backend)
    def _(sizes, rng):
        arrays, want = draw(rng, sizes, *traits(backend).sizes, groups, 35, backend)
        assert_close(
            finalize(**arrays, **PLACEMENT, output_bs=35, implementation=backend),
            want,
            traits(backend).tolerance,
        )


@each_kernel
@pytest.mark.sampled
def test_each_of_many_experts_gets_its_own_bias(backend, rng):
    sizes = [0, 37, 0, 0, 0, 0, 0, 0, 0, 30, 2]
    arrays, want = draw(rng, sizes, 75, 192, traits(backend).sizes.n, 3, tokens=9)
    assert_close(finalize(**arrays, **PLACEMENT, output_bs=9, implementation=backend), want)


def test_the_vendors_size_with_a_shared_input(rng):
    arrays, want = draw(rng, [5, 0, 9], 16, 2048, 7168, 1, tokens=8)
    assert_close(finalize(**arrays, **PLACEMENT, output_bs=8, strict=True), want)


@pytest.mark.costly
@each_backend_and_transformation
def test_transformations(backend, transformation, rng):
    def call(arrays):
        arrays = arrays | {"w": arrays["w"].astype("i4")}  # the x64 harness widens every integer
        return finalize(**arrays, **PLACEMENT, output_bs=4, implementation=backend)

    shape = traits(backend).small_weights(64, 8, 2)
    cases = [draw(rng, sizes, 9, *shape, 4, backend) for sizes in ([2, 5], [9, 0])]
    examples, wanted = [(a,) for a, _ in cases], [y for _, y in cases]
    assert_transforms_on(backend, transformation, call, examples, wanted, traits(backend).tolerance)


def columns(*values):
    return np.repeat(np.array(values)[..., None], 8, -1)


ONE_ROW = {"x": np.int8([[10, -3]]), "w": pack(columns([5, -4])), "scale": columns([0.5])}
ONE_ROW |= {"pertoken_scale": [2], "logit": [0.25], "group_list": [1], "row_index": [0]}


@each_backend
@pytest.mark.parametrize(
    ("bias", "offset", "want"),
    [(4, None, 15.5), (None, None, 15.5), (0, None, 13.5), (4, 1.5, 20.75)],
)
@pytest.mark.beyond_ascend("(offset|not 2)")
def test_worked_bias_and_offset(backend, bias, offset, want):
    bias = None if bias is None else np.full((1, 8), bias, "f4")
    offset = None if offset is None else np.full((1, 1, 8), offset, "f4")
    y = finalize(**ONE_ROW, bias=bias, offset=offset, implementation=backend)
    assert y.tolist() == [[want] * 8]


@each_backend
@pytest.mark.parametrize(("kind", "group_list"), [(1, [2, 0, 1]), (0, [2, 2, 3]), (0, [2, 1, 3])])
@pytest.mark.beyond_ascend("not 2")
def test_worked_routing(backend, kind, group_list):
    w, scale = pack(columns([1, 1], [7, 7], [2, -1])), aclnn.encode_scale(columns([1], [1], [0.5]))
    bias = aclnn.compensation_bias(w, scale)
    assert bias[:, 0].tolist() == [16, 112, 4]
    y = finalize(
        np.int8([[1, 2], [3, 4], [-128, 127], [9, 9]]),
        w,
        scale=scale,
        bias=bias,
        pertoken_scale=[1, 2, 1, np.nan],
        group_list=group_list,
        group_list_type=kind,
        logit=[0.5, 0.25, 1, 1],
        row_index=[2, 0, 2, 1],
        shared_input=np.full((1, 8), 4, jnp.bfloat16),
        shared_input_weight=0.5,
        shared_input_offset=2,
        implementation=backend,
    )
    np.testing.assert_array_equal(y, columns(3.5, 0, -188, 0))


@each_backend
@pytest.mark.parametrize(("kind", "group_list"), [(0, [1, 4, 4, 6]), (1, [1, 3, 0, 2])])
@pytest.mark.beyond_ascend("not 32")
def test_both_group_lists(backend, kind, group_list):
    w = pack(columns(*([e + 1] * 32 for e in range(4))))
    options = {"group_list": group_list, "group_list_type": kind, "implementation": backend}
    y = finalize(
        np.ones((6, 32), "i1"),
        w,
        scale=np.ones((4, 1, 8)),
        bias=None,
        row_index=range(6),
        **options,
    )
    assert y[:, 0].tolist() == [32, 64, 64, 64, 128, 128]


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["traced", "known"])
def test_scale_words(x64, wrap):
    words = np.array([1056964608, 3204448256, 0x40003F000000, 0x3F800001])
    floats = np.float32([0.5, -0.5, 0.5, 1 + 2**-23])
    with jax.enable_x64(x64):
        for form in (words, words.astype("u8"), words.astype("u4"), words.astype("i4"), floats):
            np.testing.assert_array_equal(wrap(aclnn.decode_scale)(form), floats)
        assert wrap(aclnn.encode_scale)(floats).tolist() == (words % 2**32).tolist()


def test_int4_arrays_and_the_compensation_of_scale_groups(rng):
    integers, scale = rng.integers(-8, 8, (2, 6, 16)), rng.standard_normal((2, 3, 16), "f4")
    x, real = rng.integers(-128, 128, (2, 6), "i1"), integers * np.repeat(f64(scale), 2, 1)
    w = integers.astype(jnp.int4)
    bias = aclnn.compensation_bias(w, scale)
    assert_close(bias, 8 * real.sum(1))
    y = finalize(x, w, scale=scale, bias=bias, group_list=[1, 1], row_index=[0, 1])
    assert_close(y, np.einsum("ek,ekn->en", f64(x), real))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", np.ones((1, 2), "f4")),
        ("x", np.ones((1, 3), "i1")),
        ("x", np.ones((0, 2), "i1")),
        ("w", np.ones((1, 2, 8), "i1")),
        ("w", np.ones((2, 1), "i4")),
        ("w", np.ones((1, 2, 0), "i4")),
        ("w", np.ones((1, 2, 4), jnp.int4)),
        ("scale", np.ones((1, 8), "i8")),
        ("scale", np.ones((1, 3, 8), "i8")),
        ("scale", np.ones((1, 1, 8), "i2")),
        ("bias", np.ones((1, 1, 8), "f4")),
        ("bias", np.ones((1, 8), "f2")),
        ("offset", np.ones((1, 2, 8), "f4")),
        ("pertoken_scale", [1.0, 1.0]),
        ("logit", np.ones(1, "f2")),
        ("group_list", [0, 1]),
        ("group_list", [2**32 + 1]),
        ("row_index", [0.0]),
        ("shared_input", np.ones((1, 8), "f4")),
        ("shared_input", np.ones((2, 8), jnp.bfloat16)),
        ("shared_input", np.ones((0, 8), jnp.bfloat16)),
        ("shared_input_offset", -1),
        ("dtype", 1),
        ("transpose_x", True),
        ("transpose_w", True),
        ("group_list_type", 2),
        ("output_bs", -1),
    ],
)
def test_invalid(name, value):
    with refused(name):
        finalize(**ONE_ROW | {"bias": None, name: value})


@pytest.mark.parametrize("name", ["x", "w", "scale", "group_list", "row_index"])
def test_missing(name):
    with refused(name, 161001):
        finalize(**ONE_ROW | {"bias": None, name: None})


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("x", {"m": 131_073}),
        ("w", {"e": 257}),
        ("w", {"k": 1024}),
        ("w", {"n": 64}),
        ("scale", {"groups": 2}),
        ("shared_input", {"shared": 65}),
    ],
)
def test_only_strict_holds_the_chips_limits(name, change):
    def trace(strict, m=128, e=2, k=2048, n=7168, groups=1, shared=1):
        shapes = {"x": ((m, k), "i1"), "w": ((e, k, n // 8), "i4"), "scale": ((e, groups, n), "f4")}
        shapes |= {"group_list": ((e,), "i4"), "row_index": ((m,), "i4")}
        shapes["shared_input"] = (shared, n), jnp.bfloat16
        shapes["bias"] = (e, n), "f4"
        arrays = {key: jax.ShapeDtypeStruct(*shape) for key, shape in shapes.items()}
        return jax.eval_shape(lambda a: finalize(**a, strict=strict), arrays)

    assert trace(False, **change).dtype == np.float32
    with refused(name):
        trace(True, **change)


def test_strict_wants_the_bias():
    call = {"x": np.ones((1, 2048), "i1"), "w": np.ones((1, 2048, 896), "i4")}
    with refused("bias", 161001):
        finalize(**ONE_ROW | call | {"scale": np.ones((1, 1, 7168))}, bias=None, strict=True)


@pytest.mark.parametrize("name", ["shared_input_weight", "shared_input_offset"])
def test_options_of_an_absent_shared_input_draw_a_warning(name):
    with pytest.warns(UserWarning, match=f"{name} is ignored") as caught:
        jax.eval_shape(lambda: finalize(**ONE_ROW, bias=None, **{name: 2}))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("not a layer's bias", {"bias": np.ones((1, 8), jnp.bfloat16)}),
        ("eight neighbouring columns", {"w": np.ones((1, 2, 8), "i1")}),
        ("transposed to", {"transpose_w": True}),
    ],
)
def test_an_error_names_the_convention_where_the_obvious_cure_is_wrong(words, change):
    with pytest.raises(AclnnError, match=words):
        finalize(**ONE_ROW | {"bias": None} | change)


def test_surplus_counts_and_stray_rows_are_dropped_with_no_error():
    def call(rows):
        return finalize(np.int8([[10, -3]] * 3), ONE_ROW["w"], **options, **rows)

    options = {"scale": ONE_ROW["scale"], "bias": None, "implementation": "reference"}
    rows = {"group_list": np.int32([7]), "row_index": np.int32([1, 9, -1])}
    error, traced = jax.jit(checkify.checkify(call))(rows)
    assert error.get() is None and call(rows)[:, 0].tolist() == traced[:, 0].tolist() == [0, 31, 0]


@pytest.mark.optimized
@pytest.mark.parametrize("k", [8, 32, 64, 256])
def test_calls_so_small_that_xla_compiles_their_loops_whole(k):
    call = {"scale": columns([1.0]), "bias": np.zeros((1, 8)), "group_list": [1], "row_index": [0]}
    y = finalize(np.full((1, k), 100, "i1"), pack(columns([7] * k)), **call)
    assert y.tolist() == [[92 * 7 * k] * 8]
