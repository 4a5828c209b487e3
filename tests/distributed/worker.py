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

import jax
import numpy as np
from jax import P

import jaxaclnn
from tests import compat
from tests.attention import oracle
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


def only_loopback(mesh):
    """Last, so that it sees the sockets that the other checks opened."""
    hosts = []
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # not a socket
            opened = socket.socket(fileno=descriptor)
            if opened.family in (socket.AF_INET, socket.AF_INET6):
                hosts.append(opened.getsockname()[0].removeprefix("::ffff:"))
            opened.detach()
    assert len(hosts) > 1 and all(ipaddress.ip_address(host).is_loopback for host in hosts), hosts


CHECKS = (expert_layer, ring_attention, only_loopback)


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
    for check in CHECKS:
        check(mesh)
        print(f"passed {check.__name__}", flush=True)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main()
