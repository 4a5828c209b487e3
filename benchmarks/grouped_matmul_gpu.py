"""Times the W4A8 kernel on a real GPU, sweeping its tiles, against peers in bfloat16."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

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
from jaxaclnn import AmpereGroupedMatmulTiles as AmpereTiles
from jaxaclnn import GpuGroupedMatmulTiles as Tiles
from jaxaclnn.dispatch import chips

# Four rows an expert, and enough experts that neither the L2 cache nor the launches count.
DECODING = PRODUCTION._replace(experts=256, decode_rows=1024)
TARGET_BYTES_PER_SECOND = 2.3e12
DECODE_TILES = (
    Tiles(8, "columns", depth=128, stages=6),
    Tiles(16, "columns", depth=64, stages=12),
    Tiles(16, "columns", depth=128, stages=6),
    Tiles(16, "columns", depth=256, stages=3),
)
PREFILL_TILES = (
    Tiles(48, "rows", depth=256, stages=3),
    Tiles(64, "rows", depth=128, stages=6),
    Tiles(64, "columns", depth=128, stages=5),
    Tiles(80, "rows", depth=128, stages=5),
)
PEER_BLOCKS = ((128, 128, 64), (64, 128, 64), (128, 64, 64))  # m, n and k


class Family(NamedTuple):
    """What to measure of one back end."""

    name: str
    decode_sweep: Sequence[Any]
    prefill_sweep: Sequence[Any]
    peer_blocks: Sequence[tuple[int, int, int]] = ()
    target: float | None = None  # bytes of weights a second, in decoding


HOPPER = Family("pallas_gpu", DECODE_TILES, PREFILL_TILES, PEER_BLOCKS, TARGET_BYTES_PER_SECOND)
AMPERE = Family(
    "pallas_ampere",
    [AmpereTiles(8, 64, 6), AmpereTiles(8, 256, 2), AmpereTiles(16, 128, 3)],
    [AmpereTiles(16, 128, 3), AmpereTiles(32, 64, 4), AmpereTiles(32, 256, 2)],
)


def peer(block: tuple[int, int, int], x: Any, weights: Any, sizes: Any) -> jax.Array:
    """JAX's own Hopper kernel."""
    blocks = dict(zip(("block_m", "block_n", "block_k"), block, strict=True))
    options = {"max_concurrent_steps": 4, "grid_block_n": 4, **blocks}
    return ragged_dot_mgpu.ragged_dot(x, weights, group_sizes=sizes, **options)


def own_timers(
    name: str, arrays: Any, grouped: Any, sweep: Sequence[Any]
) -> dict[Any, timing.Timer]:
    def timer(function: Any, implementation: Any, arguments: Any = arrays) -> timing.Timer:
        return queued_timer(functools.partial(function, implementation=implementation), *arguments)

    return {
        "default": timer(plain, name),
        "combined": timer(ours, name),
        "grouped": timer(plain, name, grouped),
        **{tiles: timer(plain, tiles) for tiles in sweep},
    }


def report_variants(seconds: dict[Any, float], sweep: Sequence[Any]) -> None:
    timing.slowdown("time with the combine", seconds["combined"], seconds["default"])
    timing.slowdown("time with scale groups of 128", seconds["grouped"], seconds["default"])
    for tiles in sweep:
        split = f", split by {tiles.split}" if isinstance(tiles, Tiles) else ""
        label = f"{tiles.rows} rows{split}, {tiles.stages} stages of {tiles.depth}"
        timing.slowdown(f"time with {label}", seconds[tiles], seconds["default"])


def decode(family: Family, sizes: Sizes) -> None:
    rows = sizes.decode_rows
    timing.heading(f"W4A8 grouped matmul on {family.name}, decoding {rows} rows, {sizes}")
    arrays, grouped = (draw(sizes, rows, "even", g) for g in (1, sizes.k // 128))
    timers = own_timers(family.name, arrays, grouped, family.decode_sweep)
    seconds = timing.race(timers | {"read": queued_timer(jnp.sum, arrays[0].packed)})
    if family.target:
        rate = arrays[0].packed.nbytes / seconds["default"]
        label = f"weights read, over {family.target / 1e12} TB/s"
        timing.line(label, rate / family.target, f"{rate / 1e12:.2f} TB/s", least=1)
    timing.slowdown("time over just reading the weights", seconds["default"], seconds["read"])
    report_variants(seconds, family.decode_sweep)


def prefill(family: Family, sizes: Sizes) -> None:
    rows, blocks = sizes.prefill_rows, family.peer_blocks
    timing.heading(f"W4A8 grouped matmul on {family.name}, prefill of {rows} skewed rows, {sizes}")
    arrays, grouped = (draw(sizes, rows, "skewed", g) for g in (1, sizes.k // 128))
    x, weights, counts = *draw_floats(sizes, rows), arrays[2]
    timers = own_timers(family.name, arrays, grouped, family.prefill_sweep)
    timers |= {b: queued_timer(functools.partial(peer, b), x, weights, counts) for b in blocks}
    timers["lax.ragged_dot"] = queued_timer(jax.lax.ragged_dot, x, weights, counts)
    timers["one dense dot"] = queued_timer(jnp.dot, x, weights[0])
    seconds = timing.race(timers)
    if blocks:
        best = min(seconds[block] for block in blocks)
        timing.speedup("JAX's Hopper kernel in bfloat16", seconds["default"], best)
    for name in ("lax.ragged_dot", "one dense dot"):
        timing.speedup(f"{name} in bfloat16", seconds["default"], seconds[name])
    report_variants(seconds, family.prefill_sweep)


def main() -> None:
    for family in (HOPPER, AMPERE) if chips.traced_for().is_hopper else [AMPERE]:
        decode(family, DECODING)
        prefill(family, PRODUCTION)
