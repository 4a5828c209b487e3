"""The W4A8 kernel's resources beside those of JAX's ragged dot in bfloat16, on an H100.

A warp's instructions are set against the clocks that its warpgroup's wgmmas take at the tensor
cores' peak. Its scheduler issues one a clock, so below 1 they can hide behind the matmuls.
"""

import functools

import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape

from benchmarks import timing
from benchmarks.grouped_matmul_calls import PRODUCTION, K, N, plain, shapes
from benchmarks.grouped_matmul_gpu import PEER_BLOCKS, TARGET_BYTES_PER_SECOND, peer
from benchmarks.static import ptx
from jaxaclnn import chips
from jaxaclnn.moe.gpu.tiles import default_tiles
from jaxaclnn.moe.problem import Problem

# One multiprocessor's multiply-adds in a clock, and the clocks of all of them in a second.
BFLOAT16_PEAK, INT8_PEAK, CLOCKS = 2048, 4096, 132 * 1.75e9


def load(kernel: ptx.Kernel, peak: int) -> float:
    return kernel.inner_loop.instructions * peak / kernel.inner_loop.multiply_adds


def own_kernel(rows: int, groups: int) -> ptx.Kernel:
    (kernel,) = ptx.kernels(plain, *shapes(PRODUCTION, rows, groups))
    scales = "one scale group" if groups == 1 else f"scale groups of {K // groups}"
    print(f"  ours, {rows} rows, {scales}: {ptx.describe(kernel)}")
    return kernel


def prefill() -> None:
    rows, experts = PRODUCTION.prefill_rows, PRODUCTION.experts
    floats = Shape((rows, K), jnp.bfloat16), Shape((experts, K, N), jnp.bfloat16)
    for block in PEER_BLOCKS[:2]:
        (kernel,) = ptx.kernels(functools.partial(peer, block), *floats, Shape((experts,), "i4"))
        print(f"  JAX's ragged dot, blocks of {block}: {ptx.describe(kernel)}")
        timing.line("instructions over bfloat16 tensor clocks", load(kernel, BFLOAT16_PEAK), "")
    for groups in (1, K // 128):
        kernel = own_kernel(rows, groups)
        timing.line("instructions over int8 tensor clocks", load(kernel, INT8_PEAK), "")


def decode() -> None:
    weights, x, sizes, *_ = shapes(PRODUCTION, PRODUCTION.decode_rows)
    rows = default_tiles(chips.H100, Problem(x, weights, sizes)).rows
    for groups in (1, K // 128):
        loop = own_kernel(PRODUCTION.decode_rows, groups).inner_loop
        clocks = loop.multiply_adds / rows / 2 * CLOCKS / TARGET_BYTES_PER_SECOND
        label = f"instructions over the clocks that {TARGET_BYTES_PER_SECOND / 1e12} TB/s allows"
        timing.line(label, loop.instructions / clocks, "")


def main() -> None:
    timing.heading(f"Grouped matmul on an H100, static figures, {PRODUCTION}")
    prefill()
    decode()
