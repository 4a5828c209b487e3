"""The W4A8 kernel's schedule against that of megablox in bfloat16, at k 2048 and n 7168.

Our figure is the whole body for a tile of rows: unpacking, matmul, scales and store. Megablox is
charged for its shortest stretch of matmuls alone, at the best of several tilings.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct as Shape

from benchmarks import compilers, timing
from benchmarks.grouped_matmul_calls import PRODUCTION, K, N, group_sizes, ours, plain, shapes
from benchmarks.grouped_matmul_tpu import PEER_TILINGS, peer
from benchmarks.static import schedule
from jaxaclnn.core.numerics import ceil_div
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.moe.problem import Problem
from jaxaclnn.moe.tpu import tiles
from jaxaclnn.moe.tpu.passes import plan_visits
from jaxaclnn.moe.weights import described

_, _, EXPERTS, PREFILL_ROWS, DECODE_ROWS = PRODUCTION


class Body(NamedTuple):
    """A kernel's inner body, and the tile that one pass multiplies."""

    block: schedule.Block
    tile: tuple[int, int, int]

    @property
    def cost(self) -> float:
        """Bundles for a billion operations."""
        return self.block.bundles * 1e9 / (2 * int(np.prod(self.tile)))

    def __str__(self) -> str:
        tile = " x ".join(map(str, self.tile))
        return f"{self.block.bundles} bundles for {tile}, {self.block.filled():.0%} of matrix slots"


def own_tiles(chip: str, rows: int) -> tiles.TpuGroupedMatmulTiles:
    weights, x, sizes, *_ = shapes(PRODUCTION, rows)
    kind = compilers.devices(chip)[0].device_kind
    return tiles.default_tiles(Chip(kind), Problem(x, described(weights), sizes))


def own_body(chip: str, rows: int, groups: int = 1, combine: bool = False) -> Body:
    arrays = shapes(PRODUCTION, rows, groups)
    (blocks,) = schedule.kernels(chip, ours if combine else plain, *arrays).values()
    (block,) = schedule.with_matmuls(blocks)
    return Body(block, (own_tiles(chip, rows).rows, K, tiles.COLUMNS))


def peer_body(chip: str, tiling: tuple[int, int, int]) -> Body:
    floats = Shape((PREFILL_ROWS, K), jnp.bfloat16), Shape((EXPERTS, K, N), jnp.bfloat16)
    gmm = functools.partial(peer, tiling)
    (blocks,) = schedule.kernels(chip, gmm, *floats, Shape((EXPERTS,), "i4")).values()
    return Body(min(schedule.with_matmuls(blocks), key=lambda block: block.bundles), tiling)


def own_rows_multiplied(chip: str, offsets: np.ndarray) -> int:
    own = own_tiles(chip, PREFILL_ROWS)
    visits, *_ = jax.device_get(plan_visits(offsets, PREFILL_ROWS, own.block_rows))
    spans = visits.stop - visits.start // tiles.ROW_UNIT * tiles.ROW_UNIT
    return int(ceil_div(spans, own.rows).sum()) * own.rows


def peer_rows_multiplied(offsets: np.ndarray, rows: int) -> int:
    visits = ceil_div(offsets[1:], rows) - offsets[:-1] // rows
    return int(visits[np.diff(offsets) > 0].sum()) * rows


def compare(chip: str) -> None:
    timing.heading(f"Grouped matmul on {chip}, static figures: our bundles over megablox's")
    own, peers = own_body(chip, PREFILL_ROWS), [peer_body(chip, t) for t in PEER_TILINGS]
    best = min(peers, key=lambda body: body.cost)
    print(f"  ours: {own}\n  megablox: {best}")

    def line(label: str, cost: float, theirs: float, most: float | None = None) -> None:
        timing.line(label, cost / theirs, f"{cost:.0f} a GOP, peer {theirs:.0f}", most=most)

    line("full tiles", own.cost, best.cost, most=1)
    offsets = np.cumsum([0, *group_sizes(PREFILL_ROWS, "skewed", EXPERTS)], dtype=np.int32)
    least = min(body.cost * peer_rows_multiplied(offsets, body.tile[0]) for body in peers)
    costs = own.cost * own_rows_multiplied(chip, offsets) / PREFILL_ROWS, least / PREFILL_ROWS
    line(f"useful operations, {PREFILL_ROWS} rows of {EXPERTS} skewed experts", *costs, most=1)
    combined = own_body(chip, PREFILL_ROWS, combine=True)
    line("full tiles with the combine, which megablox lacks", combined.cost, best.cost)
    line("full tiles with scale groups of 128", own_body(chip, PREFILL_ROWS, 16).cost, best.cost)
    packed = shapes(PRODUCTION, PREFILL_ROWS)[0].packed
    size = packed.size * packed.dtype.itemsize / EXPERTS
    timing.line("weight bytes", size / (2 * K * N), f"{size / 1e6:.1f} MB an expert", most=0.25)
    decode = own_body(chip, DECODE_ROWS, combine=True)
    print(f"  decoding: {K * tiles.COLUMNS / 2 / decode.block.bundles:.0f} weight bytes a bundle")


def main() -> None:
    for chip in ("v5e", "v6e"):
        compare(chip)
