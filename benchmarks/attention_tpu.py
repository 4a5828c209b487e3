"""Times attention's kernels against splash attention with segment ids, on a real TPU."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from benchmarks import timing
from benchmarks.attention import MIXES, SIZE, ours, with_backward


def peer_settings(tile: int) -> list[Any]:
    """The backward pass is the fused one, which takes five matmuls rather than seven."""
    return [
        splash.BlockSizes(*[tile] * 6, use_fused_bwd_kernel=True, k_layout=layout)
        for layout in splash.QKVLayout
    ]


def peer(settings: Any, q: Any, k: Any, v: Any, offsets: Any, interpret: bool = False) -> Any:
    """Takes its arrays heads first and q already scaled, as it likes them."""
    heads, tokens, _ = q.shape
    mask = splash.MultiHeadMask([splash.CausalMask((tokens, tokens))] * heads)
    attend = splash.make_splash_mha_single_device(mask, block_sizes=settings, interpret=interpret)
    segment = jnp.searchsorted(offsets, jnp.arange(tokens), side="right").astype(jnp.int32)
    return attend(q, k, v, splash.SegmentIds(segment, segment))


def compare(
    label: str, lengths: Sequence[int], heads: tuple[int, int], backward: bool, interpret: bool
) -> None:
    tokens, offsets = sum(lengths), jnp.asarray(np.cumsum([0, *lengths]))
    q, k = (jax.random.normal(jax.random.key(n), (tokens, n, SIZE), jnp.bfloat16) for n in heads)

    def timer(attend: Any, q: Any, k: Any) -> timing.Timer:
        if backward:
            return timing.timer(with_backward(attend), q, k, k, offsets, q)
        return timing.timer(attend, q, k, k, offsets)

    sizes = [size for size in (128, 256, 512, 1024) if tokens % size == 0][-3:]
    timers = {
        settings: timer(
            functools.partial(peer, settings, interpret=interpret),
            q.swapaxes(0, 1),
            k.swapaxes(0, 1),
        )
        for size in sizes
        for settings in peer_settings(size)
    }
    name = "pallas_tpu_interpret" if interpret else "pallas_tpu"
    seconds = timing.race(
        timers | {"ours": timer(functools.partial(ours, implementation=name), q, k)}
    )
    label = f"{label}, {heads[0]}/{heads[1]} heads, {'both passes' if backward else 'forward'}"
    timing.speedup(label, seconds.pop("ours"), min(seconds.values()), least=1)


def main() -> None:
    timing.heading("Causal bfloat16 attention against splash attention at its best block sizes")
    batches = {"long mix": MIXES["long"], "one sequence of 8k": [8192]}
    for label, heads, backward in itertools.product(batches, ((32, 8), (8, 8)), (False, True)):
        compare(label, batches[label], heads, backward, interpret=False)
