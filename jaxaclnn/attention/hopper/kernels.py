"""The Hopper kernels, as the passes call them."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxaclnn.attention.formula.scores import Scoring
from jaxaclnn.attention.gpu import passes
from jaxaclnn.attention.gpu.jobs import ALIGNMENT, Arrays, Side
from jaxaclnn.attention.hopper import backward as backward_kernels
from jaxaclnn.attention.hopper import forward as forward_kernel
from jaxaclnn.attention.hopper import pipeline, schedule
from jaxaclnn.attention.hopper.tiles import TILE, WIDTH_MULTIPLE, GpuAttentionTiles
from jaxaclnn.core.numerics import round_up


@dataclass(frozen=True)
class _Kernels:
    tiles: GpuAttentionTiles
    scoring: Scoring
    heads: int
    group: int

    def sums_jointly(self, depth: int, width: int) -> bool:
        return depth + width <= passes.WIDEST_JOINT_SUM

    def matrix(self, x: jax.Array) -> jax.Array:
        """Padded as copies into wgmma's layout need. They read zeros past the last row."""
        rows = max(round_up(len(x), ALIGNMENT), TILE)
        return jnp.pad(x, ((0, rows - len(x)), (0, 0), (0, -x.shape[2] % WIDTH_MULTIPLE)))

    def forward(self, rows: Side, inputs: Arrays, outputs: Arrays) -> Arrays:
        # The interpreter takes two blocks' writes to their own registers for a race.
        step, blocks = self.tiles.forward_keys, 1 if self.tiles.interpret else self.tiles.blocks
        kernel = forward_kernel.kernel(self.scoring, self.group, step, inputs)
        jobs = schedule.plan(rows, step, heads=self.heads, group=self.group, blocks=blocks)
        return pipeline.run(kernel, jobs, inputs, outputs, self.tiles)

    def query_gradient(self, rows: Side, inputs: Arrays, outputs: Arrays) -> Arrays:
        step, blocks = self.tiles.backward_keys, self.tiles.blocks
        kernel = backward_kernels.query_kernel(self.scoring, self.group, step, inputs)
        jobs = schedule.plan(rows, step, heads=self.heads, group=self.group, blocks=blocks)
        return pipeline.run(kernel, jobs, inputs, outputs, self.tiles)

    def key_gradients(self, keys: Side, inputs: Arrays, outputs: Arrays) -> Arrays:
        step, blocks = self.tiles.backward_rows, self.tiles.blocks
        kernel = backward_kernels.key_kernel(self.scoring, self.group, step, inputs, list(outputs))
        jobs = schedule.plan(keys, step, heads=self.heads // self.group, group=1, blocks=blocks)
        return pipeline.run(kernel, jobs, inputs, outputs, self.tiles)


forward = functools.partial(passes.forward, _Kernels)
backward = functools.partial(passes.backward, _Kernels)
