"""Times the W4A8 kernel against megablox in bfloat16, on a real TPU."""

import functools
from typing import Any

from jax.experimental.pallas.ops.tpu import megablox

from benchmarks import timing
from benchmarks.grouped_matmul_calls import (
    PRODUCTION,
    Sizes,
    draw,
    draw_floats,
    ours,
    plain,
    queued_timer,
)

PEER_TILINGS = ((128, 2048, 1024), (256, 2048, 1024), (512, 2048, 512), (512, 1024, 1024))


def peer(tiling: tuple[int, int, int], x: Any, weights: Any, sizes: Any, **options: Any) -> Any:
    fitted = min(tiling[0], len(x)), *map(min, tiling[1:], weights.shape[1:])
    return megablox.gmm(x, weights, sizes, tiling=fitted, **options)


def main(sizes: Sizes = PRODUCTION, interpret: bool = False) -> None:
    timing.heading(f"W4A8 grouped matmul against megablox in bfloat16, {sizes}")
    own = {"implementation": "pallas_tpu_interpret" if interpret else "pallas_tpu"}
    for rows, least in ((sizes.prefill_rows, 1), (sizes.decode_rows, None)):
        weights, *arrays = draw(sizes, rows, "skewed")
        floats = *draw_floats(sizes, rows), arrays[1]
        timers: dict[Any, timing.Timer] = {
            tiling: queued_timer(functools.partial(peer, tiling, interpret=interpret), *floats)
            for tiling in PEER_TILINGS
        }
        timers["plain"] = queued_timer(functools.partial(plain, **own), weights, *arrays)
        timers["combined"] = queued_timer(functools.partial(ours, **own), weights, *arrays)
        seconds = timing.race(timers)
        best = min(seconds[tiling] for tiling in PEER_TILINGS)
        timing.speedup(f"{rows} rows: megablox at its best tiling", seconds["plain"], best, least)
        timing.speedup(f"{rows} rows: the same, with our combine", seconds["combined"], best)
