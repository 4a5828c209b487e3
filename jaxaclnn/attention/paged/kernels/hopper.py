"""The GPU kernel's loads and products on Hopper."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.attention.hopper import products
from jaxaclnn.attention.hopper.tiles import GpuAttentionTiles
from jaxaclnn.attention.paged.kernels import gpu as kernel
from jaxaclnn.attention.paged.kernels.limits import GPU_ROWS, hopper_stages, strip_width
from jaxaclnn.attention.paged.problem import Paging
from jaxaclnn.attention.problem import Operands, Problem, Result
from jaxaclnn.pallas import gpu


class _Memory(NamedTuple):
    query: Any
    query_arrived: Any
    stages: Any
    arrived: Any

    def begin(self) -> None:
        pass

    def load_query(self, query: Any, head: jax.Array, rows: Any) -> None:
        plgpu.copy_gmem_to_smem(query.at[head, rows], self.query, self.query_arrived)

    def await_query(self) -> None:
        plgpu.barrier_wait(self.query_arrived)

    def fetch(
        self, slot: Any, wanted: Any, pools: Sequence[Any], head: Any, runs: kernel.Runs
    ) -> None:
        @pl.when(wanted)
        def _() -> None:
            found = runs()
            size = self.stages[0].shape[1] // len(found)
            for offset, (row, is_used) in found.items():
                # A copy from past the pool's end gives zeros and reads nothing.
                row = pl.multiple_of(jnp.where(is_used, row, pools[0].shape[0]), size)
                for pool, stages in zip(pools, self.stages, strict=True):
                    source, target = pool.at[pl.ds(row, size), head], stages.at[slot, offset:]
                    plgpu.copy_gmem_to_smem(source, target.at[:size], self.arrived.at[slot])

    def await_step(self, slot: jax.Array) -> None:
        plgpu.barrier_wait(self.arrived.at[slot])

    def read(self, strip: Any) -> jax.Array:
        return plgpu.load(strip, layout=plgpu.Layout.WGMMA)

    def widen(self, narrow: Any, wide: Any, dtype: Any) -> None:
        x = self.read(narrow).astype(jnp.float16)  # the chip widens FP8 to nothing else
        wide[...] = x if x.dtype == wide.dtype else x.astype(jnp.float32).astype(wide.dtype)

    def publish(self) -> None:
        plgpu.commit_smem()

    def dots(self, keys: Any) -> jax.Array:
        return products.during_dots(self.query, keys, products.finished)

    def add_product(self, total: jax.Array, weights: jax.Array, values: Any) -> jax.Array:
        return products.add_products((total, weights, values))[0]

    def finish(self) -> None:
        pass


def forward(
    problem: Problem, operands: Operands, paging: Paging, tiles: GpuAttentionTiles
) -> Result:
    query, keys, stages = operands.query, tiles.forward_keys, hopper_stages(tiles, operands)
    swizzled = functools.partial(gpu.swizzled, widest=2 * strip_width(*operands[1:3]))
    copies = 2 * keys // math.gcd(keys, paging.page_size)
    memory = _Memory(
        swizzled((GPU_ROWS, query.shape[2]), query.dtype),
        plgpu.Barrier(),
        [swizzled((stages, keys, x.shape[2]), x.dtype) for x in operands[1:3]],
        plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
    )
    family = kernel.Family("paged_attention", keys, stages, memory, lambda matrix: matrix)
    return kernel.forward(family, problem, operands, paging, tiles)
