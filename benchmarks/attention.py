"""Causal attention with 8 heads of 128."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxaclnn
from benchmarks import timing
from benchmarks.peers import Ask

HEADS, SIZE = 8, 128
MIXES = {
    "long": [2048, 1024, 517, 300, 129, 61, 17],
    "short": np.random.default_rng(0).integers(16, 113, 64).tolist(),
}


def ours(q: Any, k: Any, v: Any, offsets: Any, **options: Any) -> jax.Array:
    return jaxaclnn.varlen_attention(q, k, v, offsets, is_causal=True, **options)


def segment_masked(q: Any, k: Any, v: Any, offsets: Any) -> jax.Array:
    segment = jnp.searchsorted(offsets, jnp.arange(len(q)), side="right")
    mask = segment[:, None] == segment[None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=mask[None], is_causal=True)


def timer(
    attend: Callable[..., Any],
    lengths: Sequence[int],
    dtype: str = "float32",
    backward: bool = False,
) -> timing.Timer:
    def both(q: Any, k: Any, v: Any, offsets: Any, d_out: Any) -> Any:
        out, pull_back = jax.vjp(lambda *qkv: attend(*qkv, offsets), q, k, v)
        return out, pull_back(d_out)

    q, k, v, d_out = jax.random.normal(jax.random.key(0), (4, sum(lengths), HEADS, SIZE), dtype)
    arrays = q, k, v, jnp.asarray(np.cumsum([0, *lengths]))
    return timing.timer(both, *arrays, d_out) if backward else timing.timer(attend, *arrays)


def main(ask: Ask | None) -> None:
    timing.heading("Attention against jax.nn.dot_product_attention with a segment mask")
    peers = {"ours": ours, "jax.nn": segment_masked}
    seconds = timing.race({name: timer(attend, MIXES["long"]) for name, attend in peers.items()})
    timing.speedup("long mix, float32, forward", seconds["ours"], seconds["jax.nn"], least=5)
