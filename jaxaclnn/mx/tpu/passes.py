"""The TPU kernel: a tile of the result stays in VMEM while tiles of FP8 stream past it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxaclnn.core.numerics import ceil_div
from jaxaclnn.dispatch import chips
from jaxaclnn.mx import extremes
from jaxaclnn.mx.format import BLOCK, MXArray
from jaxaclnn.mx.problem import Problem
from jaxaclnn.mx.tpu import decode
from jaxaclnn.mx.tpu.tiles import TpuMXTiles, fitted, vmem_bytes
from jaxaclnn.pallas.tpu import launch

_TINY = 4096  # XLA may keep smaller arrays in scalar memory, and fails if told otherwise


def forward(problem: Problem, tiles: TpuMXTiles) -> jax.Array:
    acc, lhs, rhs = problem
    dots = functools.partial(_dots, fitted(tiles, lhs.shape[0], lhs.shape[1], rhs.shape[1]))
    return extremes.exactly(dots, acc, lhs, rhs, cheap_loops=True)


def _dots(tiles: TpuMXTiles, acc: jax.Array | None, lhs: MXArray, rhs: MXArray) -> jax.Array:
    (k, m), n = lhs.shape, rhs.shape[1]
    steps = ceil_div(k, tiles.k)

    def operand_specs(axis: int, columns: int) -> list[pl.BlockSpec]:
        # Backwards, so that the step which may be short is also the one that starts the sum.
        def place(*grid: jax.Array) -> tuple[jax.Array, jax.Array]:
            return steps - 1 - grid[2], grid[axis]

        return [pl.BlockSpec((rows, columns), place) for rows in (tiles.k, tiles.k // BLOCK)]

    result_spec = pl.BlockSpec((tiles.m, tiles.n), lambda row, column, step: (row, column))
    operands = [lhs.elements, lhs.scales, rhs.elements, rhs.scales]
    specs = [*operand_specs(0, tiles.m), *operand_specs(1, tiles.n)]
    # The interpreter returns an aliased result with the padding of its last tiles still on.
    aliased = acc is not None and not (tiles.interpret and (m % tiles.m or n % tiles.n))
    moved = sum(x.size for x in operands) + 4 * m * n * (1 if acc is None else 2)
    return launch(
        functools.partial(_kernel, k=k, native_e4m3=chips.traced_for((lhs, rhs)).tpu.native_e4m3),
        (),
        [*operands, acc] if tiles.interpret else jax.tree.map(_in_hbm, [*operands, acc]),
        name="mx_matmul",
        out_shape=jax.ShapeDtypeStruct((m, n), jnp.float32),
        grid=(ceil_div(m, tiles.m), ceil_div(n, tiles.n), steps),
        semantics=("parallel", "parallel", "arbitrary"),
        in_specs=[*specs, None if acc is None else result_spec],
        out_specs=result_spec,
        vmem_limit_bytes=vmem_bytes(tiles),
        interpret=tiles.interpret,
        input_output_aliases={len(operands): 0} if aliased else {},
        cost_estimate=pl.CostEstimate(flops=2 * k * m * n, transcendentals=0, bytes_accessed=moved),
    )


def _in_hbm(x: jax.Array) -> jax.Array:
    """Where XLA moves a whole array to VMEM instead, a step takes a fifth more bundles on a v6e."""
    if x.size <= _TINY:
        return x
    return pltpu.with_memory_space_constraint(x, pltpu.HBM)


def _kernel(
    lhs_ref: Any,
    lhs_codes_ref: Any,
    rhs_ref: Any,
    rhs_codes_ref: Any,
    acc_ref: Any,
    out_ref: Any,
    *,
    k: int,
    native_e4m3: bool,
) -> None:
    tile_rows = lhs_ref.shape[0]

    def add(total_ref: Any, rows: int) -> None:
        lhs = _read(lhs_ref, lhs_codes_ref, rows, native_e4m3)
        rhs = _read(rhs_ref, rhs_codes_ref, rows, native_e4m3)
        product = lax.dot_general(
            lhs, rhs, (((0,), (0,)), ((), ())), lax.Precision.DEFAULT, jnp.float32
        )
        out_ref[...] = product if total_ref is None else total_ref[...] + product

    step = pl.program_id(2)
    pl.when(step == 0)(lambda: add(acc_ref, (k - 1) % tile_rows + 1))
    if k > tile_rows:
        pl.when(step > 0)(lambda: add(out_ref, tile_rows))


def _read(elements_ref: Any, codes_ref: Any, rows: int, native_e4m3: bool) -> jax.Array:
    """The values of a tile's first `rows`, filled to a whole block with zeros.

    Columns past an array's end need no such care: they reach only results that are not stored.
    """
    blocks = ceil_div(rows, BLOCK)
    codes = codes_ref[...].astype(jnp.int32)[:blocks]
    values = decode.values(elements_ref[: blocks * BLOCK], codes, native_e4m3=native_e4m3)
    if rows % BLOCK:
        values = jnp.where(lax.broadcasted_iota(jnp.int32, values.shape, 0) < rows, values, 0)
    return values
