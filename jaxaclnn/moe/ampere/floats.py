"""The kernels for 16-bit floats: the product, either way round, and the weights' gradient."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.core.numerics import ceil_div, padded_to
from jaxaclnn.moe.ampere import blocks
from jaxaclnn.moe.ampere.blocks import Stream
from jaxaclnn.moe.ampere.tiles import COLUMNS, ROWS_AT_ONCE, FloatGeometry, gradient_stages
from jaxaclnn.moe.ampere.tiles import AmpereGroupedMatmulTiles as Tiles
from jaxaclnn.moe.gpu import gains
from jaxaclnn.moe.gpu.products import Product
from jaxaclnn.moe.gpu.schedule import Tile, plan_tiles
from jaxaclnn.moe.problem import Problem
from jaxaclnn.pallas import gpu, mma
from jaxaclnn.pallas.copies import Copies, Copy
from jaxaclnn.pallas.inline import Window

_CHUNK = 8  # the floats in 16 bytes, which rows are padded to


class _Operands(NamedTuple):
    x: Any  # [m, k]
    weights: Any  # [e, k, n], or [e, n, k]
    factors: Any  # float32 [m and a tile more], or None


def laid_out(problem: Problem, tiles: Tiles) -> Product:
    assert isinstance(problem.weights, jax.Array)
    geometry, m = FloatGeometry(tiles, problem.transposed), len(problem.x)
    x, factors = gains.narrowed_rows(problem, geometry.tile_rows)
    operands = _Operands(padded_to(x, _CHUNK), problem.padded(problem.weights, _CHUNK), factors)
    schedule = plan_tiles(problem.offsets, m, geometry.tile_rows, alignment=1)
    shape = m, problem.columns + -problem.columns % _CHUNK
    return Product(schedule, operands, geometry, _launch, shape)


def _launch(call: Product, out: jax.ShapeDtypeStruct, clears: bool) -> jax.Array:
    geometry, dtype = call.geometry, call.operands.x.dtype
    stages, depth = geometry.tiles.stages, geometry.tiles.depth // dtype.itemsize
    matrix = (COLUMNS, depth) if geometry.transposed else (depth, COLUMNS)
    buffers = {
        "x": jax.ShapeDtypeStruct((stages, max(geometry.tile_rows, ROWS_AT_ONCE), depth), dtype),
        "weights": jax.ShapeDtypeStruct((stages, *matrix), dtype),
    }
    compute = functools.partial(_product, geometry)
    return blocks.launch("float_grouped_matmul", compute, buffers, {}, call, out, clears)


def _product(
    geometry: FloatGeometry, operands: _Operands, tile: Tile, out: Any, copies: Copies
) -> None:
    (x, weights), interpret = (
        (copies.buffers[n] for n in ("x", "weights")),
        geometry.tiles.interpret,
    )
    rows, warps, depth, k = geometry.tile_rows, geometry.row_warps, x.shape[2], operands.x.shape[1]
    matrix, left = operands.weights.at[tile.expert_in(operands.weights)], tile.column_tile * COLUMNS
    own_rows = jnp.minimum(tile.stop - tile.top, rows)

    def fill(step: Any, slot: Any, copy: Copy) -> None:
        first = step * depth
        top, side = (left, first) if geometry.transposed else (first, left)
        copy("x", slot, Window(operands.x, tile.top, first, own_rows, k - first))
        rest = matrix.shape[0] - top, matrix.shape[1] - side
        copy("weights", slot, Window(matrix, top, side, *rest))

    def multiply(slot: jax.Array, total: jax.Array) -> jax.Array:
        rhs = weights.at[slot].T if geometry.transposed else weights.at[slot]
        factors = mma.left(x.at[slot, :rows], warps), mma.right(rhs, warps)
        return mma.add_product(total, *factors, interpret, row_warps=warps)

    stream, layout = Stream(copies, x.shape[0], fill), mma.sums_layout(warps)
    total = stream.fold(pl.cdiv(k, depth), multiply, mma.zeros((rows, COLUMNS), row_warps=warps))
    if operands.factors is not None:
        own = operands.factors.at[pl.ds(tile.top, rows)]
        factors = plgpu.load(own, layout=layout.reduce(1), optimized=False)
        total *= lax.broadcast_in_dim(factors, total.shape, (0,))
    place = tile.out_tile * COLUMNS
    window = Window(out, tile.top, place, own_rows, _unless_whole(out.shape[1], place))
    mma.store(window, total.astype(out.dtype), layout, interpret)


def weight_gradient(problem: Problem, d_rows: jax.Array, tiles: Tiles) -> jax.Array:
    """A block sums all of an expert's rows, in order; one without rows takes no step."""
    (e, k, n), dtype, factors = problem.weights.shape, problem.x.dtype, None
    if d_rows.dtype != dtype:
        d_rows, factors = gains.by_expert(d_rows, dtype, problem.offsets)
    matrices = {"x": padded_to(problem.x, _CHUNK), "d_rows": padded_to(d_rows, _CHUNK)}
    stages = jax.ShapeDtypeStruct((gradient_stages(tiles), ROWS_AT_ONCE, COLUMNS), dtype)
    out = gpu.launch(
        functools.partial(_gradient, tiles.interpret),
        [problem.offsets, matrices, factors],
        name="ampere_grouped_matmul_weight_gradient",
        out_shape=jax.ShapeDtypeStruct((e, k, matrices["d_rows"].shape[1]), dtype),
        grid={"tile": e * ceil_div(k, COLUMNS) * ceil_div(n, COLUMNS)},
        scratch_shapes=[Copies.scratch(dict.fromkeys(matrices, stages), tiles.interpret)],
        interpret=tiles.interpret,
        reduction_scratch_bytes=0,
    )
    return out[:, :, :n]


def _gradient(
    interpret: bool, offsets: Any, matrices: Any, factors: Any, out: Any, copies: Copies
) -> None:
    (x, d_rows), warps = (copies.buffers[name] for name in ("x", "d_rows")), 2
    number, (down, across) = lax.axis_index("tile"), (pl.cdiv(n, COLUMNS) for n in out.shape[1:])
    expert, place = lax.div(number, down * across), lax.rem(number, down * across)
    top, left = lax.div(place, across) * COLUMNS, lax.rem(place, across) * COLUMNS
    start, stop = offsets[expert], offsets[expert + 1]

    def fill(step: Any, slot: Any, copy: Copy) -> None:
        row = start + step * ROWS_AT_ONCE
        for name, first in ("x", top), ("d_rows", left):
            columns = _unless_whole(matrices[name].shape[1], first)
            copy(name, slot, Window(matrices[name], row, first, stop - row, columns))

    def multiply(slot: jax.Array, total: jax.Array) -> jax.Array:
        operands = mma.left(x.at[slot].T, warps), mma.right(d_rows.at[slot], warps)
        return mma.add_product(total, *operands, interpret, row_warps=warps)

    zeros = mma.zeros((COLUMNS, COLUMNS), row_warps=warps)
    total = Stream(copies, x.shape[0], fill).fold(
        pl.cdiv(stop - start, ROWS_AT_ONCE), multiply, zeros
    )
    if factors is not None:
        total *= factors[expert]
    window = Window(
        out.at[expert], top, left, out.shape[1] - top, _unless_whole(out.shape[2], left)
    )
    mma.store(window, total.astype(out.dtype), mma.sums_layout(warps), interpret)


def _unless_whole(width: int, left: jax.Array) -> jax.Array | None:
    """The columns from a tile's `left` on, if a tile can reach past them."""
    return width - left if width % COLUMNS else None
