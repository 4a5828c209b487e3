"""One of two processes that `jax.distributed` joins on loopback; each has two CPU devices.

    python -m tests.distributed.worker PORT PROCESS_ID

Both run every function in `CHECKS`, which gets the mesh of all four devices and raises on a fault.
"""

import contextlib
import functools
import ipaddress
import os
import socket
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax import P
from jax.experimental import multihost_utils

import jaxaclnn
from jaxaclnn.dispatch.trials import hosts, verdicts, yardstick
from tests import compat
from tests.attention import oracle
from tests.dispatch import trials
from tests.support import assert_close

PROCESSES, DEVICES_EACH, AXIS = 2, 2, "ranks"
LOOPBACK = "127.0.0.1"


def spread(mesh, array, spec):
    """A global array, from a NumPy one that every process holds whole."""
    sharding = jax.NamedSharding(mesh, spec)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def assert_local_parts_close(got, want, tolerance=1e-5):
    """Compares the shards that this process holds with the same parts of a NumPy array."""
    assert not got.is_fully_addressable and len(got.addressable_shards) == DEVICES_EACH
    for shard in got.addressable_shards:
        assert_close(shard.data, want[shard.index], tolerance)


def expert_layer(mesh):
    """Attention in the first process and experts in the second, over several passes."""
    rng = np.random.default_rng(0)
    shapes = (24, 8), (24, 2), (8, 8, 8), (8, 4, 8), (24, 8)
    x, weights, up, down, d_out = (rng.standard_normal(shape, "f4") / 2 for shape in shapes)
    ids = rng.integers(-1, 4, (24, 2), "i4")
    x[12:] = up[:4] = down[:4] = np.nan  # the tokens of FFN ranks, the experts of attention ranks

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P(AXIS), out_specs=P(AXIS))
    def step(x, ids, weights, up, down, d_out):
        options = {"axis_name": AXIS, "num_experts": 4, "num_attention_ranks": 2, "capacity": 2}
        options["implementation"] = jaxaclnn.GroupedMatmulTiles(rows=(4,))
        layer = functools.partial(jaxaclnn.disaggregated_expert_layer, **options)
        out, pull_back = jax.vjp(lambda down: layer(x, ids, weights, up, down), down)
        return out, *pull_back(d_out)

    out, d_down = np.zeros(x.shape), np.zeros(down.shape)
    for (t, choice), expert in np.ndenumerate(ids[:12]):
        if expert >= 0:
            gate, linear = np.split(x[t].astype("f8") @ up[4 + expert], 2)
            hidden = weights[t, choice] * gate / (1 + np.exp(-gate)) * linear
            out[t] += hidden @ down[4 + expert]
            d_down[4 + expert] += np.outer(hidden, d_out[t])
    got = step(*(spread(mesh, array, P(AXIS)) for array in (x, ids, weights, up, down, d_out)))
    for result, want in zip(got, (out, d_down), strict=True):
        assert_local_parts_close(result, want)


def ring_attention(mesh):
    """The second sequence spans both processes."""
    *arrays, _ = call = (*oracle.draw(np.random.default_rng(0), [5, 17], rows=(24, 24)), [0, 5, 22])

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P(AXIS), out_specs=P(AXIS))
    def step(q, k, v, dy):
        options = {"axis_name": AXIS, "implementation": jaxaclnn.AttentionTiles(((4, 4),))}
        attend = functools.partial(jaxaclnn.ring_attention, is_causal=True, **options)
        out, pull_back = jax.vjp(lambda *qkv: attend(*qkv, call[4]), q, k, v)
        return out, *pull_back(dy)

    got = step(*(spread(mesh, array, P(AXIS)) for array in arrays))
    want = oracle.native(*call, is_causal=True)
    for result, exact in zip(got, (want.out, want.dq, want.dk, want.dv), strict=True):
        assert_local_parts_close(result, exact)


def agreed_back_end(mesh, width, *, automatic=False):
    """Whether attention has its kernel in the program, which both processes must have built."""
    x = np.random.default_rng(0).standard_normal((8, 4, width), "f4")
    heads = P(None, AXIS)

    def attend(x):
        return jaxaclnn.varlen_attention(x, x, x, [0, 3, 8])

    function = (
        attend if automatic else jax.shard_map(attend, mesh=mesh, in_specs=heads, out_specs=heads)
    )
    program = jax.jit(function).lower(spread(mesh, x, heads)).compile()
    assert_local_parts_close(
        program(spread(mesh, x, heads)), oracle.native(x, x, x, x, [0, 3, 8]).out
    )
    calls = np.int32(program.as_text().count("jaxaclnn_cpu"))
    multihost_utils.assert_equal(calls, "the processes built different programs")
    return "cpu" if calls else "xla"


@contextlib.contextmanager
def only_in_process(number):
    """Gives a way to patch things, which does nothing in the other process."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as heard:
        trials.forget(patch)
        yield (patch if jax.process_index() == number else mock.Mock()), heard


def a_kernel_that_passes_everywhere_is_taken(mesh):
    assert agreed_back_end(mesh, 8) == "cpu"


def a_kernel_that_fails_on_one_host_is_taken_on_none(mesh):
    """Also where XLA's partitioner has each device's share traced."""
    for width, automatic in (9, False), (10, True):
        with only_in_process(1) as (patch, heard):
            patch.setattr(yardstick, "difference", lambda *_: "a planted fault")
            assert agreed_back_end(mesh, width, automatic=automatic) == "xla"
        (message,) = (str(x.message) for x in heard if "jaxaclnn" in str(x.message))
        assert "a planted fault" in message
        assert ("in process 1" in message) == (jax.process_index() == 0)


def so_is_one_that_a_host_lacks(mesh):
    with only_in_process(0) as (patch, _):
        patch.setenv("JAXACLNN_DISABLE", "cpu")
        assert agreed_back_end(mesh, 11) == "xla"


def a_host_that_comes_too_late_follows_the_other(mesh):
    x = jax.ShapeDtypeStruct((8, 1, 8), "f4")
    attend = jax.shard_map(
        lambda x: jaxaclnn.varlen_attention(x, x, x, [0, 8], is_causal=True),
        mesh=mesh,
        in_specs=P(),
        out_specs=P(),
    )
    with only_in_process(0) as (patch, heard):
        patch.setattr(hosts, "PATIENCE_SECONDS", 0.2)
        for turn in range(PROCESSES):
            if turn == jax.process_index():
                assert "jaxaclnn_cpu" not in jax.jit(attend).lower(x).as_text()
                patch.setattr(hosts, "PATIENCE_SECONDS", 9999)  # nobody is waited for twice
                assert (
                    "jaxaclnn_cpu" not in jax.jit(attend).lower(x.update(shape=(9, 1, 8))).as_text()
                )
            multihost_utils.sync_global_devices(f"turn {turn}")
    assert "process 1 did not trace the call" in str(heard[-1].message)


def a_hosts_own_program_waits_for_nobody(mesh):
    x = np.ones((9, 2, 8), "f4")

    def attend(x):
        return jaxaclnn.varlen_attention(x, x, x, [0, 9])

    split = jax.shard_map(attend, in_specs=P(None, AXIS), out_specs=P(None, AXIS))
    if jax.process_index() == 0:
        assert "jaxaclnn_cpu" in jax.jit(attend).lower(x).as_text()
        with jax.set_mesh(jax.sharding.Mesh(jax.local_devices(), (AXIS,))):
            assert "jaxaclnn_cpu" in jax.jit(split).lower(x).as_text()
        with jax.set_mesh(mesh):
            assert (
                jaxaclnn.explain(attend, jax.ShapeDtypeStruct(x.shape, x.dtype))[0].backend == "cpu"
            )


def only_loopback(mesh):
    """Last, so that it sees the sockets that the other checks opened."""
    bound = []
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # not a socket
            opened = socket.socket(fileno=descriptor)
            if opened.family in (socket.AF_INET, socket.AF_INET6):
                bound.append(opened.getsockname()[0].removeprefix("::ffff:"))
            opened.detach()
    assert len(bound) > 1 and all(ipaddress.ip_address(host).is_loopback for host in bound), bound


CHECKS = (
    expert_layer,
    ring_attention,
    a_kernel_that_passes_everywhere_is_taken,
    a_kernel_that_fails_on_one_host_is_taken_on_none,
    so_is_one_that_a_host_lacks,
    a_hosts_own_program_waits_for_nobody,
    a_host_that_comes_too_late_follows_the_other,
    only_loopback,
)


def join(port, process_id):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES_EACH)
    jax.config.update("jax_disable_most_optimizations", True)  # the run is all compile time
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    compat.bind_gloo_to(LOOPBACK)
    address = f"{LOOPBACK}:{port}"
    jax.distributed.initialize(
        address,
        PROCESSES,
        process_id,
        coordinator_bind_address=address,  # or it would listen on every interface
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )


def main():
    join(*map(int, sys.argv[1:]))
    mesh = jax.sharding.Mesh(jax.devices(), (AXIS,))
    with tempfile.TemporaryDirectory() as own:  # as on hosts that share no disk
        verdicts.cache_directory = lambda: Path(own)
        for check in CHECKS:
            check(mesh)
            print(f"passed {check.__name__}", flush=True)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main()
