"""A second derivative is right or raises; it is never a silent zero."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaclnn import attention_to_ffn, expert_layer, grouped_matmul, mx_linear, varlen_attention
from jaxaclnn.core import compat
from tests.attention.harness import BACKENDS, traits
from tests.backends import each, is_pallas
from tests.support import assert_close, f64, mesh


def hessian_times(function, x, step):
    gradient = jax.grad(lambda x: (function(x).astype("f4") ** 2).sum() / 2)
    return jax.jit(lambda x, step: jax.jvp(gradient, [x], [step])[1])(x, step)


@pytest.mark.parametrize(("dtype", "implementation"), [("float32", None), ("bfloat16", "xla")])
def test_the_grouped_matmul(dtype, implementation, rng, monkeypatch):
    monkeypatch.setattr(compat, "SLICES_BFLOAT16", False)  # so that it is sliced as bits
    shapes = (5, 4), (2, 4, 6), (5, 4)
    x, w, step = (rng.integers(-2, 3, shape).astype(jnp.dtype(dtype)) for shape in shapes)
    got = hessian_times(
        lambda x: grouped_matmul(x, w, [2, 3], implementation=implementation), x, step
    )
    own = f64(w)[[0, 0, 1, 1, 1]]
    assert_close(got, np.einsum("mk,mkn,mjn->mj", f64(step), own, own))


UP, DOWN = (np.random.default_rng(0).standard_normal((1, *x), "f4") for x in ((4, 6), (3, 4)))
# Each of ours on [5, 4], and the plain formula.
PAIRS = {
    "attention": (
        lambda x: varlen_attention(*[x[:, None]] * 3, [0, 5])[:, 0],
        lambda x: jax.nn.softmax(x @ x.T / 2) @ x,
    ),
    "expert_layer": (
        lambda x: expert_layer(x, [[0]] * 5, x[:, :1], UP, DOWN),
        lambda x: x[:, :1] * ((jax.nn.silu(x @ UP[0, :, :3]) * (x @ UP[0, :, 3:])) @ DOWN[0]),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_the_hessian(name, rng):
    x = rng.standard_normal((5, 4), "f4")
    with jax.default_matmul_precision("highest"):
        got, want = (jax.jit(jax.hessian(lambda x, f=f: (f(x) ** 2).sum()))(x) for f in PAIRS[name])
    assert_close(got, want)


@pytest.mark.parametrize(
    "function", [*(x for x, _ in PAIRS.values()), lambda x: mx_linear(x, UP[0])]
)
def test_reverse_mode_twice_names_the_cause(function):
    gradient = jax.grad(lambda x: (function(x) ** 2).sum())
    with pytest.raises(NotImplementedError, match=r"derivative of (its|their) gradient"):
        jax.eval_shape(jax.grad(lambda x: gradient(x).sum()), np.ones((5, 4), "f4"))


def test_a_call_that_a_mesh_splits_raises():
    x = jax.device_put(np.ones((4, 2, 4), "f4"), jax.NamedSharding(mesh(heads=2), jax.P()))
    with pytest.raises(NotImplementedError, match=r"inside jax\.shard_map"):
        hessian_times(lambda x: varlen_attention(x, x, x, [0, 4]), x, x)


@each(BACKENDS, is_pallas)
@pytest.mark.sampled
def test_a_named_pallas_kernel_raises(backend):
    x = np.ones((4, 1, 8), traits(backend).dtype)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        hessian_times(lambda x: varlen_attention(x, x, x, [0, 4], implementation=backend), x, x)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it names the CPU's kernels")
def test_a_named_kernel_raises():
    x, w = np.ones((2, 4), "f4"), np.ones((1, 4, 4), "f4")
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        hessian_times(lambda x: grouped_matmul(x, w, [2], implementation="cpu"), x, x)


def test_the_exchange_raises():
    @jax.shard_map(mesh=mesh(ranks=2), in_specs=jax.P("ranks"), out_specs=jax.P("ranks"))
    def send(x):
        return attention_to_ffn(x, [[0], [1]], axis_name="ranks", num_experts=2).rows

    x = np.ones((4, 3), "f4")
    with pytest.raises(NotImplementedError, match="no derivative of its gradient"):
        hessian_times(send, x, x)
