"""The Hopper kernel: FP8 arrives by TMA, is scaled to bfloat16 on chip, and feeds `wgmma`.

Shared memory's bandwidth is what runs out first, so only the right operand is written back there,
by the loading warpgroup. The left one goes to `wgmma` in registers. It must be transposed on the
way, which the hardware does for 16-bit values only, so it travels as pairs of neighbouring columns:
a computing warpgroup splits them, and sums the even and the odd rows of the result apart.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxaclnn.core.numerics import ceil_div
from jaxaclnn.mx.format import BLOCK
from jaxaclnn.mx.hopper.extreme_blocks import Scales, add_extreme_blocks
from jaxaclnn.mx.hopper.pairs import byte_of
from jaxaclnn.mx.hopper.tiles import ROWS, STEP, STRIP, GpuMXTiles
from jaxaclnn.mx.problem import TENSOR_CORE_ROWS
from jaxaclnn.pallas.gpu import swizzled, warpgroup
from jaxaclnn.pallas.ring import Ring, give_registers, take_registers

_PAIRS = ROWS // 2
_BLOCKS = STEP // BLOCK
# A stage is refilled this many steps after it was decoded: one step later it is still in use.
_LAG = 2
_LOADER_REGISTERS = 72  # it decodes as well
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


class Buffers(NamedTuple):
    raw: Operands
    decoded: Any  # the right operand


def scratch(tiles: GpuMXTiles, rhs_type: DTypeLike) -> Ring:
    count = tiles.stages
    raw = Operands(
        swizzled((count, STEP, tiles.m // 2), jnp.uint16),
        plgpu.SMEM((count, _BLOCKS, 2, tiles.m // 2), jnp.bfloat16),
        swizzled((count, STEP, tiles.n), rhs_type, widest=STRIP),  # so that a warp reads one run
        plgpu.SMEM((count, _BLOCKS, tiles.n), jnp.bfloat16),
    )
    buffers = Buffers(raw, swizzled((count, STEP, tiles.n), jnp.bfloat16))
    # The readers commit by themselves, while their wgmmas still run.
    return Ring.scratch(
        buffers, count, copies=len(raw), readers=tiles.m // ROWS, commits=False, prepares=True
    )


def body(
    tiles: GpuMXTiles,
    lhs_type: DTypeLike,
    adds: bool,
    operands: Operands,
    scales: Scales,
    out: Any,
    ring: Ring,
) -> None:
    """Writes one tile of `out` [m / 2, 2, n], or `adds` to it."""
    steps, computers = ceil_div(operands.rhs.shape[0], STEP), tiles.m // ROWS
    corner = lax.axis_index("row") * (tiles.m // 2), lax.axis_index("column") * tiles.n

    @pl.when(warpgroup() == computers)
    def load() -> None:
        if computers > 1:
            give_registers(_LOADER_REGISTERS)
        _load(tiles, steps, operands, corner, ring)

    @pl.when(warpgroup() < computers)
    def compute() -> None:
        if computers > 1:
            take_registers(_LOADER_REGISTERS)
        first_pair, most = corner[0] + warpgroup() * _PAIRS, TENSOR_CORE_ROWS // STEP
        is_inside, has_one_part = first_pair < out.shape[0], steps <= most

        def one_part(part: Any, slot: jax.Array) -> jax.Array:
            left = steps - part * most
            count = steps if has_one_part else jnp.minimum(most, left)
            halves, slot = _multiply(tiles, lhs_type, count, left, ring, slot)
            store = functools.partial(_store, out, first_pair, corner[1], halves)
            if adds or has_one_part:
                pl.when(is_inside)(functools.partial(store, adds))
            else:
                pl.when(is_inside & (part == 0))(functools.partial(store, False))
                pl.when(is_inside & (part > 0))(functools.partial(store, True))
            return slot

        if has_one_part:
            one_part(0, jnp.int32(0))
        else:
            lax.fori_loop(0, ceil_div(steps, most), one_part, jnp.int32(0))

        @pl.when(is_inside)
        def _() -> None:
            own = pl.ds(first_pair, _PAIRS), corner[1], tiles.n
            sides = operands.pairs, lhs_type, operands.rhs, operands.rhs.dtype
            add_extreme_blocks(scales, *sides, out, *own)


def _load(tiles: GpuMXTiles, steps: int, operands: Operands, corner: Any, ring: Ring) -> None:
    def fetch(step: jax.Array, slot: jax.Array) -> None:
        rows, blocks = pl.ds(step * STEP, STEP), pl.ds(step * _BLOCKS, _BLOCKS)
        pairs, columns = pl.ds(corner[0], tiles.m // 2), pl.ds(corner[1], tiles.n)
        windows = (rows, pairs), (blocks, slice(None), pairs), (rows, columns), (blocks, columns)
        for source, window, target in zip(operands, windows, ring.buffers.raw, strict=True):
            ring.copy(slot, source.at[window], target.at[slot])

    def decode(step: jax.Array, slot: jax.Array) -> None:
        ring.wait(slot)
        _decode_rhs(ring.buffers, slot)
        ring.publish(slot)
        later = step - _LAG + tiles.stages

        @pl.when((step >= _LAG) & (later < steps))
        def refill() -> None:
            earlier = jnp.where(slot < _LAG, slot + tiles.stages, slot) - _LAG
            ring.claim(earlier)
            fetch(later, earlier)

    ring.go_round(min(tiles.stages, steps), fetch, jnp.int32(0))
    ring.go_round(steps, decode, jnp.int32(0))


def _decode_rhs(buffers: Buffers, slot: jax.Array) -> None:
    for block in range(_BLOCKS):
        rows = pl.ds(block * BLOCK, BLOCK)
        elements = _read(buffers.raw.rhs.at[slot, rows], _WIDE)
        factors = _read(buffers.raw.rhs_factors.at[slot, block], _WIDE.reduce(0))
        factors = lax.broadcast_in_dim(factors, elements.shape, (1,))
        buffers.decoded[slot, rows] = _scaled(elements, factors)


def _multiply(
    tiles: GpuMXTiles, lhs_type: DTypeLike, steps: Any, left: Any, ring: Ring, slot: jax.Array
) -> Any:
    """This warpgroup's even and odd rows, over `steps` of those `left`; and the next slot."""
    own = pl.ds(warpgroup() * _PAIRS, _PAIRS)
    raw, decoded = ring.buffers

    def accumulate(*halves: Any) -> tuple[list[jax.Array], jax.Array]:
        def multiply(step: jax.Array, slot: jax.Array) -> None:
            ring.wait(slot)
            pairs = plgpu.load(raw.pairs.at[slot, :, own].T, layout=plgpu.Layout.WGMMA)
            for parity, half in enumerate(halves):
                bits = byte_of(pairs, parity, interpret=tiles.interpret)
                factors = _lhs_factors(raw.lhs_factors.at[slot, :, parity, own])
                lhs = _scaled(lax.bitcast_convert_type(bits, lhs_type), factors)
                if parity == 0:
                    ring.wait_published(slot)
                plgpu.wgmma(half, lhs, decoded.at[slot])
            plgpu.commit_smem()  # orders the loads above before the stage's next copies
            # `wgmma` reads the stage until here. Meanwhile the other warpgroup decodes.
            plgpu.wgmma_wait(0)
            refilled = step + tiles.stages < left
            pl.when(refilled)(lambda: ring.release(slot))

        following = ring.go_round(steps, multiply, slot)
        return [half[...] for half in halves], following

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
