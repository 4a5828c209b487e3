"""The kernels' resources beside those of JAX's ragged dots in bfloat16, on an H100.

A warp's instructions are set against the clocks that its warpgroup's wgmmas take at the tensor
cores' peak. Its scheduler issues one a clock, so below 1 they can hide behind the matmuls.
"""

import functools
import itertools
import math
import re
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape
from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu, transposed_ragged_dot_mgpu

from benchmarks import timing
from benchmarks.grouped_matmul_calls import PRODUCTION, K, N, plain, shapes
from benchmarks.grouped_matmul_gpu import PEER_BLOCKS, TARGET_BYTES_PER_SECOND, peer
from benchmarks.static import formats, ptx
from jaxaclnn import grouped_matmul
from jaxaclnn.dispatch import chips
from jaxaclnn.moe.hopper.tiles import default_tiles
from jaxaclnn.moe.problem import Problem
from jaxaclnn.moe.weights import described

# One multiprocessor's multiply-adds in a clock, and the clocks of all of them in a second.
BFLOAT16_PEAK, INT8_PEAK, CLOCKS = 2048, 4096, 132 * 1.75e9
# Instructions of which a scheduler has units for half a warp, so that each takes two clocks.
HALF_RATE = {
    "logic": r"LOP3|SHF|PRMT|F2F|IADD|LEA|(and|or|xor|lop3|shl|shr|prmt|cvt)\.",
    "pairs": r"H(ADD|MUL|FMA)2|IMAD|fma.*x2",
}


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
    rows = default_tiles(chips.H100, Problem(x, described(weights), sizes)).rows
    for groups in (1, K // 128):
        loop = own_kernel(PRODUCTION.decode_rows, groups).inner_loop
        clocks = loop.multiply_adds / rows / 2 * CLOCKS / TARGET_BYTES_PER_SECOND
        label = f"instructions over the clocks that {TARGET_BYTES_PER_SECOND / 1e12} TB/s allows"
        timing.line(label, loop.instructions / clocks, "")


def clocks_of(loop: ptx.Loop) -> dict[str, float]:
    """What a pass of a warpgroup takes of each thing that could set its pace."""
    half_rate = {
        name: 2 * sum(count for opcode, count in loop.opcodes.items() if re.match(start, opcode))
        for name, start in HALF_RATE.items()
    }
    return {"issue": loop.instructions, "wgmma": loop.multiply_adds / BFLOAT16_PEAK, **half_rate}


def decoding_pace(name: str) -> tuple[float, str]:
    """The bytes a second that the inner loop keeps up with, one row an expert, and its limit."""
    experts = formats.EXPERTS["DeepSeek-V3 up"]
    call = formats.product(formats.FORMATS[name].shapes(experts), experts.count)
    _, x, weights, sizes = call
    (kernel,) = ptx.kernels(*call)
    packed = jax.eval_shape(described, weights)
    rows = default_tiles(chips.H100, Problem(x, packed, sizes)).rows
    stored = sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(weights))
    read = kernel.inner_loop.multiply_adds / rows * stored / math.prod(experts)
    limit, clocks = max(clocks_of(kernel.inner_loop).items(), key=lambda item: item[1])
    return read / clocks * CLOCKS, limit


def published_formats() -> None:
    print(f"  bfloat16 rows, decoding: clocks over those of {TARGET_BYTES_PER_SECOND / 1e12} TB/s")
    for name in formats.FORMATS:
        pace, limit = decoding_pace(name)
        detail = f"{limit}: up to {pace / 1e12:.1f} TB/s"
        timing.line(f"  {name}", TARGET_BYTES_PER_SECOND / pace, detail, most=1)
    print("  bfloat16 rows, prefill: instructions over tensor clocks")
    experts = formats.EXPERTS["DeepSeek-V3 up"]
    for name, transposed in itertools.product(("MXFP4", "FP8 in blocks"), (False, True)):
        weights, m = formats.FORMATS[name].shapes(experts), experts.count * formats.ROWS["prefill"]
        (kernel,) = ptx.kernels(*formats.product(weights, m, transposed))
        timing.line(f"  {name}{', transposed' * transposed}", load(kernel, BFLOAT16_PEAK), "")


def floats() -> None:
    """Each of our three products beside the peer's with the blocks that suit it best."""
    rows, sizes = PRODUCTION.prefill_rows, Shape((PRODUCTION.experts,), "i4")
    x, d_out = Shape((rows, K), jnp.bfloat16), Shape((rows, N), jnp.bfloat16)
    weights = Shape((PRODUCTION.experts, K, N), jnp.bfloat16)

    def gradient(place: int, x: Any, weights: Any, sizes: Any, d_out: Any) -> Any:
        pull_back = jax.vjp(lambda *xw: grouped_matmul(*xw, sizes), x, weights)[1]
        return pull_back(d_out.astype(jnp.float32))[place]

    def theirs(dot: Any, block: tuple[int, ...], lhs: Any, rhs: Any) -> ptx.Kernel:
        options = dict(zip(("block_m", "block_n", "block_k"), block, strict=True))
        call = functools.partial(dot, max_concurrent_steps=3, grid_block_n=4, **options)

        def traced(lhs: Any, rhs: Any, sizes: Any) -> Any:  # one of them asks the device for this
            with mock.patch.object(jax, "devices", lambda: [SimpleNamespace(core_count=132)]):
                return call(lhs, rhs, group_sizes=sizes)

        return ptx.kernels(traced, lhs, rhs, sizes)[0]

    ragged = ragged_dot_mgpu.ragged_dot
    for name, ours, dot, operands in (
        ("forward", lambda *xs: grouped_matmul(*xs[:3]), ragged, (x, weights)),
        (
            "transposed",
            functools.partial(gradient, 0),
            functools.partial(ragged, transpose_rhs=True),
            (d_out, weights),
        ),
        (
            "weight gradient",
            functools.partial(gradient, 1),
            transposed_ragged_dot_mgpu.transposed_ragged_dot,
            (x, d_out),
        ),
    ):
        (own,) = ptx.kernels(ours, x, weights, sizes, d_out)
        peers = (theirs(dot, block, *operands) for block in PEER_BLOCKS[:2])
        best = min(peers, key=lambda kernel: load(kernel, BFLOAT16_PEAK))
        print(
            f"  bfloat16, {name}\n    ours:  {ptx.describe(own)}\n    JAX's: {ptx.describe(best)}"
        )
        a, b = (load(kernel, BFLOAT16_PEAK) for kernel in (own, best))
        timing.line("  instructions for equal work", a / b, f"{a:.3f} and {b:.3f} a clock", most=1)


def main() -> None:
    timing.heading(f"Grouped matmul on an H100, static figures, {PRODUCTION}")
    prefill()
    decode()
    published_formats()
    floats()
