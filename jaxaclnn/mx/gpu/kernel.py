"""The Hopper kernel: FP8 arrives by TMA, is scaled to bfloat16 on chip, and feeds `wgmma`.

Shared memory's bandwidth is what runs out first, so only the right operand is written back there,
by the loading warpgroup. The left one goes to `wgmma` in registers. It must be transposed on the
way, which the hardware does for 16-bit values only, so it travels as pairs of neighbouring columns:
a computing warpgroup splits them, and sums the even and the odd rows of the result apart.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxaclnn.mx.format import BLOCK
from jaxaclnn.mx.gpu.pairs import byte_of
from jaxaclnn.mx.gpu.tiles import ROWS, STEP, STRIP, GpuMXTiles
from jaxaclnn.numerics import ceil_div
from jaxaclnn.pallas.gpu import swizzled, warpgroup

_PAIRS = ROWS // 2
_BLOCKS = STEP // BLOCK
# A stage is refilled this many steps after it was decoded: one step later it is still in use.
_LAG = 2
_LOADING_REGISTERS, _COMPUTING_REGISTERS = 72, 216  # three warpgroups share 3 * 168
# Eight neighbouring columns for each thread, which thus needs few factors and stores 16 bytes.
_WIDE = plgpu.Layout.TILED(
    plgpu.Tiling(((16, STRIP), (4, STRIP), (8,))),
    warp_dims=(-5,),
    lane_dims=(-3, -2),
    vector_dim=-1,
)


class Operands(NamedTuple):
    pairs: Any  # the left elements as uint16 [k, m / 2]
    lhs_factors: Any  # bfloat16 [blocks, 2, m / 2], for the even and the odd columns
    rhs: Any  # FP8 [k, n]
    rhs_factors: Any  # bfloat16 [blocks, n]


class Stages(NamedTuple):
    """A ring in shared memory, with the barriers that a stage passes in this order."""

    raw: Operands
    decoded: Any  # the right operand
    loaded: Any
    ready: Any
    consumed: Any


def stages(tiles: GpuMXTiles, rhs_type: DTypeLike) -> Stages:
    count = tiles.stages
    raw = Operands(
        swizzled((count, STEP, tiles.m // 2), jnp.uint16),
        plgpu.SMEM((count, _BLOCKS, 2, tiles.m // 2), jnp.bfloat16),
        swizzled((count, STEP, tiles.n), rhs_type, widest=STRIP),  # so that a warp reads one run
        plgpu.SMEM((count, _BLOCKS, tiles.n), jnp.bfloat16),
    )
    arrivals = len(raw), 1, tiles.m // ROWS
    barriers = (plgpu.Barrier(num_arrivals=each, num_barriers=count) for each in arrivals)
    return Stages(raw, swizzled((count, STEP, tiles.n), jnp.bfloat16), *barriers)


def body(
    tiles: GpuMXTiles, lhs_type: DTypeLike, adds: bool, operands: Operands, out: Any, ring: Stages
) -> None:
    """Writes one tile of `out` [m / 2, 2, n], or `adds` to it."""
    steps, computers = ceil_div(operands.rhs.shape[0], STEP), tiles.m // ROWS
    corner = lax.axis_index("row") * (tiles.m // 2), lax.axis_index("column") * tiles.n

    @pl.when(warpgroup() == computers)
    def load() -> None:
        if computers > 1:
            plgpu.set_max_registers(_LOADING_REGISTERS, action="decrease")
        _load(tiles, steps, operands, corner, ring)

    @pl.when(warpgroup() < computers)
    def compute() -> None:
        if computers > 1:
            plgpu.set_max_registers(_COMPUTING_REGISTERS, action="increase")
        halves = _multiply(tiles, lhs_type, steps, ring)
        first_pair = corner[0] + warpgroup() * _PAIRS
        pl.when(first_pair < out.shape[0])(lambda: _store(out, first_pair, corner[1], halves, adds))


def _load(tiles: GpuMXTiles, steps: int, operands: Operands, corner: Any, ring: Stages) -> None:
    def fetch(step: jax.Array, slot: jax.Array) -> None:
        rows, blocks = pl.ds(step * STEP, STEP), pl.ds(step * _BLOCKS, _BLOCKS)
        pairs, columns = pl.ds(corner[0], tiles.m // 2), pl.ds(corner[1], tiles.n)
        windows = (rows, pairs), (blocks, slice(None), pairs), (rows, columns), (blocks, columns)
        for source, window, target in zip(operands, windows, ring.raw, strict=True):
            plgpu.copy_gmem_to_smem(source.at[window], target.at[slot], ring.loaded.at[slot])

    def decode(step: jax.Array, slot: jax.Array) -> None:
        plgpu.barrier_wait(ring.loaded.at[slot])
        _decode_rhs(ring, slot)
        plgpu.commit_smem()
        plgpu.barrier_arrive(ring.ready.at[slot])
        later = step - _LAG + tiles.stages

        @pl.when((step >= _LAG) & (later < steps))
        def refill() -> None:
            earlier = jnp.where(slot < _LAG, slot + tiles.stages, slot) - _LAG
            plgpu.barrier_wait(ring.consumed.at[earlier])
            fetch(later, earlier)

    _go_round(min(tiles.stages, steps), tiles.stages, fetch)
    _go_round(steps, tiles.stages, decode)


def _decode_rhs(ring: Stages, slot: jax.Array) -> None:
    for block in range(_BLOCKS):
        rows = pl.ds(block * BLOCK, BLOCK)
        elements = _read(ring.raw.rhs.at[slot, rows], _WIDE)
        factors = _read(ring.raw.rhs_factors.at[slot, block], _WIDE.reduce(0))
        factors = lax.broadcast_in_dim(factors, elements.shape, (1,))
        ring.decoded[slot, rows] = _scaled(elements, factors)


def _multiply(tiles: GpuMXTiles, lhs_type: DTypeLike, steps: int, ring: Stages) -> Any:
    """This warpgroup's even and odd rows of the product."""
    own = pl.ds(warpgroup() * _PAIRS, _PAIRS)

    def accumulate(*halves: Any) -> list[jax.Array]:
        def multiply(step: jax.Array, slot: jax.Array) -> None:
            plgpu.barrier_wait(ring.loaded.at[slot])
            pairs = plgpu.load(ring.raw.pairs.at[slot, :, own].T, layout=plgpu.Layout.WGMMA)
            for parity, half in enumerate(halves):
                bits = byte_of(pairs, parity, interpret=tiles.interpret)
                factors = _lhs_factors(ring.raw.lhs_factors.at[slot, :, parity, own])
                lhs = _scaled(lax.bitcast_convert_type(bits, lhs_type), factors)
                if parity == 0:
                    plgpu.barrier_wait(ring.ready.at[slot])
                plgpu.wgmma(half, lhs, ring.decoded.at[slot])
            plgpu.commit_smem()  # orders the loads above before the stage's next copies
            # `wgmma` reads the stage until here. Meanwhile the other warpgroup decodes.
            plgpu.wgmma_wait(0)
            refilled = step + tiles.stages < steps
            pl.when(refilled)(lambda: plgpu.barrier_arrive(ring.consumed.at[slot]))

        _go_round(steps, tiles.stages, multiply)
        return [half[...] for half in halves]

    return pl.run_scoped(accumulate, *[plgpu.ACC((_PAIRS, tiles.n), jnp.float32)] * 2)


def _lhs_factors(by_block: Any) -> jax.Array:
    """A stage's two blocks of factors, spread over a transposed operand."""
    shape, layout = (_PAIRS, STEP), plgpu.Layout.WGMMA
    first, second = (
        lax.broadcast_in_dim(_read(by_block.at[block], layout.reduce(1)), shape, (0,))
        for block in range(_BLOCKS)
    )
    row = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, 1), layout)
    return jnp.where(row < BLOCK, first, second)


def _store(
    out: Any, first_pair: jax.Array, first_column: jax.Array, halves: Any, adds: bool
) -> None:
    """Straight from registers: four threads fill a sector, and the stages keep shared memory."""
    width = halves[0].shape[1]

    def store(columns: int) -> None:
        for parity, half in enumerate(halves):
            target = out.at[pl.ds(first_pair, _PAIRS), parity, pl.ds(first_column, columns)]
            part = half[:, :columns]
            target[...] = _read(target, plgpu.Layout.WGMMA) + part if adds else part

    if out.shape[2] % width:
        lax.cond(first_column + width <= out.shape[2], lambda: store(width), lambda: store(STRIP))
    else:
        store(width)


def _scaled(elements: jax.Array, factors: jax.Array) -> jax.Array:
    # Hopper has no direct conversion, but it multiplies bfloat16 two at a time.
    return elements.astype(jnp.float32).astype(jnp.bfloat16) * factors


def _read(ref: Any, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def _go_round(steps: int, stages: int, body: Callable[[jax.Array, jax.Array], None]) -> None:
    """Calls `body(step, slot)`. Carrying the slot along saves a 64-bit division in every step."""

    def advance(step: jax.Array, slot: jax.Array) -> jax.Array:
        body(step, slot)
        return jnp.where(slot == stages - 1, 0, slot + 1)

    lax.fori_loop(0, steps, advance, jnp.int32(0))
