"""Gradients through `vmap`, of an argument that all examples share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxaclnn
from tests.attention import oracle
from tests.support import assert_close, f64, mesh, scratch_bytes


def experts(x, up):
    ids = np.arange(len(x))[:, None] % 2
    return jaxaclnn.expert_layer(x, ids, np.ones(ids.shape, "f4"), up, up[:, : x.shape[1] // 2])


def biased(x, bias):
    return jaxaclnn.varlen_attention(*[x[:, None]] * 3, [0, len(x)], bias=bias[None, None])


CALLS = {
    "experts": (experts, lambda n: (2, n, n)),
    "mx_linear": (jaxaclnn.mx_linear, lambda n: (n, n)),
    "bias": (biased, lambda n: (n, n)),
}


def gradient(function):
    def total(shared, xs):
        return jax.vmap(function, (0, None))(xs, shared).astype(jnp.float32).sum()

    return jax.grad(total)


@pytest.mark.optimized
@pytest.mark.parametrize("name", CALLS)
def test_memory_does_not_grow_with_the_examples(name):
    function, shape = CALLS[name]
    shared = jax.ShapeDtypeStruct(shape(1024), jnp.float32)
    xs = jax.ShapeDtypeStruct((64, 8, 1024), jnp.float32)
    assert scratch_bytes(gradient(function), shared, xs) < 64 * 4 * shared.size / 4


@pytest.mark.parametrize("name", CALLS)
def test_it_is_the_sum_of_each_examples(name, rng):
    function, shape = CALLS[name]
    shared, xs = rng.standard_normal(shape(8), "f4"), rng.standard_normal((2, 3, 5, 8), "f4")
    each = jax.jit(jax.grad(lambda shared, x: function(x, shared).sum()))
    want = np.stack([f64(each(shared, x)) for x in xs.reshape(6, 5, 8)])
    assert_close(jax.jit(gradient(jax.vmap(function, (0, None))))(shared, xs), want.sum(0))
    assert_close(jax.vmap(each, (None, 0))(shared, xs[0]), want[:3])


@pytest.mark.optimized
def test_a_narrow_gradient_is_summed_in_float32():
    """In bfloat16 a running sum of ones would stop at 256."""
    weights, xs = jnp.ones((1, 1, 1), jnp.bfloat16), jnp.ones((1024, 1, 1), jnp.bfloat16)
    assert gradient(lambda x, w: jaxaclnn.grouped_matmul(x, w, [1]))(weights, xs).item() == 1024


def test_rows_that_are_split_over_devices(rng):
    xs, weight = rng.standard_normal((3, 64, 8), "f4"), rng.standard_normal((8, 8), "f4")
    split = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P(None, "rows"))
    linear = jax.jit(jax.vmap(jaxaclnn.mx_linear, (0, None)))
    assert_close(linear(jax.device_put(xs, split), weight), linear(xs, weight))


def on_a_ring(queries, keys):
    def attend(q, k):
        return jaxaclnn.ring_attention(
            q, k, k, [0, 2 * len(q)], [0, 2 * len(k)], axis_name="tokens"
        )

    specs = {
        "in_specs": (jax.P(None, "tokens"), jax.P("tokens")),
        "out_specs": jax.P(None, "tokens"),
    }
    return jax.shard_map(jax.vmap(attend, (0, None)), mesh=mesh(tokens=2), **specs)(queries, keys)


def test_keys_that_the_examples_of_a_ring_share(rng):
    d_keys = jax.grad(lambda queries, keys: on_a_ring(queries, keys).sum(), 1)
    queries, keys = (jax.ShapeDtypeStruct(x, "f4") for x in [(128, 4, 1, 64), (4096, 1, 64)])
    assert scratch_bytes(d_keys, queries, keys) < 128 * 4 * keys.size / 8

    queries, keys = rng.standard_normal((3, 4, 1, 8), "f4"), rng.standard_normal((6, 1, 8), "f4")
    each = [oracle.native(q, keys, keys, np.ones_like(q), [0, 4], [0, 6]) for q in queries]
    assert_close(jax.jit(d_keys)(queries, keys), sum(x.dk + x.dv for x in each))
