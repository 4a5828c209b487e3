"""The FFN-to-attention exchange on 8 devices: 128 tokens a rank, top 8, H 2048, bfloat16."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import jaxaclnn
from benchmarks import timing
from benchmarks.peers import Ask

DEVICES, ATTENTION = 8, 4
SLOTS, WIDTH = 128 * 8, 2048


def ours(x: Any, ranks: Any, slots: Any) -> jax.Array:
    options = {"axis_name": "ranks", "window_shape": SLOTS, "num_attention_ranks": ATTENTION}
    return jaxaclnn.ffn_to_attention(x, ranks, slots, **options).data


def padded_all_to_all(x: Any, ranks: Any, slots: Any) -> jax.Array:
    """The usual lossless way: a whole window for every peer, moved as 16-bit integers."""
    bits = x.view(jnp.uint16)
    buckets = jnp.zeros((DEVICES, SLOTS, WIDTH), bits.dtype)
    buckets = buckets.at[ranks, slots].set(bits, mode="drop", wrap_negative_indices=False)
    return lax.all_to_all(buckets, "ranks", 0, 0).max(0).view(x.dtype)


def main(ask: Ask | None) -> None:
    if jax.device_count() < DEVICES:
        timing.heading(f"The exchange needs {DEVICES} devices: not measured")
        return
    kind = "simulated" if jax.default_backend() == "cpu" else "real"
    timing.heading(f"FFN-to-attention against a padded all_to_all, 4 + 4 {kind} devices")
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:DEVICES]), ("ranks",))
    rows = ATTENTION * SLOTS
    ranks, slots = np.full((2, DEVICES, rows), -1, np.int32)
    holder = np.random.default_rng(0).integers(ATTENTION, DEVICES, rows)
    for rank in range(ATTENTION, DEVICES):
        (held,) = np.nonzero(holder == rank)
        ranks[rank, : len(held)], slots[rank, : len(held)] = np.divmod(held, SLOTS)
    x = jax.random.normal(jax.random.key(0), (DEVICES * rows, WIDTH), jnp.bfloat16)
    arrays = jax.device_put((x, ranks.ravel(), slots.ravel()), jax.NamedSharding(mesh, P("ranks")))

    def sharded(function: Callable[..., Any]) -> Any:
        return jax.jit(
            jax.shard_map(function, mesh=mesh, in_specs=P("ranks"), out_specs=P("ranks"))
        )

    entrants = {"ours": sharded(ours), "peer": sharded(padded_all_to_all)}
    np.testing.assert_array_equal(*(run(*arrays) for run in entrants.values()))
    seconds = timing.race({name: timing.timer(run, *arrays) for name, run in entrants.items()})
    timing.speedup("even routing", seconds["ours"], seconds["peer"])
