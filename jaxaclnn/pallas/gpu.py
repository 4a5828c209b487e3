"""Launches a Mosaic GPU kernel, on a GPU or in the interpreter."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.ref import AbstractRef
from jax.typing import DTypeLike

from jaxaclnn.core import compat
from jaxaclnn.core.transforms import vary, varying_axes

THREADS = 128  # of a warpgroup
_WARPGROUP_AXIS = "warpgroup"
_INTERPRETER = threading.Lock()
# CUDA's limits on a grid's three axes, from the slowest to the fastest.
_GRID_LIMITS = (2**16 - 1, 2**16 - 1, 2**31 - 1)


def launch(
    kernel: Callable[..., None],
    operands: Sequence[Any],
    *,
    name: str,
    out_shape: Any = (),
    grid: Mapping[str, int],
    warpgroups: int = 1,
    scratch_shapes: Sequence[Any] = (),
    interpret: bool,
    **compiler_params: Any,
) -> Any:
    """Runs `kernel(*operands, *outputs, *scratch)`, with operands and outputs in global memory.

    It appears as jaxaclnn_`name` in profiles. Each argument may be a pytree, and an operand may
    be a `jax.new_ref`, to be updated in place. `grid` names up to three axes for
    `lax.axis_index`; blocks start in row-major order, and only the last axis may pass 65,535.
    """
    sizes = list(grid.values())
    if any(size > most for size, most in zip(sizes, _GRID_LIMITS[3 - len(sizes) :], strict=True)):
        raise NotImplementedError(f"a grid of {dict(grid)} is too large for a GPU")

    # The GPU has 64-bit numbers, but barriers and copies take 32-bit indices only.
    @jax.enable_x64(False)
    def call(*operands: Any) -> Any:
        return plgpu.kernel(
            kernel,
            kernel_name=f"jaxaclnn_{name}",
            out_type=out_shape,
            scratch_types=tuple(scratch_shapes),
            grid=tuple(grid.values()),
            grid_names=tuple(grid),
            num_threads=warpgroups,
            thread_name=_WARPGROUP_AXIS,
            compiler_params=plgpu.CompilerParams(**compiler_params),
            interpret=_checking_interpreter() if interpret else None,
        )(*operands)

    x64 = jax.config.values["jax_enable_x64"]
    if interpret and (x64 or jax.sharding.get_abstract_mesh().manual_axes):
        outputs = _interpret_apart(call, operands, out_shape)
    else:
        outputs = call(*operands)
    # Mosaic GPU types its results as equal on all devices, whatever went in.
    return vary(outputs, varying_axes(operands))


def warpgroup() -> jax.Array:
    """Which of its block's warpgroups is running."""
    return lax.axis_index(_WARPGROUP_AXIS)


def loop_start(loaded: jax.Array) -> jax.Array:
    """A loaded number that may start a loop's counter or carry.

    In `shard_map`, jax 0.11.2 types it as varying over the mesh, but not what is computed from it.
    """
    return loaded + 0


def swizzled(shape: Sequence[int], dtype: DTypeLike, *, widest: int = 128) -> Any:
    """Shared memory whose last two axes are laid out as `wgmma` and `ldmatrix` read them."""
    swizzle = swizzle_of(shape[-1], dtype, widest)
    tiling = plgpu.TilingTransform((8, 8 * swizzle // _bits(dtype)))  # type: ignore[abstract]
    transforms = tiling, plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(tuple(shape), dtype, transforms=transforms)


def swizzle_of(width: int, dtype: DTypeLike, widest: int = 128) -> int:
    """The `widest` number of bytes that divides a row: 128, 64 or 32."""
    row_bytes = width * _bits(dtype) // 8
    return next(size for size in (128, 64, 32) if size <= widest and row_bytes % size == 0)


def layout_in_runs(width: int, run: int) -> Any:
    """Neighbouring threads hold neighbouring runs of a row, in pieces of so many columns."""
    rows = THREADS * run // width
    tiling = plgpu.Tiling(((rows, width), (rows // 4, width), (run,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def _bits(dtype: DTypeLike) -> int:
    return 8 * jnp.dtype(dtype).itemsize if dtype not in (jnp.int4, jnp.uint4) else 4


def store_unchecked(ref: Any, value: jax.Array) -> None:
    """A store with bank conflicts or half sectors, which newer jax has to be told to allow."""
    if compat.REFUSES_SLOW_STORES:
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def require_interpreter(warpgroups: int) -> None:
    """Raises if the interpreter would fail or hang on a large kernel with so many warpgroups.

    A warpgroup that waits at a barrier can hold one of the threads that XLA computes on.
    """
    if not compat.HAS_INTERPRETERS:
        raise NotImplementedError(f"interpreting this kernel needs jax 0.12, not {jax.__version__}")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or ""
    threads = max(int(asked) if asked.isdigit() else cores or 1, len(jax.devices("cpu")))
    if threads <= warpgroups:
        raise NotImplementedError(
            f"interpreting this kernel needs {warpgroups + 1} of XLA's CPU threads, "
            f"and there are {threads}: set PJRT_NPROC=16 before JAX starts"
        )


def _interpret_apart(call: Callable[..., Any], operands: Sequence[Any], out_shape: Any) -> Any:
    """Runs `call` as a program of its own, for one device at a time and without x64.

    Under `shard_map` the interpreter's devices share its state and upset each other's, and with
    x64 on its threads disagree about the types of loop counters.
    """
    leaves, tree = jax.tree.flatten(list(operands))
    refs = [place for place, x in enumerate(leaves) if isinstance(jax.typeof(x), AbstractRef)]

    @jax.jit
    def alone(*values: Any) -> Any:
        own = [jax.new_ref(x) if place in refs else x for place, x in enumerate(values)]
        return jax.tree.leaves(call(*jax.tree.unflatten(tree, own))), [
            jax.freeze(own[n]) for n in refs
        ]

    def in_turn(*values: Any) -> Any:
        with _INTERPRETER, jax.enable_x64(False):
            results = jax.device_get(alone(*jax.device_get(values)))
            jax.effects_barrier()
        return results

    values = [x[...] if place in refs else x for place, x in enumerate(leaves)]
    shapes, out_tree = jax.tree.flatten(out_shape)
    updated = [jax.ShapeDtypeStruct(values[n].shape, values[n].dtype) for n in refs]
    outputs, updated = jax.pure_callback(
        in_turn, (shapes, updated), *values, vmap_method="sequential"
    )
    for place, value in zip(refs, updated, strict=True):
        leaves[place][...] = vary(value, varying_axes(values[place]))
    return jax.tree.unflatten(out_tree, outputs)


def _checking_interpreter() -> Any:
    return plgpu.InterpretGPUParams(detect_races=True, uninitialized_memory="nan")
