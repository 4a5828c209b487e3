"""Attention's Hopper kernels beside JAX's own, with heads of 128, and how evenly blocks share."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import attention_gpu, timing
from benchmarks.attention_gpu import H100, both_passes
from benchmarks.static import ptx
from jaxaclnn import GpuAttentionTiles
from jaxaclnn.attention.formula.ranges import key_ranges
from jaxaclnn.attention.gpu.jobs import Job, Side
from jaxaclnn.attention.hopper import schedule
from jaxaclnn.attention.problem import Band, Problem

SHAPE = 4, 4096, H100.heads, H100.size


def main() -> None:
    x = jax.ShapeDtypeStruct(SHAPE, jnp.float16)
    packed = jax.ShapeDtypeStruct((SHAPE[0] * SHAPE[1], *SHAPE[2:]), x.dtype)
    offsets = jax.ShapeDtypeStruct((SHAPE[0] + 1,), jnp.int32)
    own = ptx.kernels(both_passes(attention_gpu.ours(None)), packed, packed, packed, offsets)
    own = {kernel.name.removeprefix("jaxaclnn_attention_"): kernel for kernel in own}
    tiles = H100.peer_tiles[0]
    (causal,) = ptx.kernels(attention_gpu.jax_kernel(tiles), x, x, x, offsets)
    peer = both_passes(attention_gpu.jax_kernel(tiles, causal=False))
    # They are told apart by their work: the one for the query has three matmuls to a step of 128.
    _, *backward = ptx.kernels(peer, x, x, x, offsets)
    keys, query = sorted(backward, key=lambda kernel: kernel.inner_loop.multiply_adds)

    timing.heading("Attention on an H100 beside JAX's attention_mgpu, float16 (static)")
    for name, theirs in {
        "forward": causal,
        "backward_query": query,
        "backward_key_value": keys,
    }.items():
        compare(name, own[name], theirs)
    timing.heading("The busiest block's steps over the mean, causal forward (counted, not timed)")
    for batch, lengths in H100.batches.items():
        balance(batch, lengths)
    balance("one of 8k and 32 of 256", [8192, *[256] * 32], most=1.1)


def compare(name: str, own: ptx.Kernel, theirs: ptx.Kernel) -> None:
    print(f"  {name}\n    ours:  {ptx.describe(own)}\n    JAX's: {ptx.describe(theirs)}")
    for label, pick in (("no mask", min), ("masked", max)):
        if pick is min or len(theirs.loops) > 1:
            a, b = (pick(k.loops, key=lambda loop: loop.instructions) for k in (own, theirs))
            ratio = a.instructions / a.multiply_adds / (b.instructions / b.multiply_adds)
            detail = f"{a.instructions} against {b.instructions}"
            timing.line(f"  instructions for equal work, {label}", ratio, detail)


def balance(batch: str, lengths: list[int], most: float | None = None) -> None:
    tiles, offsets = GpuAttentionTiles(), jnp.asarray(np.cumsum([0, *lengths]))
    total = sum(lengths)
    ranges = key_ranges(Problem(offsets, offsets, 1.0, Band(after=0)), total)
    options = {"heads": H100.heads, "group": 1, "blocks": tiles.blocks}
    jobs = Job(*np.asarray(schedule.plan(Side(total, ranges), tiles.forward_keys, **options)).T)
    steps = jobs.steps.sum(0)
    detail = f"{jobs.masked.sum() / steps.sum():.0%} of steps masked"
    timing.line(batch, steps.max() / steps.mean(), detail, most=most)
