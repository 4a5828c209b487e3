"""A kernel for the MX matmul that is quick to try, and does as it is told.

As a program, with "main" or "thread" for where it traces, it prints the back end that a call gets.
Its kernel says "at work" when it is being compiled, and then waits for a line of input.
"""

import dataclasses
import signal
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest

import jaxaclnn
from jaxaclnn.dispatch import Backend, TileSize
from jaxaclnn.mx import backends, reference
from jaxaclnn.mx.problem import FIELDS
from tests.dispatch import trials


def install(patch, alter=lambda problem, out: out, **hardware):
    """`alter` gives the kernel's result from the right one."""
    toy = Backend(
        "toy",
        lambda: lambda problem, tiles: alter(problem, reference.forward(problem, tiles)),
        FIELDS,
        dataclasses.replace(trials.THIS_CPU, **{"compiles_each_shape": False} | hardware),
        tile_size=lambda _: TileSize(4, 4, 32),
    )
    others = tuple(x for x in backends.FORWARD.backends if x.name != "cpu")  # so that XLA is next
    patch.setattr(backends, "FORWARD", dataclasses.replace(backends.FORWARD, backends=others))
    trials.put_first(patch, backends, "FORWARD", toy)


def call(acc=None, *, k=40, dtype=jnp.float8_e4m3fn, implementation=None):
    """Adds `k` to each entry."""
    x = jaxaclnn.MXArray(np.ones((k, 3), dtype), np.full((-(-k // 32), 3), 127, "u1"))
    acc = np.zeros((3, 3), "f4") if acc is None else acc
    return jaxaclnn.mx_matmul_add(acc, x, x, implementation=implementation)


def chosen(**options):
    (choice,) = jaxaclnn.explain(lambda: call(**options))
    return choice


def _waiting(problem, out):
    if threading.current_thread().name == "jaxaclnn":  # in a trial, and not in the call
        print("at work", flush=True)
        sys.stdin.readline()
    return out


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    install(pytest.MonkeyPatch(), _waiting)
    print("ready", flush=True)
    if sys.argv[1] == "main":
        print(chosen().backend)
    else:
        (thread := threading.Thread(target=chosen, daemon=True)).start()
        thread.join()
