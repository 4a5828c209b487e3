"""The share of matrix-unit slots that the MX matmul's TPU kernel fills, at k 4096, m = n = 2048."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

import jaxaclnn
from benchmarks import compilers, timing
from benchmarks.mx_matmul import K, M, shapes
from benchmarks.mx_matmul_kernels import TPU
from benchmarks.static import schedule
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.mx.problem import Problem
from jaxaclnn.mx.tpu.tiles import default_tiles

TARGET = 0.75
UNIT = 2**27  # multiply-adds


def main() -> None:
    for chip in ("v5e", "v6e"):
        kind = Chip(compilers.devices(chip)[0].device_kind)
        tiles = default_tiles(kind, Problem(*shapes()))
        timing.heading(f"MXFP8 matmul on {chip}, k {K}, m = n = {M}, {tiles} (static)")
        for dtype in (jnp.float8_e4m3fn, jnp.float8_e5m2):
            (blocks,) = schedule.kernels(chip, jaxaclnn.mx_matmul_add, *shapes(dtype)).values()
            report(f"ours, {jnp.dtype(dtype)}", blocks, tiles.m * tiles.n * tiles.k, TARGET)
        acc, setting = shapes()[0], TPU.peer_settings[0]
        operands = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((M, K), (K, M)))
        peer = functools.partial(TPU.peer, setting)
        (blocks,) = schedule.kernels(chip, peer, acc, *operands).values()
        report("JAX's Pallas matmul, bfloat16", blocks, math.prod(setting), None)


def report(label: str, blocks: list[Any], multiply_adds: int, least: float | None) -> None:
    """Reports the slowest kind of step: the one that starts a sum, or those that follow."""
    step = max(schedule.with_matmuls(blocks), key=lambda block: block.bundles)
    detail = f"{step.bundles * UNIT / multiply_adds:.0f} bundles per 2^27 MACs"
    timing.line(f"{label}: slots filled", step.filled(), detail, least=least)
