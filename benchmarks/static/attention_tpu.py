"""Attention's TPU kernels against splash attention with segment ids, in tiles of 512 x 512."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxaclnn
from benchmarks import timing
from benchmarks.attention import MIXES, SIZE, ours, with_backward
from benchmarks.attention_tpu import peer, peer_settings
from benchmarks.static import schedule
from jaxaclnn.attention.formula.ranges import key_ranges, transposed
from jaxaclnn.attention.problem import Band, Problem
from jaxaclnn.attention.tpu import stream

TILE, TOKENS = 512, 4096
TILES = jaxaclnn.TpuAttentionTiles((TILE, TILE), (TILE, TILE))


def bodies(chip: str, attend: Callable[..., Any], q: tuple[int, ...], k: tuple[int, ...]) -> Any:
    """For each pass, its inner bodies as (final block, cycles), the least arithmetic first."""
    q_array, k_array = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in (q, k))
    offsets = jax.ShapeDtypeStruct((8,), jnp.int32)
    final, waits = schedule.stages(
        chip, with_backward(attend), q_array, k_array, k_array, offsets, q_array
    )
    found = {}
    for name in final:
        cycles = [block.bundles for block in schedule.with_matmuls(waits[name])]
        pairs = zip(schedule.with_matmuls(final[name]), cycles, strict=True)
        which = "forward" if "forward" in name or "fwd" in name else "backward"
        found[which] = sorted(pairs, key=lambda pair: pair[0].used["VALU"])
    return found


def compare(chip: str) -> None:
    timing.heading(f"Causal bfloat16 attention on {chip}: a tile's bundles over splash's (static)")
    shape = (2, TOKENS, SIZE)
    peers = [bodies(chip, functools.partial(peer, x), shape, shape) for x in peer_settings(TILE)]
    for group in (4, 1):
        attend = functools.partial(ours, implementation=TILES)
        own = bodies(chip, attend, (TOKENS, 2 * group, SIZE), (TOKENS, 2, SIZE))
        for which, heads in (("forward", 1), ("backward", min(group, TILES.backward_heads))):
            best, best_cycles = min((x[which][0] for x in peers), key=lambda x: x[0].bundles)
            kinds = zip(own[which], ("fully visible", "masked"), (0.9, 1), strict=True)
            for (block, cycles), kind, most in kinds:
                label, bundles = f"{which}, {group} to a key head, {kind}", block.bundles / heads
                timing.line(
                    label, bundles / best.bundles, f"{bundles:.0f}, peer {best.bundles}", most=most
                )
                detail = f"{cycles / heads:.0f}, peer {best_cycles}"
                slots = f"slots filled {block.filled():.0%}, peer {best.filled():.0%}"
                timing.line(f"  with waits; {slots}", cycles / heads / best_cycles, detail)


def tiles_computed() -> None:
    timing.heading("Tiles computed for each head on the long mix, over splash's")
    offsets = jnp.asarray(np.cumsum([0, *MIXES["long"]]))
    ranges = key_ranges(Problem(offsets, offsets, 1.0, Band(after=0)), TOKENS)
    # Splash skips by its static mask alone, which here is the causal one over the whole batch.
    theirs = int(np.tri(TOKENS // TILE).sum())
    for which, seen in (("forward", ranges), ("backward", transposed(ranges, TOKENS))):
        steps = int(stream.runs(seen, TILE, TILE).steps.sum())
        timing.line(which, steps / theirs, f"{steps}, peer {theirs}")


def main() -> None:
    for chip in ("v5e", "v6e"):
        compare(chip)
    tiles_computed()
