"""Paged decoding: one token for each of 8 sequences of 4,096 keys, on shuffled pages of 16."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxaclnn
from benchmarks import timing
from benchmarks.peers import Ask
from benchmarks.read import read
from jaxaclnn.dispatch import chips

SEQUENCES, KEYS, PAGE_SIZE = 8, 4096, 16
# Query heads, key heads and head size: without sharing, as in Llama 3 8B, and as in Granite 1B.
HEADS = [(8, 8, 128), (32, 8, 128), (16, 8, 64)]
LAYERS = 4  # each with a pool of its own, so that none stays in the processor's cache


def shapes(
    tokens: int = SEQUENCES,
    sequences: int = SEQUENCES,
    keys: int = KEYS,
    heads: tuple[int, int] = (32, 8),
    sizes: tuple[int, int] = (128, 128),
    page_size: int = PAGE_SIZE,
    dtype: Any = jnp.bfloat16,
    cache: Any = None,
) -> list[jax.ShapeDtypeStruct]:
    """A call to compile, with room for a million tokens in its pools."""
    pools = [((2**20 // page_size, page_size, heads[1], size), cache or dtype) for size in sizes]
    places = (sequences, -(-keys // page_size)), (sequences + 1,), (sequences,)
    arrays = ((tokens, heads[0], sizes[0]), dtype), *pools, *((x, jnp.int32) for x in places)
    return [jax.ShapeDtypeStruct(*x) for x in arrays]


def compare(heads: int, key_heads: int, size: int, dtype: str, ask: Ask | None) -> None:
    pages, rng = SEQUENCES * KEYS // PAGE_SIZE, np.random.default_rng(0)
    values = rng.standard_normal((pages, PAGE_SIZE, key_heads, size), np.float32)
    pools = [[jnp.array(values, dtype) for _ in "kv"] for _ in range(LAYERS)]
    query = jnp.asarray(rng.standard_normal((SEQUENCES, heads, size)), dtype)
    table = rng.permutation(pages).reshape(SEQUENCES, -1)
    places = jax.device_put((table, np.arange(SEQUENCES + 1), np.full(SEQUENCES, KEYS)))

    def decode(query: jax.Array, pools: list, places: tuple, **options: str) -> jax.Array:
        for pool in pools:
            query = jaxaclnn.paged_attention(query, *pool, *places, **options)
        return query

    timers = {"ours": timing.timer(decode, query, pools, places)}
    others = {"xla": "our XLA path"}
    if chips.traced_for().is_hopper and dtype != "float32":
        others["pallas_ampere"] = "our kernel for other GPUs"
    for name in others:
        named = functools.partial(decode, implementation=name)
        timers[name] = timing.timer(named, query, pools, places)
    if jax.default_backend() == "cpu":
        timers["read"] = timing.timer(read, pools)
    if ask is not None:
        shape = [SEQUENCES, key_heads, KEYS, size]
        cell = {"shape": shape, "heads": heads, "dtype": dtype, "layers": LAYERS}
        for folded in (False, True):
            timers[f"torch {folded}"] = functools.partial(ask, "decode", folded=folded, **cell)
    seconds = {name: x / LAYERS for name, x in timing.race(timers).items()}
    label, ours = f"{heads} on {key_heads} heads of {size}, {dtype}", seconds["ours"]
    if "read" in seconds:
        most = 1.3 if dtype == "bfloat16" else 1.5
        timing.slowdown(f"{label}: time over reading", ours, seconds["read"], most)
    else:
        rate = 2 * pools[0][0].nbytes / ours / 1e12
        print(f"  {label}: {ours * 1e6:.0f} microseconds, {rate:.2f} TB/s of pages")
    if ask is not None:
        torch = min(seconds["torch False"], seconds["torch True"])
        timing.speedup(f"{label}: torch's SDPA", ours, torch, least=1)
    for name, words in others.items():
        timing.speedup(f"{label}: {words}", ours, seconds[name])


def main(ask: Ask | None) -> None:
    timing.heading("Paged decoding of 8 sequences of 4,096 keys; torch has contiguous caches")
    for heads in HEADS:
        for dtype in ("float32", "bfloat16"):
            compare(*heads, dtype, ask)
