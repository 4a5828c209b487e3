"""One small call for each handler, and a way to fail it at every step.

As a program, with the directories of the stand-in and of the cache, it does so for all of them.
"""

import functools
import itertools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxaclnn
from tests.ascend.harness import watched


def attention(x, implementation="ascend"):
    """Both passes, in two calls of CANN each, with slices of every table."""
    options = {"mask": np.ones((2, 1, 4, 4), bool), "alibi_slopes": np.ones((2, 1), "f4")}

    def attend(x):
        return jaxaclnn.varlen_attention(
            x, x, x, [0, 2, 5], implementation=implementation, **options
        )

    out, pull_back = jax.vjp(attend, x)
    return out, pull_back(x)


def grouped_matmul(x, implementation="ascend", n=72):
    weights = jnp.full((2, x.shape[1], n // 8), 0x11111111), jnp.ones((2, 1, n))
    return jaxaclnn.grouped_matmul(
        x, jaxaclnn.Int4Weights(*weights), [1, 2], implementation=implementation
    )


def mx_matmul(acc, implementation="ascend"):
    x = jaxaclnn.MXArray(np.ones((70, 3), jnp.float8_e4m3fn), np.full((3, 3), 127, "u1"))
    return jaxaclnn.mx_matmul_add(acc, x, x, implementation=implementation)


PROGRAMS = {
    "attention": (attention, np.linspace(0, 1, 12, dtype="f4").reshape(6, 1, 2)),
    "grouped_matmul": (grouped_matmul, np.ones((4, 192), "i1")),
    "mx_matmul": (mx_matmul, np.ones((3, 3), "f4")),
}


def errors_of_each_step(standin, name):
    """Fails the first call into CANN, then the second, and so on until the program gets through."""
    function, x = PROGRAMS[name]
    run = functools.partial(jax.jit(function).lower(x).compile(), x)
    clean, errors = jax.device_get(run()), []
    for step in itertools.count(1):
        standin.fail_at(step)
        try:
            got = jax.device_get(run())
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            errors.append(str(error))
            assert not standin.faults(), error
        else:
            standin.fail_at(0)
            jax.tree.map(np.testing.assert_array_equal, got, clean)
            return errors


if __name__ == "__main__":
    with watched(*map(Path, sys.argv[1:])) as standin:
        for name in PROGRAMS:
            print(name, len(errors_of_each_step(standin, name)), flush=True)
        # A planted overrun: the probe copies out more than it took in.
        overrun = jax.ffi.ffi_call("jaxaclnn_probe", jax.ShapeDtypeStruct((64,), "i4"))
        overrun(jnp.zeros(1, "i4"), name="aclnnQuantBatchMatmulInplaceAdd").block_until_ready()
