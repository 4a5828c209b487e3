"""`mx_matmul_add` on every back end, against NumPy float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st

from jaxaclnn import MXArray, mx_matmul_add, mx_quantize
from jaxaclnn.mx.problem import Problem
from jaxaclnn.mx.xla import passes
from tests.backends import assert_transforms_on, examples
from tests.mx import oracle
from tests.mx.harness import each_backend, each_backend_and_transformation, traits
from tests.mx.oracle import E4M3, E5M2, assert_product
from tests.support import assert_close, assert_same_bits, refused


def constant(k, value, codes, dtype=E4M3):
    codes = np.array(codes, "u1").reshape(-(-k // 32), -1)
    return MXArray(np.full((k, codes.shape[1]), value, dtype), codes)


@pytest.mark.optimized
@each_backend
@pytest.mark.parametrize(
    ("k", "types"), [(16, (E4M3, E4M3)), (70, (E4M3, E5M2)), (96, (E5M2, E5M2))]
)
@examples(
    centres=st.lists(st.integers(0, 254), min_size=3, max_size=3),
    size=st.integers(-160, 70),
    seed=st.integers(0, 999),
)
def test_any_scales(backend, k, types, centres, size, seed):
    """Each block's two scales lie anywhere, and multiply to about 2^size."""
    k, m, n = traits(backend).longer(k, 5, 7)
    rng, blocks = np.random.default_rng(seed), -(-k // 32)
    centres = np.resize(centres, (blocks, 1))

    def draw(columns, dtype, centres):
        elements = rng.standard_normal((k, columns)) * 2.0 ** rng.integers(-16, 7, (k, columns))
        codes = np.clip(centres + rng.integers(-3, 4, (blocks, columns)), 0, 254)
        return MXArray(elements.astype(dtype), codes.astype("u1"))

    lhs, rhs = draw(m, types[0], centres), draw(n, types[1], 254 + size - centres)
    acc = np.zeros((m, n), "f4")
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
@pytest.mark.sampled(promises=[6])
def test_known_values(backend, acc, lhs, rhs, want):
    acc = np.full((len(want), 1), acc, "f4")
    np.testing.assert_array_equal(mx_matmul_add(acc, lhs, rhs, implementation=backend)[:, 0], want)
    np.testing.assert_array_equal(mx_matmul_add(acc.T, rhs, lhs, implementation=backend)[0], want)


@each_backend
@pytest.mark.sampled(promises=[2, 3])
def test_zeros_nan_and_an_extreme_block_among_ordinary_ones(backend, rng):
    k, m, n = traits(backend).longer(70, 128, 64)
    a, b = rng.standard_normal((k, m)), rng.standard_normal((k, n))
    a[:32, 2] = b[64:, 0] = 0
    a[32:64], b[32:64] = a[32:64] * 2.0**-125, b[32:64] * 2.0**125
    lhs, rhs = oracle.quantize(a), oracle.quantize(b, E5M2)
    lhs.elements[-1, 1], rhs.elements[3, -2], lhs.scales[0, -1] = np.nan, np.nan, 255
    acc = rng.standard_normal((m, n), "f4")
    got, again = (mx_matmul_add(acc, lhs, rhs, implementation=backend) for _ in range(2))
    assert_product(got, acc, lhs, rhs)
    assert_same_bits(again, got)


@each_backend
@pytest.mark.parametrize("shape", [(1, 1, 1), (33, 1, 300), (600, 275, 3), (512, 256, 256)])
@pytest.mark.sampled(promises=[4, 7])
def test_any_size(backend, shape, rng):
    k, m, n = shape
    lhs, rhs = (oracle.quantize(rng.standard_normal((k, columns))) for columns in (m, n))
    acc = rng.standard_normal((m, n), "f4")
    assert_product(mx_matmul_add(acc, lhs, rhs, implementation=backend), acc, lhs, rhs)


@pytest.mark.optimized
@each_backend
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_element_is_decoded_exactly(backend, dtype):
    every = MXArray(np.arange(256, dtype="u1").view(dtype)[None], np.full((1, 256), 120, "u1"))
    one, want = constant(1, 1, [127]), oracle.values(every)
    got = mx_matmul_add(np.zeros((1, 256), "f4"), one, every, implementation=backend)
    np.testing.assert_array_equal(got, want)
    got = mx_matmul_add(np.zeros((256, 1), "f4"), every, one, implementation=backend)
    np.testing.assert_array_equal(got, want.T)


@pytest.mark.parametrize("bfloat16_units", [False, True])
def test_xla_in_either_type(bfloat16_units, monkeypatch, rng):
    monkeypatch.setattr(passes, "_has_bfloat16_units", lambda chip: bfloat16_units)
    x = rng.standard_normal((1100, 4))
    lhs, rhs = oracle.quantize(x * 100), oracle.quantize(x * 1e-20, E5M2)
    got = passes.forward(jax.tree.map(jnp.asarray, Problem(None, lhs, rhs)), None)
    assert_product(got, np.zeros((4, 4)), lhs, rhs)


def rounding_toward_zero(subscripts, lhs, rhs):
    """A tensor core's sum of positive terms, which it takes 16 at a time."""

    def add(total, terms):
        rounded = total + terms
        return jnp.where(rounded - total > terms, jnp.nextafter(rounded, 0), rounded), None

    terms = (lhs.astype("f4") * rhs.astype("f4")).reshape(-1, 16, 1, 1).sum(1)
    return jax.lax.scan(add, jnp.zeros((1, 1), "f4"), terms)[0]


def test_a_long_sum_of_one_sign_on_a_model_of_tensor_cores(monkeypatch, rng):
    monkeypatch.setattr(passes, "contract", rounding_toward_zero)
    lhs, rhs = (oracle.quantize(rng.random((2**15 + 5, 1)) ** 3) for _ in range(2))
    zeros = np.zeros((1, 1), "f4")
    assert_product(jax.jit(passes.dots_on_tensor_cores)(zeros, lhs, rhs), zeros, lhs, rhs)
    with pytest.raises(AssertionError):  # as one dot
        assert_product(
            jax.jit(passes.dots, static_argnums=0)(True, zeros, lhs, rhs), zeros, lhs, rhs
        )


@each_backend_and_transformation
@pytest.mark.sampled(promises=[1, 5])
def test_transformations(backend, transformation, rng):
    def step(acc, a, b):
        return mx_matmul_add(acc, mx_quantize(a), mx_quantize(b), implementation=backend)

    calls, wanted = [], []
    k, m, n = traits(backend).longer(40, 3, 5)
    for size in (1, 2.0**120):
        acc, a, b = (rng.standard_normal(shape, "f4") for shape in ((m, n), (k, m), (k, n)))
        calls.append((acc, a * size, b / size))
        lhs, rhs = (oracle.values(oracle.quantize(x)) for x in calls[-1][1:])
        wanted.append(acc + lhs.T @ rhs)
    assert_transforms_on(backend, transformation, step, calls, wanted, traits(backend).tolerance)


@pytest.mark.optimized
@each_backend
def test_a_donated_accumulator_is_reused(backend):
    x = constant(64, 1, [[127] * 128] * 2)
    add = jax.jit(lambda acc: mx_matmul_add(acc, x, x, implementation=backend), donate_argnums=0)
    acc = jnp.ones((128, 128))
    address = acc.unsafe_buffer_pointer()
    total = add(acc)
    assert acc.is_deleted() and total.unsafe_buffer_pointer() == address
    assert (np.asarray(total) == 65).all()


@each_backend
@pytest.mark.parametrize(("k", "m"), [(0, 2), (40, 0)])
@pytest.mark.sampled
def test_empty_arrays(backend, k, m):
    acc = np.ones((m, 3), "f4")
    lhs, rhs = (mx_quantize(np.ones((k, n))) for n in (m, 3))
    assert_close(mx_matmul_add(acc, lhs, rhs, implementation=backend), acc)


@each_backend
def test_only_the_accumulator_has_a_gradient(backend):
    x, acc = constant(32, 1, [127]), np.ones((1, 1), "f4")

    def loss(acc, elements):
        total = mx_matmul_add(acc, MXArray(elements, x.scales), x, implementation=backend)
        return (total**2).sum()

    assert jax.grad(loss)(acc, x.elements) == 66
    assert jax.grad(lambda acc: jax.grad(loss)(acc, x.elements).sum())(acc) == 2
    with pytest.raises(NotImplementedError, match="no gradient"):
        jax.grad(loss, 1)(acc, x.elements)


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
    with pytest.raises(ValueError, match="acc: got a reference"):
        mx_matmul_add(jax.new_ref(jnp.zeros((2, 2))), x, x)
    for name in good:
        with refused(name, 161001):
            mx_matmul_add(**good | {name: None})
