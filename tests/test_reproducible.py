"""A call lowers to the same program in every process, which a job's hosts rely on."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import P

import jaxaclnn


def loss(x, slopes, sinks, weight, up, down):
    terms = {"is_causal": True, "alibi_slopes": slopes, "sinks": sinks}

    @jax.shard_map(in_specs=(P("a"), P(), P()), out_specs=P("a"))
    def ring(x, alibi_slopes, sinks):
        learned = {"alibi_slopes": alibi_slopes, "sinks": sinks}
        return jaxaclnn.ring_attention(x, x, x, [0, 8], axis_name="a", **terms | learned)

    x = jax.reshard(ring(jax.reshard(x, P("a")), slopes, sinks), P(None, ("a", "b")))
    rows = jax.reshard(jaxaclnn.varlen_attention(x, x, x, [0, 8], **terms), P("a"))[:, 0]
    rows, ids = jaxaclnn.mx_linear(rows, weight), jnp.zeros((8, 1), jnp.int32)
    up, down = jax.reshard((up, down), P("b"))
    return jaxaclnn.expert_layer(rows, ids, jnp.ones((8, 1)), up, down).sum()


@pytest.mark.extended
def test_the_hash_seed_changes_no_program():
    def digest(seed):
        return subprocess.check_output(
            [sys.executable, "-m", "tests.test_reproducible"],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"PYTHONHASHSEED": seed, "JAX_PLATFORMS": "cpu"},
            timeout=300,
        )

    assert len(set(map(digest, "012"))) == 1


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    os.environ["JAXACLNN_DISABLE"] = "cpu"
    shapes = (8, 4, 8), (4,), (4,), (8, 8), (2, 8, 16), (2, 8, 8)
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"))):
        program = jax.jit(jax.grad(loss, range(6))).lower(*arrays).as_text()
    print(hashlib.sha256(program.encode()).hexdigest())
