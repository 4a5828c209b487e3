"""The MX matmul's Hopper kernel beside JAX's bfloat16 one, at k 4096 and m = n = 2048."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu

import jaxaclnn
from benchmarks import compilers, timing
from benchmarks.mx_matmul import K, M, shapes
from benchmarks.mx_matmul_kernels import GPU
from benchmarks.static import ptx


def main() -> None:
    timing.heading(f"MXFP8 matmul on an H100, k {K}, m = n = {M} (static)")
    ours = functools.partial(jaxaclnn.mx_matmul_add, implementation="pallas_gpu")
    for dtype in (jnp.float8_e4m3fn, jnp.float8_e5m2):
        (kernel,) = ptx.kernels(ours, *shapes(dtype))
        report(f"ours, {jnp.dtype(dtype)}", kernel)
    operands = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((M, K), (K, M)))
    # It would ask the default device, which here is the CPU.
    with mock.patch.object(hopper_matmul_mgpu, "get_num_sms", lambda: compilers.GPUS["h100"][2]):
        peer = functools.partial(GPU.peer, GPU.peer_settings[0])
        (kernel,) = ptx.kernels(peer, shapes()[0], *operands)
    report("JAX's hopper_matmul_mgpu, bfloat16", kernel)


def report(label: str, kernel: ptx.Kernel) -> None:
    work = kernel.inner_loop.multiply_adds
    print(f"  {label}, {work} multiply-adds a pass:\n    {ptx.describe(kernel)}", flush=True)
