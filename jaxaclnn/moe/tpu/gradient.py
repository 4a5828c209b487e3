"""The gradient of float weights on a TPU: for each block of it, a walk over all the experts.

An expert's visits follow each other, so its sum stays in VMEM and is rounded once. An expert
without rows gets one visit, which only writes zeros.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxaclnn.core.numerics import ceil_div, round_up
from jaxaclnn.dispatch.chips import LANES
from jaxaclnn.moe.problem import Problem
from jaxaclnn.moe.tpu.passes import Visits, clear, for_each_tile
from jaxaclnn.moe.tpu.tiles import COLUMNS, TpuGroupedMatmulTiles, gradient_vmem_bytes
from jaxaclnn.pallas.tpu import launch


def weight_gradient(problem: Problem, d_rows: jax.Array, tiles: TpuGroupedMatmulTiles) -> jax.Array:
    (e, k, n), rows = problem.weights.shape, tiles.block_rows
    visits = plan_every_expert(problem.offsets, len(d_rows), rows)
    height, across = min(round_up(k, LANES), COLUMNS), ceil_div(n, COLUMNS)
    return launch(
        functools.partial(_kernel, tiles),
        [visits],
        [problem.x, d_rows],
        name="grouped_matmul_weight_gradient",
        out_shape=jax.ShapeDtypeStruct((e, k, n), problem.x.dtype),
        grid=(ceil_div(k, height) * across, len(visits.expert)),
        semantics=("parallel", "arbitrary"),
        in_specs=[
            pl.BlockSpec((rows, height), lambda j, i, plan: (plan.block[i], j // across)),
            pl.BlockSpec((rows, COLUMNS), lambda j, i, plan: (plan.block[i], j % across)),
        ],
        out_specs=pl.BlockSpec(
            (None, height, COLUMNS), lambda j, i, plan: (plan.expert[i], j // across, j % across)
        ),
        scratch_shapes=[pltpu.VMEM((height, COLUMNS), jnp.float32)],
        vmem_limit_bytes=gradient_vmem_bytes(tiles),
        interpret=tiles.interpret,
    )


def plan_every_expert(offsets: jax.Array, m: int, block_rows: int) -> Visits:
    """The visits in row order. Spare ones name the last expert and block again, with no rows."""
    blocks, experts = ceil_div(m, block_rows), len(offsets) - 1
    first = jnp.minimum(offsets[:-1] // block_rows, blocks - 1)
    counts = jnp.where(offsets[1:] > offsets[:-1], (offsets[1:] - 1) // block_rows + 1 - first, 1)
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    step = jnp.arange(blocks + experts - 1, dtype=jnp.int32)
    working = jnp.minimum(step, ends[-1] - 1)
    expert = (ends[None, :] <= working[:, None]).sum(1, dtype=jnp.int32)
    block = (first - (ends - counts))[expert] + working
    start, stop = (
        jnp.clip(offsets[expert + side] - block * block_rows, 0, block_rows) for side in (0, 1)
    )
    has_rows = (step < ends[-1]) & (stop > start)
    return Visits(expert, block, jnp.where(has_rows, start, 0), jnp.where(has_rows, stop, 0))


def _kernel(
    tiles: TpuGroupedMatmulTiles, visits: Visits, x: Any, d_rows: Any, out: Any, total: Any
) -> None:
    step, last = pl.program_id(1), pl.num_programs(1) - 1
    expert = visits.expert[step]
    pl.when(visits.begins_expert(step))(lambda: clear(total))

    def add(tile: pl.Slice, owned: jax.Array) -> None:
        def own(rows: Any) -> jax.Array:
            """In both operands, since zero times NaN is NaN. A v5e selects only in 32 bits."""
            return jnp.where(owned, rows[tile, :].astype(jnp.float32), 0).astype(rows.dtype)

        axes = ((0,), (0,)), ((), ())
        total[...] += lax.dot_general(own(x), own(d_rows), axes, preferred_element_type=jnp.float32)

    for_each_tile(tiles, visits, add)

    @pl.when((step == last) | (visits.expert[jnp.minimum(step + 1, last)] != expert))
    def _() -> None:
        out[...] = total[...].astype(out.dtype)
