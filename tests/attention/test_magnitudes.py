"""Attention at the ends of each type's range."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxaclnn import aclnn
from jaxaclnn.attention import backends
from tests.attention import oracle
from tests.attention.harness import BACKENDS, each_backend, expected, run, traits
from tests.attention.test_ring import on_ring, zeros_for
from tests.backends import each, examples
from tests.support import assert_trees_close, f64

pytestmark = pytest.mark.optimized

OPTIONS = {
    "plain": {},
    "sinks": {"sinks": np.float32([-1e38])},  # they change how the kernels round, and no weight
    "alibi": {"alibi_slopes": np.float32([0.3])},
    "wide_cap": {"logit_softcap": 3e30},
}


def native(backend, *arrays, **options):
    out, _, _, _, dv = run(backend, *arrays, **options)
    return out, dv


def vendors(backend, q, k, v, dy, offsets):
    """The statistics leave the library between the passes."""
    options = {"actual_seq_qlen": offsets[1:], "actual_seq_kvlen": offsets[1:]}
    options |= {"scale_value": 0.09, "implementation": backend}
    top, total, _, out = aclnn.flash_attention_varlen_score_v2(q, k, v, **options)
    options |= {"softmax_max": top, "softmax_sum": total, "attention_in": out}
    return out, aclnn.flash_attention_unpadding_score_grad_v2(q, k, v, dy, **options).dv


def ring(backend, q, k, v, dy, offsets):
    """The statistics of several calls are merged."""
    step = on_ring(2, implementation=backend)
    out, _, _, _, dv, _ = step(q, k, v, dy, zeros_for(q), (np.asarray(offsets),), {})
    return out, dv


def assert_same_weights(backend, q, k, offsets, call=native, **options):
    """One-hot values and cotangents make the output and `dv` sums of the two passes' weights."""
    width = min(len(q), 128)
    one_hot = np.eye(width, dtype=q.dtype)[np.arange(len(q)) % width, None]
    out, dv = call(backend, q, k, one_hot, one_hot, offsets, **options)
    forward, backward = (f64(x).reshape(-1, width, width).sum(0) for x in (out, dv))
    kind = jnp.finfo(q.dtype)
    rounding = max(2 * float(kind.eps), 1e-5)
    np.testing.assert_allclose(f64(out).sum(-1), 1, rounding)
    np.testing.assert_allclose(backward.T, forward, rounding, max(float(kind.tiny), 1e-30))


def with_ties(exponent, seed, dtype):
    """A query and keys that come in equal pairs, so that weights are not just 0 and 1."""
    rng = np.random.default_rng(seed)
    q, k = (2.0**exponent * rng.standard_normal((2, 32, 1, 128))).astype(jnp.dtype(dtype))
    k[1::2] = k[::2]
    return q, k


@pytest.mark.costly
@each_backend
@pytest.mark.parametrize(
    "name", [pytest.param("plain", marks=pytest.mark.sampled), *[*OPTIONS][1:]]
)
@examples(exponent=st.integers(0, 56), seed=st.integers(0, 999), narrow=st.booleans())
def test_the_backward_pass_has_the_forwards_weights(backend, name, exponent, seed, narrow):
    if name == "wide_cap" and backend == "ascend":
        name = "plain"
    is_narrow = narrow or traits(backend).dtype != "float32"
    q, k = with_ties(exponent, seed, "bfloat16" if is_narrow else "float32")
    assert_same_weights(backend, q, k, [0, 1, 9, 32], **OPTIONS[name])


@each(BACKENDS, lambda backend: traits(backend).tables and backend != "ascend")
@examples(exponent=st.integers(0, 56), seed=st.integers(0, 999))
def test_likewise_with_a_large_bias(backend, exponent, seed):
    bias = np.float32(4.0**exponent * np.random.default_rng(seed).standard_normal((1, 1, 32, 1)))
    assert_same_weights(backend, *with_ties(exponent, seed, "float32"), [0, 1, 9, 32], bias=bias)


@pytest.mark.costly
@each_backend
@pytest.mark.parametrize(
    "options",
    [
        {},
        OPTIONS["sinks"],
        {"call": vendors},
        pytest.param({"call": ring}, marks=pytest.mark.beyond_ascend("pieces of a ring")),
    ],
    ids=["plain", "sinks", "vendors", "ring"],
)
@pytest.mark.parametrize("common", [2**7, 2**12, 2**16])
def test_likewise_where_large_logits_are_a_few_steps_apart(backend, options, common, rng):
    """Each dot product is exact, and one long sequence gives kernels tiles that need no mask."""
    q, k = np.zeros((2, 256, 1, 128), jnp.dtype("bfloat16"))
    q[:, 0, 0], k[:, 0, 0] = common * rng.integers(128, 256, 256) / 128, common
    q[:, 0, 1], k[:, 0, 1] = max(common**2 / 2**22, 1), rng.integers(-8, 8, 256)
    arrays = (x.astype("f4") if traits(backend).dtype == "float32" else x for x in (q, k))
    assert_same_weights(backend, *arrays, [0, 256], **options)


@each_backend
@examples(
    exponents=st.lists(st.integers(-35, 35), min_size=3, max_size=3), seed=st.integers(0, 999)
)
def test_operands_and_cotangents_of_extreme_sizes(backend, exponents, seed):
    """The query's size is the inverse of the key's, so the logits are ordinary."""
    key, value, cotangent = 2.0 ** np.array(exponents)
    drawn = oracle.draw(np.random.default_rng(seed), [9, 14])
    for dtype in {traits(backend).dtype, "bfloat16"} - {"float16"}:
        sizes = zip(drawn, (1 / key, key, value, cotangent), strict=True)
        call = *((size * x).astype(jnp.dtype(dtype)) for x, size in sizes), [0, 9, 23]
        assert_trees_close(
            run(backend, *call, is_causal=True), expected(oracle.native(*call, is_causal=True))
        )


@each(BACKENDS, lambda backend: "float16" in traits(backend).low_types and backend != "ascend")
def test_logits_gradients_that_float16_cannot_hold(backend, rng):
    """One sequence's are too large and the other's too small. CANN's operator narrows them."""
    q, k, v, dy = oracle.draw(rng, [5, 5])
    key, value = np.repeat([[2.0**-10, 2.0**12], [2.0**10, 2.0**-11]], 5, 1)[..., None, None]
    arrays = [np.float16(x) for x in (q * np.minimum(key, 1 / key), key * k, value * v, value * dy)]
    exact, got = oracle.native(*arrays, [0, 5, 10]), run(backend, *arrays, [0, 5, 10])[2:]
    for own in (slice(5), slice(5, 10)):
        for actual, want in zip(got, (exact.dq, exact.dk, exact.dv), strict=True):
            limit = 3e-3 * np.abs(want[own]).max() + 2.0**-25
            assert np.abs(f64(actual[own]) - want[own]).max() <= limit


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it rules out the CPU's kernels")
@pytest.mark.parametrize("refused", ["FORWARD", "BACKWARD"])
def test_likewise_where_only_one_pass_can_have_the_kernel(refused, monkeypatch):
    registry = getattr(backends, refused)
    others = tuple(backend for backend in registry.backends if backend.name != "cpu")
    monkeypatch.setattr(backends, refused, dataclasses.replace(registry, backends=others))
    jax.clear_caches()
    q, k = with_ties(20, 0, "float32")
    try:
        assert_same_weights(None, q, k, [0, 1, 9, 32])
    finally:
        jax.clear_caches()
