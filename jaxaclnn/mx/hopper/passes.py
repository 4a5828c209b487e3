"""Lays the operands out for the Hopper kernel, and launches it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxaclnn.core.numerics import ceil_div, round_up
from jaxaclnn.core.transforms import varying_axes
from jaxaclnn.mx import extremes
from jaxaclnn.mx.format import BLOCK, MXArray, bits_of, factor_of
from jaxaclnn.mx.hopper import kernel
from jaxaclnn.mx.hopper.extreme_blocks import Scales, in_pairs
from jaxaclnn.mx.hopper.tiles import ROWS, STEP, STRIP, GpuMXTiles, fitted
from jaxaclnn.mx.problem import Problem
from jaxaclnn.pallas.gpu import launch, require_interpreter


def forward(problem: Problem, tiles: GpuMXTiles) -> jax.Array:
    acc, lhs, rhs = problem
    m, n = lhs.shape[1], rhs.shape[1]
    tiles = fitted(tiles, m, n)
    rows, columns = round_up(m, ROWS), round_up(n, STRIP)
    warpgroups = tiles.m // ROWS + 1
    if tiles.interpret:
        require_interpreter(warpgroups)
    ordinary = extremes.by_elements(lhs, rhs)
    operands = _operands(
        extremes.muted(lhs, ordinary), extremes.muted(rhs, ordinary), rows, columns
    )
    scales = Scales.of(~ordinary, lhs, rhs, rows, columns)
    # Pallas refuses to update an array that varies over the axes of a `shard_map`.
    in_place = acc is not None and acc.shape == (rows, columns) and not varying_axes(acc)
    run = functools.partial(
        launch,
        functools.partial(kernel.body, tiles, lhs.elements.dtype, in_place),
        name="mx_matmul",
        grid={"row": ceil_div(m, tiles.m), "column": ceil_div(n, tiles.n)},
        warpgroups=warpgroups,
        scratch_shapes=[kernel.scratch(tiles, rhs.elements.dtype)],
        interpret=tiles.interpret,
    )
    by_parity = rows // 2, 2, columns
    if acc is not None and in_place:

        def add_to(total: Any) -> None:
            run([operands, scales, total])

        # Not `jax.new_ref`, which JAX cannot discharge from inside a `custom_jvp`.
        return pl.run_state(add_to)(acc.reshape(by_parity)).reshape(m, n)
    # Padding the accumulator would copy it in and out; XLA's sum is in place.
    product = run([operands, scales], out_shape=jax.ShapeDtypeStruct(by_parity, jnp.float32))
    product = product.reshape(rows, columns)[:m, :n]
    return product if acc is None else acc + product


def _operands(lhs: MXArray, rhs: MXArray, m: int, n: int) -> kernel.Operands:
    """TMA reads zeros past an array's end, so the elements are copied only to align them."""
    k = round_up(max(lhs.shape[0], STEP), 8)  # shared memory is tiled by 8 rows
    blocks = ceil_div(k, BLOCK)
    lhs_factors, rhs_factors = (
        factor_of(_padded(x.scales, blocks, columns)).astype(jnp.bfloat16)
        for x, columns in ((lhs, m), (rhs, n))
    )
    return kernel.Operands(
        in_pairs(bits_of(_padded(lhs.elements, k, m))),
        lhs_factors.reshape(blocks, m // 2, 2).swapaxes(1, 2),
        _padded(rhs.elements, k, n),
        rhs_factors,
    )


def _padded(x: jax.Array, rows: int, columns: int) -> jax.Array:
    return jnp.pad(x, ((0, rows - x.shape[0]), (0, columns - x.shape[1])))
