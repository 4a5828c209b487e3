"""The paged Hopper kernel's inner loop, against the time that its pages take to arrive."""

import jax.numpy as jnp

import jaxaclnn
from benchmarks import compilers, timing
from benchmarks.paged import shapes
from benchmarks.static import ptx
from jaxaclnn.attention.hopper.tiles import SHARE

BYTES_A_CLOCK = 3350 / 1.755 / compilers.GPUS["h100"][2]  # for one multiprocessor


def main() -> None:
    timing.heading("Paged decoding on an H100: instructions over the clocks of reading (static)")
    for size, cache, page_size in [
        (128, jnp.bfloat16, 16),
        (128, jnp.bfloat16, 256),
        (64, jnp.bfloat16, 16),
        (128, jnp.float8_e4m3fn, 16),
    ]:
        arrays = shapes(sizes=(size, size), cache=cache, page_size=page_size)
        (kernel,) = ptx.kernels(jaxaclnn.paged_attention, *arrays)
        loop = kernel.inner_loop
        clocks = loop.multiply_adds / SHARE * jnp.dtype(cache).itemsize / BYTES_A_CLOCK
        label = f"heads of {size}, {jnp.dtype(cache)}, pages of {page_size}"
        timing.line(label, loop.instructions / clocks, f"{loop.instructions} in {clocks:.0f}")
        print(f"    {ptx.describe(kernel)}")
