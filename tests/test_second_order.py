"""Forward mode over a gradient is right or raises; it is never a silent zero."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaclnn import attention_to_ffn, grouped_matmul, varlen_attention
from jaxaclnn.core import compat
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


def test_attention(rng):
    def dense(x):
        return jax.nn.softmax(x[:, 0] @ x[:, 0].T / 2) @ x[:, 0]

    x, step = rng.standard_normal((2, 5, 1, 4), "f4")
    with jax.default_matmul_precision("highest"):
        want = hessian_times(dense, x, step)
    assert_close(hessian_times(lambda x: varlen_attention(x, x, x, [0, 5]), x, step), want)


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
