"""Faults for attention's stand-in kernels, and a model that meets them.

As a program, it runs that model with the crash planted, and prints how far it is from XLA's.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxaclnn
from jaxaclnn.attention import backends
from jaxaclnn.attention.tpu import backend as tpu
from tests.dispatch import trials
from tests.support import mesh

rng = np.random.default_rng(0)
X, WEIGHTS = rng.standard_normal((24, 1, 8), "f4"), rng.standard_normal((2, 8, 8), "f4") / 3


def compiler_error(run):
    def refused(problem, operands, *rest, **options):
        result = run(problem, operands, *rest, **options)
        return jax.tree.map(lambda x: jax.ffi.ffi_call("no_such_kernel", x)(x), result)

    return refused


def wrong_last_row(run):
    """Zeros, which would be right if that row were padding."""
    return lambda *x, **y: (r := run(*x, **y))._replace(out=r.out.at[-1].set(0))


def wrong_gradient(run):
    return lambda *x, **y: (r := run(*x, **y))._replace(key=r.key * 1.01)


def crash(run):
    def crashing(*arrays, **options):
        result = run(*arrays, **options)
        return jax.pure_callback(lambda _: os.abort(), result, result)

    return crashing


def install(patch, forward=lambda run: run, backward=lambda run: run):
    patch.setenv("JAXACLNN_DISABLE", "cpu")
    trials.put_first(patch, backends, "FORWARD", trials.stand_in(tpu.FORWARD, forward))
    trials.put_first(patch, backends, "BACKWARD", trials.stand_in(tpu.BACKWARD, backward))


def model(implementation=None):
    """The loss and its gradient, under `jit`, `grad`, `scan` and `shard_map`."""

    def layer(x, weight):
        options = {"is_causal": True, "implementation": implementation}
        return x + jaxaclnn.varlen_attention(x, x @ weight, x, [0, 5, 12], **options), None

    @jax.shard_map(mesh=mesh(data=2), in_specs=(P(), P("data")), out_specs=P())
    def loss(weights, x):
        return jax.lax.psum(jnp.square(jax.lax.scan(layer, x, weights)[0]).mean(), "data")

    return jax.jit(jax.value_and_grad(loss))


def distance_from_xla(implementation=None):
    got, wanted = (model(name)(WEIGHTS, X) for name in (implementation, "xla"))
    return max(float(abs(a - b).max() / abs(b).max()) for a, b in zip(got, wanted, strict=True))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    install(pytest.MonkeyPatch(), forward=crash)
    print(distance_from_xla())
