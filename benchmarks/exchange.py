"""The FFN-to-attention exchange on 8 and 16 devices: 128 tokens a rank, top 8, H 2048, bfloat16."""

import functools
import math
import re
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import jaxaclnn
from benchmarks import timing
from benchmarks.peers import Ask

DEVICES = 16
SLOTS, WIDTH = 128 * 8, 2048

_COLLECTIVE = re.compile(
    r"= \(?[a-z]+(\d+)\[([\d,]*)\].*? (collective-permute|all-[a-z-]+?)(?:-start)?(?<!-done)\((.*)"
)


def ours(x: Any, ranks: Any, slots: Any) -> jax.Array:
    options = {"window_shape": SLOTS, "num_attention_ranks": lax.axis_size("ranks") // 2}
    return jaxaclnn.ffn_to_attention(x, ranks, slots, axis_name="ranks", **options).data


def padded_all_to_all(x: Any, ranks: Any, slots: Any) -> jax.Array:
    """The usual lossless way: a whole window for every peer, moved as 16-bit integers."""
    bits = x.view(jnp.uint16)
    buckets = jnp.zeros((lax.axis_size("ranks"), SLOTS, WIDTH), bits.dtype)
    buckets = buckets.at[ranks, slots].set(bits, mode="drop", wrap_negative_indices=False)
    return lax.all_to_all(buckets, "ranks", 0, 0).max(0).view(x.dtype)


def even_routing(world: int) -> tuple[np.ndarray, np.ndarray]:
    """Ranks and slots [world, Y], where each slot's expert is on a random FFN rank."""
    rows = world // 2 * SLOTS
    ranks, slots = np.full((2, world, rows), -1, np.int32)
    holder = np.random.default_rng(0).integers(world // 2, world, rows)
    for rank in range(world // 2, world):
        (held,) = np.nonzero(holder == rank)
        ranks[rank, : len(held)], slots[rank, : len(held)] = np.divmod(held, SLOTS)
    return ranks, slots


def traffic(compiled: Any, world: int) -> tuple[int, list[tuple[int, ...]]]:
    """The bytes that all ranks send in one pass, and the shape of each permute's operand."""
    total, shapes = 0, []
    for bits, sizes, kind, rest in _COLLECTIVE.findall(compiled.as_text()):
        shape = tuple(int(size) for size in sizes.split(",") if size)
        if kind == "collective-permute":
            senders = len(re.findall(r"\{\d+,\d+\}", rest.split("source_target_pairs=")[1]))
            shapes.append(shape)
        elif kind == "all-reduce":
            senders = 2 * (world - 1)  # once round the ring to add, and once to share
        else:
            raise ValueError(f"cannot count the bytes of {kind}")
        total += senders * math.prod(shape) * int(bits) // 8
    return total, shapes


def entrants(world: int) -> tuple[dict[str, Any], tuple[jax.Array, ...]]:
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:world]), ("ranks",))
    sharded: Callable[..., Any] = functools.partial(
        jax.shard_map, mesh=mesh, in_specs=P("ranks"), out_specs=P("ranks")
    )
    ranks, slots = even_routing(world)
    x = np.random.default_rng(0).integers(0, 0x7F80, (ranks.size, WIDTH), np.uint16)  # all finite
    arrays = x.view(jnp.bfloat16), ranks.ravel(), slots.ravel()
    runs = {"ours": jax.jit(sharded(ours)), "peer": jax.jit(sharded(padded_all_to_all))}
    return runs, jax.device_put(arrays, jax.NamedSharding(mesh, P("ranks")))


def compare(world: int) -> None:
    runs, arrays = entrants(world)
    label = f"{world // 2} + {world // 2} ranks"
    np.testing.assert_array_equal(*(np.asarray(run(*arrays)).view("u2") for run in runs.values()))
    seconds = timing.race({name: timing.timer(run, *arrays) for name, run in runs.items()})
    timing.speedup(label, seconds["ours"], seconds["peer"], least=2)

    one_pass, shapes = traffic(runs["ours"].lower(*arrays).compile(), world)
    ranks, _ = even_routing(world)
    fullest = max(np.bincount(row[row >= 0], minlength=1).max() for row in ranks)
    (capacity,) = {shape[-2] for shape in shapes}
    sent, useful = math.ceil(fullest / capacity) * one_pass, (ranks >= 0).sum() * WIDTH * 2
    detail = f"{sent / 1e6:.1f} MB for {useful / 1e6:.1f} MB"
    most = 1.5 if world == 16 else None
    timing.line(f"{label}, bytes sent per useful byte", sent / useful, detail, most=most)


def main(ask: Ask | None) -> None:
    kind = "simulated" if jax.default_backend() == "cpu" else "real"
    timing.heading(f"FFN-to-attention against a padded all_to_all, even routing, {kind} devices")
    for world in (8, DEVICES):
        if jax.device_count() < world:
            print(f"  not measured on {world} devices: there are {jax.device_count()}")
        else:
            compare(world)
    subprocess.run([sys.executable, "-m", "benchmarks.exchange_scale"], check=True)
