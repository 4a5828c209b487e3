"""What the three kernels have in common: one warpgroup loads, and two compute.

Each keeps a tile of some matrices in shared memory while others stream past in steps. Every
warpgroup walks the same list of jobs and the same steps, and passes each barrier once for each
use of its buffer. That keeps the phases in step: no wait or release is ever under a condition
that the warpgroups could answer differently.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.attention.gpu import blocks, share
from jaxaclnn.attention.gpu.jobs import ALIGNMENT, SUSPECT, Arrays, Job, is_suspect, part_of_vector
from jaxaclnn.attention.hopper.tiles import SHARE, TILE, WARPGROUPS, GpuAttentionTiles, fit_buffers
from jaxaclnn.pallas import gpu
from jaxaclnn.pallas.ring import Ring, give_registers, take_registers


class Memory(NamedTuple):
    """All that a kernel can reach."""

    inputs: Arrays
    outputs: Arrays
    kept: Ring  # buffers go by name; each is [slots, entries, width] or [slots, entries]
    streams: Sequence[Ring]  # they have as many slots each, and advance together
    outgoing: Any  # [warpgroups, 64, columns]
    turns: Any  # a barrier for each computing warpgroup, if they take turns
    arrived: Any  # the loader's own barrier, for a matrix that it has to clean


@dataclass(frozen=True)
class Share(share.Share):
    memory: Memory
    kept: Arrays
    release_kept: Callable[[], None]  # to be called as soon as possible

    def lasting_vector(self, name: str) -> Callable[[], jax.Array]:
        """Beside dropout's, ALiBi's are read anew, for the registers' sake."""
        if name in ("diagonal", "shift", "slope") and "first_word" in self.inputs:
            return lambda: self.vector(name)
        return super().lasting_vector(name)

    def store_matrix(self, name: str, values: jax.Array) -> None:
        """Only starts the copies."""
        output, strip = self.outputs[name], self.memory.outgoing.at[gpu.warpgroup()]
        values, width = values.astype(output.dtype), strip.shape[1]
        for start in range(0, values.shape[1], width):
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            strip[...] = values[:, start : start + width]
            plgpu.commit_smem()
            target = output.at[self.entries, self.job.head, pl.ds(start, width)]
            plgpu.copy_smem_to_gmem(strip, target)


@dataclass(frozen=True)
class Kernel:
    """Both functions take the streams' next slot last, and return the new slot."""

    name: str
    kept: Sequence[str]
    streams: Sequence[Sequence[str]]
    step: int
    load: Callable[[Memory, Job, jax.Array], jax.Array]
    compute: Callable[[Share, jax.Array], jax.Array]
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


def fill(memory: Memory, ring: Ring, slot: jax.Array, head: jax.Array, start: jax.Array) -> None:
    """Waits until the slot is free, and starts copying a head's entries from `start` on.

    Zero times NaN is NaN, so from a suspect tile the others get zeros for whatever is not finite.
    """
    size = _entries(ring)
    guarded = [name for name in ring.buffers if SUSPECT + name in memory.inputs]

    def copy(name: str, barrier: Any) -> None:
        source = _part(memory.inputs[name], head, pl.ds(pl.multiple_of(start, ALIGNMENT), size))
        plgpu.copy_gmem_to_smem(source, ring.buffers[name].at[slot], barrier)

    def copy_plainly(names: Sequence[str]) -> None:
        for name in names:
            copy(name, ring.filled.at[slot])

    def copy_and_clean() -> None:
        for name in guarded:
            copy(name, memory.arrived)
            plgpu.barrier_wait(memory.arrived)
            width = min(_entries(memory.streams[0]), 64)
            blocks.clean(ring.buffers[name].at[slot], width)
            plgpu.commit_smem()
            plgpu.barrier_arrive(ring.filled.at[slot])

    if guarded:  # a ring's matrices are all the rows' or all the keys', and share their flags
        suspect = is_suspect(memory.inputs[SUSPECT + guarded[0]], start, size)
    ring.claim(slot)
    if guarded:
        lax.cond(suspect, copy_and_clean, lambda: copy_plainly(guarded))
    copy_plainly([name for name in ring.buffers if name not in guarded])


def _entries(ring: Ring) -> int:
    return next(iter(ring.buffers.values())).shape[1]


def turns(memory: Memory) -> tuple[Callable[[], None], Callable[[], None]]:
    """Functions that take and pass the turn to start matmuls, so that the warpgroups alternate."""
    own, other = memory.turns.at[gpu.warpgroup()], memory.turns.at[1 - gpu.warpgroup()]
    return lambda: plgpu.barrier_wait(own), lambda: plgpu.barrier_arrive(other)


def _load(kernel: Kernel, jobs: Any, memory: Memory) -> None:
    give_registers()

    def load_job(job: Job, kept_slot: jax.Array, slot: jax.Array) -> jax.Array:
        fill(memory, memory.kept, kept_slot, job.head, job.first)
        return kernel.load(memory, job, slot)

    _for_each_job(jobs, memory, load_job)


def _compute(kernel: Kernel, jobs: Any, memory: Memory) -> None:
    take_registers()
    for ring in (memory.kept, *memory.streams):
        ring.prime()
    if kernel.takes_turns:
        pl.when(gpu.warpgroup() == 1)(lambda: plgpu.barrier_arrive(memory.turns.at[0]))

    def compute_job(job: Job, kept_slot: jax.Array, slot: jax.Array) -> jax.Array:
        memory.kept.wait(kept_slot)
        own = pl.ds(gpu.warpgroup() * SHARE, SHARE)
        kept = {name: buffer.at[kept_slot, own] for name, buffer in memory.kept.buffers.items()}
        entries = pl.ds(pl.multiple_of(job.first, TILE) + own.start, SHARE)
        release = functools.partial(memory.kept.release, kept_slot)
        arrays = memory.inputs, memory.outputs
        return kernel.compute(
            Share(*arrays, job, entries, kernel.step, memory, kept, release), slot
        )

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
    return part_of_vector(array, head, entries)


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
        return Ring.scratch(
            {name: slots_for(inputs[name], slots, entries) for name in names},
            slots,
            copies=len(names),
            readers=WARPGROUPS,
            commits=any(inputs[name].ndim == 2 for name in names),  # vectors go to no wgmma
        )

    dtype = results[0].dtype
    outgoing_width = 2 * buffers.outgoing_width // dtype.itemsize  # there is room for 16 bits
    return [
        ring(kernel.kept, buffers.tiles, TILE),
        [ring(names, buffers.stages, kernel.step) for names in kernel.streams],
        gpu.swizzled((WARPGROUPS, SHARE, outgoing_width), dtype),
        plgpu.Barrier(num_barriers=WARPGROUPS) if kernel.takes_turns else None,
        plgpu.Barrier(),
    ]
