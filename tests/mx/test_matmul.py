"""`mx_matmul_add` on every back end, against NumPy float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from jaxaclnn import MXArray, mx_matmul_add, mx_quantize
from jaxaclnn.mx import xla
from tests.mx import oracle
from tests.mx.oracle import E4M3, E5M2, assert_product, each_backend
from tests.support import TRANSFORMATIONS, assert_close, assert_transforms, refused


def constant(k, value, codes, dtype=E4M3):
    codes = np.array(codes, "u1").reshape(-(-k // 32), -1)
    return MXArray(np.full((k, codes.shape[1]), value, dtype), codes)


@each_backend
@pytest.mark.parametrize(
    ("k", "types"), [(16, (E4M3, E4M3)), (70, (E4M3, E5M2)), (96, (E5M2, E5M2))]
)
@given(
    centres=st.lists(st.integers(0, 254), min_size=3, max_size=3),
    size=st.integers(-160, 70),
    seed=st.integers(0, 999),
)
def test_any_scales(backend, k, types, centres, size, seed):
    """Each block's two scales lie anywhere, and multiply to about 2^size."""
    rng, blocks = np.random.default_rng(seed), -(-k // 32)
    centres = np.array(centres[:blocks])[:, None]

    def draw(columns, dtype, centres):
        elements = rng.standard_normal((k, columns)) * 2.0 ** rng.integers(-16, 7, (k, columns))
        codes = np.clip(centres + rng.integers(-3, 4, (blocks, columns)), 0, 254)
        return MXArray(elements.astype(dtype), codes.astype("u1"))

    lhs, rhs = draw(5, types[0], centres), draw(7, types[1], 254 + size - centres)
    acc = np.zeros((5, 7), "f4")
    assume(max(lhs.scales.max(1).astype(int) + rhs.scales.max(1)) - 254 < 100)  # no overflow
    assert_product(mx_matmul_add(acc, lhs, rhs, implementation=backend), acc, lhs, rhs)


@each_backend
@pytest.mark.parametrize(
    ("acc", "lhs", "rhs", "want"),
    [
        (1, constant(70, 1, [127, 128, 130]), constant(70, 2, [126, 127, 125], E5M2), [185]),
        (257, constant(70, 1, [127, 128, 129]), constant(70, 1, [127] * 3), [377]),
        (0, constant(32, 2, [0]), constant(32, 2, [254]), [128]),
        (0, constant(32, 1, [0, 255, 1]), constant(32, 1, [254]), [32, np.nan, 64]),
        (0, constant(32, 0, [255, 0, 254]), constant(32, 1, [127]), [np.nan, 0, 0]),
        (0, constant(32, 1, [127, 0]), constant(32, np.inf, [127], E5M2), [np.inf, np.inf]),
        (0, constant(32, 1, [254, 0]), constant(32, 1, [254]), [np.inf, 32]),
    ],
)
def test_known_values(backend, acc, lhs, rhs, want):
    acc = np.full((len(want), 1), acc, "f4")
    np.testing.assert_array_equal(mx_matmul_add(acc, lhs, rhs, implementation=backend)[:, 0], want)
    np.testing.assert_array_equal(mx_matmul_add(acc.T, rhs, lhs, implementation=backend)[0], want)


@each_backend
def test_a_nan_element_spoils_one_row(backend, rng):
    lhs, rhs = (oracle.quantize(rng.standard_normal((40, n))) for n in (3, 4))
    lhs.elements[35, 1] = np.nan
    acc = rng.standard_normal((3, 4)).astype("f4")
    assert_product(mx_matmul_add(acc, lhs, rhs, implementation=backend), acc, lhs, rhs)


@pytest.mark.parametrize("bfloat16_units", [False, True])
def test_ordinary_data_with_zero_blocks_takes_the_fast_path(bfloat16_units, monkeypatch, rng):
    monkeypatch.setattr(xla, "_has_bfloat16_units", lambda: bfloat16_units)
    monkeypatch.setattr(xla, "block_product", lambda *_: jnp.nan)
    x = rng.standard_normal((1100, 4))
    x[32:64] = x[64:, 1] = 0
    lhs, rhs = oracle.quantize(x * 100), oracle.quantize(x * 1e-20, E5M2)
    assert_product(xla.product(lhs, rhs), np.zeros((4, 4)), lhs, rhs)
    assert np.isnan(xla.product(constant(32, 1, [0]), constant(32, 1, [254]))).all()


@each_backend
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_transformations(backend, transformation, rng):
    def step(acc, a, b):
        return mx_matmul_add(acc, mx_quantize(a), mx_quantize(b), implementation=backend)

    examples, wanted = [], []
    for size in (1, 2.0**120):
        acc, a, b = (rng.standard_normal(shape, "f4") for shape in ((3, 5), (40, 3), (40, 5)))
        examples.append((acc, a * size, b / size))
        lhs, rhs = (oracle.values(oracle.quantize(x)) for x in examples[-1][1:])
        wanted.append(acc + lhs.T @ rhs)
    assert_transforms(transformation, step, examples, wanted)


@each_backend
def test_a_donated_accumulator_is_reused(backend):
    x = constant(64, 1, [[127] * 128] * 2)
    add = jax.jit(lambda acc: mx_matmul_add(acc, x, x, implementation=backend), donate_argnums=0)
    acc = jnp.ones((128, 128))
    address = acc.unsafe_buffer_pointer()
    total = add(acc)
    assert acc.is_deleted() and total.unsafe_buffer_pointer() == address
    assert (np.asarray(total) == 65).all()


@pytest.mark.parametrize(("k", "m"), [(0, 2), (40, 0)])
def test_empty_arrays(k, m):
    acc = np.ones((m, 3), "f4")
    assert_close(mx_matmul_add(acc, *(mx_quantize(np.ones((k, n))) for n in (m, 3))), acc)


def test_only_the_accumulator_has_a_gradient():
    x, acc = constant(32, 1, [127]), np.ones((1, 1), "f4")
    assert jax.grad(lambda acc: mx_matmul_add(acc, x, x).sum())(acc) == 1
    with pytest.raises(NotImplementedError, match="no gradient"):
        jax.grad(lambda e: mx_matmul_add(acc, MXArray(e, x.scales), x).sum())(x.elements)


def test_refusals():
    x = constant(64, 1, [[127] * 2] * 2)
    good = {"acc": np.zeros((2, 2), "f4"), "lhs": x, "rhs": x}
    for name, value in [
        ("acc", np.zeros((2, 2), jnp.bfloat16)),
        ("acc", np.zeros((2, 3), "f4")),
        ("lhs", x.elements),
        ("lhs", MXArray(x.elements.astype("f2"), x.scales)),
        ("lhs", MXArray(x.elements, x.scales[:1])),
        ("lhs", MXArray(x.elements, x.scales.astype("f4"))),
        ("lhs", mx_quantize(np.ones((64, 2)), axis=1)),
        ("rhs", constant(32, 1, [127] * 2)),
    ]:
        with refused(name):
            mx_matmul_add(**good | {name: value})
    for name in good:
        with refused(name, 161001):
            mx_matmul_add(**good | {name: None})
