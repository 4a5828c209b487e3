"""What the three kernels have in common: one warpgroup loads, and two compute.

Each keeps a tile of some matrices in shared memory while others stream past in steps. Every
warpgroup walks the same list of jobs and the same steps, and passes each barrier once for each
use of its buffer. That keeps the phases in step: no wait or release is ever under a condition
that the warpgroups could answer differently.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.attention.gpu.schedule import ALIGNMENT, Job
from jaxaclnn.attention.gpu.tiles import SHARE, TILE, WARPGROUPS, GpuAttentionTiles, fit_buffers
from jaxaclnn.pallas import gpu

# Matrices are [T, heads, width]. Vectors are [heads or 1, T].
Arrays = Mapping[str, Any]

# A block starts with 168 registers for each of its 384 threads. These must not come to more, or
# the computing warpgroups would wait for ever for their share.
_LOADER_REGISTERS, _COMPUTE_REGISTERS = 24, 240


class Ring(NamedTuple):
    """Slots in shared memory, which the loader fills in turn and the others read and release."""

    buffers: dict[str, Any]  # each [slots, entries, width] or [slots, entries]
    filled: Any
    released: Any

    @property
    def slots(self) -> int:
        return next(iter(self.buffers.values())).shape[0]

    def after(self, slot: jax.Array) -> jax.Array:
        return jnp.where(slot == self.slots - 1, 0, slot + 1)

    def fill(self, slot: jax.Array, sources: Arrays, head: jax.Array, start: jax.Array) -> None:
        plgpu.barrier_wait(self.released.at[slot])
        for name, buffer in self.buffers.items():
            entries = pl.ds(pl.multiple_of(start, ALIGNMENT), buffer.shape[1])
            source = _part(sources[name], head, entries)
            plgpu.copy_gmem_to_smem(source, buffer.at[slot], self.filled.at[slot])

    def wait(self, slot: jax.Array) -> None:
        plgpu.barrier_wait(self.filled.at[slot])

    def release(self, slot: jax.Array) -> None:
        """Every wgmma that reads the slot must have been waited for."""
        if any(len(buffer.shape) == 2 for buffer in self.buffers.values()):
            plgpu.commit_smem()  # plain loads are not otherwise ordered before the next copy
        plgpu.barrier_arrive(self.released.at[slot])


class Memory(NamedTuple):
    """All that a kernel can reach."""

    inputs: Arrays
    outputs: Arrays
    kept: Ring
    streams: Sequence[Ring]  # they have as many slots each, and advance together
    outgoing: Any  # [warpgroups, 64, columns]
    turns: Any  # a barrier for each computing warpgroup, if they take turns


@dataclass(frozen=True)
class Kernel:
    """Both functions take the memory, a job and the streams' next slot, and return the new slot.

    `compute` also takes its warpgroup's share of the kept matrices. It releases them, by the last
    function that it is given, as soon as it can.
    """

    name: str
    kept: Sequence[str]
    streams: Sequence[Sequence[str]]
    step: int
    load: Callable[[Memory, Job, jax.Array], jax.Array]
    compute: Callable[[Memory, Job, jax.Array, Arrays, Callable[[], None]], jax.Array]
    takes_turns: bool = False


def run(
    kernel: Kernel, jobs: jax.Array, inputs: Arrays, outputs: Arrays, tiles: GpuAttentionTiles
) -> Arrays:
    """Arrays of the shapes in `outputs`, which the `jobs` fill."""

    def body(jobs: Any, inputs: Arrays, outputs: Arrays, *scratch: Any) -> None:
        memory = Memory(inputs, outputs, *scratch)
        pl.when(gpu.warpgroup() < WARPGROUPS)(lambda: _compute(kernel, jobs, memory))
        pl.when(gpu.warpgroup() == WARPGROUPS)(lambda: _load(kernel, jobs, memory))

    if tiles.interpret:
        gpu.require_interpreter(WARPGROUPS + 1)
    (results,) = gpu.launch(
        body,
        [jobs, inputs],
        name=f"attention_{kernel.name}",
        out_shape=[outputs],
        grid={"block": len(jobs)},
        warpgroups=WARPGROUPS + 1,
        scratch_shapes=_scratch(kernel, inputs, outputs, tiles.stages),
        interpret=tiles.interpret,
        approx_math=True,
        reduction_scratch_bytes=0,  # a row's values never leave their warp
    )
    return results


def own_entries(job: Job) -> Any:
    """This computing warpgroup's share of the job's tile."""
    return pl.ds(pl.multiple_of(job.first, TILE) + gpu.warpgroup() * SHARE, SHARE)


def own_vector(vector: Any, job: Job) -> jax.Array:
    """One value for each of `own_entries`, from global memory."""
    part = _part(vector, job.head, own_entries(job))
    return plgpu.load(part, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)


def store_vector(vector: Any, job: Job, values: jax.Array) -> None:
    vector[job.head, own_entries(job)] = values


def store_matrix(memory: Memory, name: str, job: Job, values: jax.Array) -> None:
    """Starts copying `values` to an output. Rows past its end are dropped."""
    output, strip = memory.outputs[name], memory.outgoing.at[gpu.warpgroup()]
    values, width = values.astype(output.dtype), strip.shape[1]
    for start in range(0, values.shape[1], width):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        strip[...] = values[:, start : start + width]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(strip, output.at[own_entries(job), job.head, pl.ds(start, width)])


def turns(memory: Memory) -> tuple[Callable[[], None], Callable[[], None]]:
    """Functions that take and pass the turn to start matmuls, so that the warpgroups alternate."""
    own, other = memory.turns.at[gpu.warpgroup()], memory.turns.at[1 - gpu.warpgroup()]
    return lambda: plgpu.barrier_wait(own), lambda: plgpu.barrier_arrive(other)


def _load(kernel: Kernel, jobs: Any, memory: Memory) -> None:
    plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")

    def load_job(job: Job, kept_slot: jax.Array, slot: jax.Array) -> jax.Array:
        memory.kept.fill(kept_slot, memory.inputs, job.head, job.first)
        return kernel.load(memory, job, slot)

    _for_each_job(jobs, memory, load_job)


def _compute(kernel: Kernel, jobs: Any, memory: Memory) -> None:
    plgpu.set_max_registers(_COMPUTE_REGISTERS, action="increase")
    for ring in (memory.kept, *memory.streams):  # so that a first fill is like any other
        for slot in range(ring.slots):
            plgpu.barrier_arrive(ring.released.at[slot])
    if kernel.takes_turns:
        pl.when(gpu.warpgroup() == 1)(lambda: plgpu.barrier_arrive(memory.turns.at[0]))

    def compute_job(job: Job, kept_slot: jax.Array, slot: jax.Array) -> jax.Array:
        memory.kept.wait(kept_slot)
        share = pl.ds(gpu.warpgroup() * SHARE, SHARE)
        kept = {name: buffer.at[kept_slot, share] for name, buffer in memory.kept.buffers.items()}
        return kernel.compute(memory, job, slot, kept, lambda: memory.kept.release(kept_slot))

    _for_each_job(jobs, memory, compute_job)
    plgpu.wait_smem_to_gmem(0)


def _for_each_job(
    jobs: Any, memory: Memory, body: Callable[[Job, jax.Array, jax.Array], jax.Array]
) -> None:
    def field(number: jax.Array, name: str) -> jax.Array:
        return jobs[lax.axis_index("block"), number, Job._fields.index(name)]

    def step(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        number, slot = carry
        job = Job(*(field(number, name) for name in Job._fields))
        return number + 1, body(job, lax.rem(number, jnp.int32(memory.kept.slots)), slot)

    lax.while_loop(lambda carry: field(carry[0], "steps") > 0, step, (jnp.int32(0), jnp.int32(0)))


def _part(array: Any, head: jax.Array, entries: Any) -> Any:
    if len(array.shape) == 3:
        return array.at[entries, head]
    return array.at[head if array.shape[0] > 1 else 0, entries]


def _scratch(kernel: Kernel, inputs: Arrays, outputs: Arrays, most_stages: int) -> list[Any]:
    streamed = [inputs[name] for names in kernel.streams for name in names]
    results = [x for x in outputs.values() if x.ndim == 3]
    buffers = fit_buffers(
        kernel.step,
        most_stages,
        kept=sum(inputs[name].shape[2] for name in kernel.kept),
        streamed=sum(x.shape[2] for x in streamed if x.ndim == 3),
        vectors=sum(x.ndim == 2 for x in streamed),
        results=[x.shape[2] for x in results],
    )

    def slots_for(x: jax.Array, *shape: int) -> Any:
        if x.ndim == 2:
            return plgpu.SMEM(shape, x.dtype)
        # A wgmma sums over whole swizzles, and some sum over a step.
        return gpu.swizzled((*shape, x.shape[2]), x.dtype, widest=2 * kernel.step)

    def ring(names: Sequence[str], slots: int, entries: int) -> Ring:
        return Ring(
            {name: slots_for(inputs[name], slots, entries) for name in names},
            plgpu.Barrier(num_arrivals=len(names), num_barriers=slots),
            plgpu.Barrier(num_arrivals=WARPGROUPS, num_barriers=slots),
        )

    return [
        ring(kernel.kept, buffers.tiles, TILE),
        [ring(names, buffers.stages, kernel.step) for names in kernel.streams],
        gpu.swizzled((WARPGROUPS, SHARE, buffers.outgoing_width), results[0].dtype),
        plgpu.Barrier(num_barriers=WARPGROUPS) if kernel.takes_turns else None,
    ]
