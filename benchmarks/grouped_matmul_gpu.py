"""Times the W4A8 kernel on a real Hopper GPU, sweeping its tiles, against peers in bfloat16."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu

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
from jaxaclnn import GpuGroupedMatmulTiles as Tiles

# Four rows an expert, and enough experts that neither the L2 cache nor the launches count.
DECODING = PRODUCTION._replace(experts=256, decode_rows=1024)
TARGET_BYTES_PER_SECOND = 2.3e12
DECODE_TILES = (
    Tiles(8, "columns", depth=128, stages=6),
    Tiles(16, "columns", depth=64, stages=12),
    Tiles(16, "columns", depth=128, stages=3),
    Tiles(16, "columns", depth=256, stages=3),
)
PREFILL_TILES = (
    Tiles(48, "rows", depth=256, stages=3),
    Tiles(64, "rows", depth=128, stages=6),
    Tiles(64, "columns", depth=128, stages=5),
    Tiles(80, "rows", depth=128, stages=5),
)
PEER_BLOCKS = ((128, 128, 64), (64, 128, 64), (128, 64, 64))  # m, n and k


def peer(block: tuple[int, int, int], x: Any, weights: Any, sizes: Any) -> jax.Array:
    """JAX's own Hopper kernel."""
    blocks = dict(zip(("block_m", "block_n", "block_k"), block, strict=True))
    options = {"max_concurrent_steps": 4, "grid_block_n": 4, **blocks}
    return ragged_dot_mgpu.ragged_dot(x, weights, group_sizes=sizes, **options)


def own_timers(arrays: Any, grouped: Any, sweep: Iterable[Tiles]) -> dict[Any, timing.Timer]:
    def timer(function: Any, implementation: Any, arguments: Any = arrays) -> timing.Timer:
        return queued_timer(functools.partial(function, implementation=implementation), *arguments)

    return {
        "default": timer(plain, "pallas_gpu"),
        "combined": timer(ours, "pallas_gpu"),
        "grouped": timer(plain, "pallas_gpu", grouped),
        **{tiles: timer(plain, tiles) for tiles in sweep},
    }


def report_variants(seconds: dict[Any, float], sweep: Iterable[Tiles]) -> None:
    timing.slowdown("time with the combine", seconds["combined"], seconds["default"])
    timing.slowdown("time with scale groups of 128", seconds["grouped"], seconds["default"])
    for tiles in sweep:
        label = f"{tiles.rows} rows, split by {tiles.split}, {tiles.stages} stages of {tiles.depth}"
        timing.slowdown(f"time with {label}", seconds[tiles], seconds["default"])


def decode(sizes: Sizes) -> None:
    timing.heading(f"W4A8 grouped matmul, decoding {sizes.decode_rows} rows, {sizes}")
    arrays, grouped = (draw(sizes, sizes.decode_rows, "even", g) for g in (1, sizes.k // 128))
    timers = own_timers(arrays, grouped, DECODE_TILES)
    seconds = timing.race(timers | {"read": queued_timer(jnp.sum, arrays[0].packed)})
    rate = arrays[0].packed.nbytes / seconds["default"]
    label = f"weights read, over {TARGET_BYTES_PER_SECOND / 1e12} TB/s"
    timing.line(label, rate / TARGET_BYTES_PER_SECOND, f"{rate / 1e12:.2f} TB/s", least=1)
    timing.slowdown("time over just reading the weights", seconds["default"], seconds["read"])
    report_variants(seconds, DECODE_TILES)


def prefill(sizes: Sizes) -> None:
    rows = sizes.prefill_rows
    timing.heading(f"W4A8 grouped matmul, prefill of {rows} skewed rows, {sizes}")
    arrays, grouped = (draw(sizes, rows, "skewed", g) for g in (1, sizes.k // 128))
    x, weights, counts = *draw_floats(sizes, rows), arrays[2]
    timers = own_timers(arrays, grouped, PREFILL_TILES)
    timers |= {b: queued_timer(functools.partial(peer, b), x, weights, counts) for b in PEER_BLOCKS}
    timers["lax.ragged_dot"] = queued_timer(jax.lax.ragged_dot, x, weights, counts)
    timers["one dense dot"] = queued_timer(jnp.dot, x, weights[0])
    seconds = timing.race(timers)
    seconds["JAX's Hopper kernel"] = min(seconds[block] for block in PEER_BLOCKS)
    for name in ("JAX's Hopper kernel", "lax.ragged_dot", "one dense dot"):
        timing.speedup(f"{name} in bfloat16", seconds["default"], seconds[name])
    report_variants(seconds, PREFILL_TILES)


def main() -> None:
    decode(DECODING)
    prefill(PRODUCTION)
