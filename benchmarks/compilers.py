"""Compiles for a TPU or a GPU that is not there. Import this before JAX starts a back end.

It needs the `tpu-compiler` or the `gpu-compiler` extra. A process keeps the first GPU architecture
that it compiles for.
"""

import functools
import importlib.metadata
import multiprocessing
import os
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

from benchmarks import compat

# Without the first three, libtpu asks a cloud metadata server which TPU it is on. The last lets
# several processes load it at once, which is harmless while none of them holds a chip.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
)
jax.config.update("jax_platforms", "cpu")


class Tpu(NamedTuple):
    topology: str  # libtpu's name for a slice of them
    kind: str  # JAX's `device_kind`
    cores: int


TPUS = {
    "v5e": Tpu("v5e:2x2", "TPU v5 lite", 1),
    "v5p": Tpu("v5p:2x2x1", "TPU v5", 2),
    "v6e": Tpu("v6e:2x2", "TPU v6 lite", 1),
    "7x": Tpu("tpu7x:2x2x1", "TPU7x", 1),
}
# Name, compute capability, multiprocessors, and the most shared memory that a block can ask for.
GPUS = {
    "h100": ("NVIDIA H100 80GB HBM3", (9, 0), 132, 227 * 1024),
    "a100": ("NVIDIA A100-SXM4-80GB", (8, 0), 108, 163 * 1024),
    "l4": ("NVIDIA L4", (8, 9), 58, 99 * 1024),
    "b200": ("NVIDIA B200", (10, 0), 148, 227 * 1024),
    "rtx5090": ("NVIDIA GeForce RTX 5090", (12, 0), 170, 99 * 1024),
}


@functools.cache
def devices(chip: str) -> list[Any]:
    """Four or eight devices of a kind named in `TPUS` or `GPUS`."""
    if chip in TPUS:
        return topologies.get_topology_desc(TPUS[chip].topology, "tpu").devices
    _use_packaged_ptxas()
    compat.tell_mosaic(GPUS[chip][1])
    config = _gpu_config(*GPUS[chip])
    return topologies.get_topology_desc(
        chip, "cuda", target_config=config, topology="1x1x4"
    ).devices


@functools.cache
def process_for(chip: str) -> ProcessPoolExecutor:
    """One that compiles for this GPU, whichever the caller's process has compiled for."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), devices, (chip,))


def lower_for(chip: str, function: Callable[..., Any], *arrays: Any, **jit_options: Any) -> Any:
    """Lowers `function` for one device; only the shapes and types of `arrays` matter."""
    mesh = jax.sharding.Mesh(np.array(devices(chip)[:1]), ("device",))
    whole = jax.NamedSharding(mesh, jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), arrays)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function, **jit_options).lower(*shapes)


def compile_for(chip: str, function: Callable[..., Any], *arrays: Any, **jit_options: Any) -> Any:
    return lower_for(chip, function, *arrays, **jit_options).compile()


def kernels_in(compiled: Any) -> set[str]:
    """The names of the library's kernels that a compiled program calls, less their prefix."""
    calls = re.findall(
        r'(?m)^.*custom_call_target="(?:tpu_custom|mosaic_gpu).*', compiled.as_text()
    )
    names = re.findall(r"jaxaclnn_([a-z_]*[a-z])", "\n".join(calls))
    return {name.partition("_mosaic_gpu")[0] for name in names}


def _use_packaged_ptxas() -> None:
    files = importlib.metadata.files("nvidia-cuda-nvcc") or []
    (ptxas,) = (file.locate() for file in files if file.name == "ptxas")
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(ptxas), os.environ["PATH"]])


def _gpu_config(name: str, capability: tuple[int, int], cores: int, shared_bytes: int) -> str:
    """XLA's description of a GPU, in protobuf's text format."""
    limits = {
        "core_count": cores,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": shared_bytes,
        "shared_memory_per_core": shared_bytes + 1024,
        "l2_cache_size": 50 * 2**20,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "memory_bandwidth": 3350 * 10**9,
        "device_memory_size": 79 * 2**30,
        "driver_version": '"13.0.0"',
        "runtime_version": '"13.0.0"',
    }
    major, minor = capability
    features = f"minor: {minor}" + " feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    fields = " ".join(f"{key}: {value}" for key, value in limits.items())
    return f"""
        platform_name: "CUDA" device_description_str: "{name}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            name: "{name}" cuda_compute_capability {{ major: {major} {features} }} {fields}
        }}
    """
