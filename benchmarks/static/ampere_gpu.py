"""The `pallas_ampere` kernels on an A100: whether the tensor cores set their pace.

A quarter of a multiprocessor takes 8 clocks for an `mma`. In that time it can issue 8
instructions, and its share of shared memory can move 256 bytes.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape

import jaxaclnn
from benchmarks import compilers, paged, timing
from benchmarks.static import ptx, whole_call_gpu
from benchmarks.static.whole_call_gpu import Call
from jaxaclnn.attention.paged.kernels.limits import GPU_ROWS

INSTRUCTIONS, SHARED_BYTES = 8, 256  # in the time of an mma
BYTES_A_CLOCK = 2039 / 1.41 / compilers.GPUS["a100"][2]  # from memory, for one multiprocessor


def attention(size: int) -> Call:
    call = whole_call_gpu.attention_training()
    *matrices, offsets = call.arguments
    return Call(call.function, (*(x.update(shape=(*x.shape[:2], size)) for x in matrices), offsets))


def quantized(bits: int, groups: int = 1, m: int = 16384, k: int = 2048, n: int = 7168) -> Call:
    scale = Shape((32, groups, n), "f4")
    weights = jaxaclnn.Int8Weights(Shape((32, k, n), "i1"), scale)
    if bits == 4:
        weights = jaxaclnn.Int4Weights(Shape((32, k, n // 8), "i4"), scale)
    return Call(jaxaclnn.grouped_matmul, (Shape((m, k), "i1"), weights, Shape((32,), "i4")))


CALLS: dict[str, Callable[[], Call]] = {
    "attention, heads of 128": functools.partial(attention, 128),
    "attention, heads of 64": functools.partial(attention, 64),
    "int4 weights": functools.partial(quantized, 4),
    "int4 weights in groups of 128": functools.partial(quantized, 4, 16),
    "int8 weights": functools.partial(quantized, 8),
    "bfloat16 experts": whole_call_gpu.layer_training,
}


def main() -> None:
    timing.heading("The mma kernels on an A100: clocks over those of the tensor cores (static)")
    for label, make in CALLS.items():
        call = make()
        for kernel in ptx.kernels(call.function, *call.arguments, chip="a100"):
            if kernel.loops:
                pace(f"{label}: {kernel.name.removeprefix('jaxaclnn_ampere_')}", kernel)
    timing.heading("Paged decoding on an A100: instructions over the clocks of reading (static)")
    for cache in map(jnp.dtype, (jnp.bfloat16, jnp.float8_e4m3fn)):
        (kernel,) = ptx.kernels(jaxaclnn.paged_attention, *paged.shapes(cache=cache), chip="a100")
        loop = kernel.inner_loop
        clocks = loop.multiply_adds / GPU_ROWS * cache.itemsize / BYTES_A_CLOCK
        detail = f"{loop.instructions} in {clocks:.0f}"
        timing.line(f"heads of 128, {cache}, pages of 16", loop.instructions / clocks, detail)
        print(f"    {ptx.describe(kernel)}")
    whole_call_gpu.main("a100")


def pace(label: str, kernel: ptx.Kernel) -> None:
    loop = kernel.inner_loop
    print(f"  {label}\n    {ptx.describe(kernel)}")
    for name, unit, count, most in (
        ("issuing", "instructions", loop.instructions, INSTRUCTIONS),
        ("shared memory", "bytes", loop.shared_bytes, SHARED_BYTES),
    ):
        each = count / loop.mix["mma"]
        timing.line(f"  {name}", each / most, f"{each:.1f} {unit} an mma", most=1)
