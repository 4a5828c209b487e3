"""The forward kernel: 128 query rows stay in shared memory while their keys stream past.

A step starts two matmuls: this step's dot products, and the last step's weights times its values.
The softmax then runs beside the second, and beside both of the other warpgroup's.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.attention.formula.scores import Rows, Scoring
from jaxaclnn.attention.gpu import blocks, forward
from jaxaclnn.attention.gpu.blocks import PERIOD, along_rows
from jaxaclnn.attention.gpu.forward import Softmax
from jaxaclnn.attention.gpu.jobs import Arrays, Job
from jaxaclnn.attention.hopper import pipeline, products
from jaxaclnn.attention.hopper.pipeline import Memory
from jaxaclnn.attention.hopper.tiles import SHARE
from jaxaclnn.pallas.ring import Ring


def kernel(scoring: Scoring, group: int, step: int, inputs: Arrays) -> pipeline.Kernel:
    words = [["key_word"]] if "key_word" in inputs else []
    return pipeline.Kernel(
        "forward",
        kept=["query"],
        streams=[["key"], ["value"], *words],
        step=step,
        load=functools.partial(_load, group, step),
        compute=functools.partial(_compute, scoring),
        takes_turns=True,
    )


def _load(group: int, size: int, memory: Memory, job: Job, slot: jax.Array) -> jax.Array:
    """Values go a step behind their keys, which is the order in which the slots come free."""
    keys, values, *words = memory.streams
    head = lax.div(job.head, jnp.int32(group))

    def fill(rings: list[Ring], step: Any, slot: jax.Array) -> None:
        for ring in rings:
            pipeline.fill(memory, ring, slot, head, job.start_of(step, size))

    def later_step(step: jax.Array, last_slot: jax.Array) -> jax.Array:
        slot = keys.after(last_slot)
        fill([keys, *words], step, slot)
        fill([values], step - 1, last_slot)
        return slot

    fill([keys, *words], 0, slot)
    slot = lax.fori_loop(1, job.steps, later_step, slot)
    fill([values], job.steps - 1, slot)
    return keys.after(slot)


def _compute(scoring: Scoring, share: pipeline.Share, slot: jax.Array) -> jax.Array:
    job, size, (keys, values, *words) = share.job, share.step, share.memory.streams
    query, key, value = share.kept["query"], keys.buffers["key"], values.buffers["value"]
    rows = Rows(**{name: share.vector(name) for name in share.inputs if name in Rows._fields})
    take_turn, pass_turn = pipeline.turns(share.memory)

    def weigh(
        dots: jax.Array, first_key: jax.Array, slot: jax.Array, top: Any, total: Any, masked: bool
    ) -> Softmax:
        def key_word() -> jax.Array:
            words[0].wait(slot)
            values = blocks.column_vector(words[0].buffers["key_word"].at[slot])
            return blocks.along_columns(values, SHARE)

        edges = rows[:2] if masked else None
        state = forward.weigh(
            scoring, rows, dots, first_key, top, total, edges, key_word if words else None
        )
        for ring in words:
            ring.release(slot)
        return state

    def first_dots(accumulator: Any) -> tuple[jax.Array, jax.Array]:
        spoiled = forward.spoiled(share, query, rows.stop > rows.start)
        plgpu.commit_smem()  # orders that load before the copy of a later tile
        return products.finished(accumulator), spoiled

    def later_step(masked: bool, step: jax.Array, carry: Any) -> Any:
        out, last, last_slot = carry
        slot = keys.after(last_slot)

        def mix(out_accumulator: Any, accumulator: Any) -> jax.Array:
            values.wait(last_slot)
            plgpu.wgmma(out_accumulator, last.weights, value.at[last_slot])
            pass_turn()
            return products.finished(accumulator, later=1)

        def overlapped(refs: tuple[Any, Softmax]) -> None:
            dots = products.during_dots(query, key.at[slot], functools.partial(mix, refs[0]))
            keys.release(slot)
            state = weigh(dots, job.start_of(step, size), slot, last.top, last.total, masked)
            # Or the compiler would put the arithmetic off until after the wait that follows.
            for ref, result in zip(refs[1], lax.optimization_barrier(state), strict=True):
                ref[...] = result
            wait_for_next_keys(step, slot)

        take_turn()
        # `run_state` ends by waiting for every wgmma, and returns only what is in its refs.
        unset = last._replace(weights=blocks.zeros(SHARE, size))
        out, state = pl.run_state(overlapped)((plgpu.ACC.init(out), unset))
        values.release(last_slot)
        return out * along_rows(state.decay, out.shape[1]), narrowed(state), slot

    def wait_for_next_keys(step: Any, slot: jax.Array) -> None:
        # A branch is also the one thing that `ptxas` does not move a wait for wgmma across.
        pl.when(step + 1 < job.steps)(lambda: keys.wait(keys.after(slot)))

    def narrowed(state: Softmax) -> Softmax:
        return state._replace(weights=state.weights.astype(value.dtype))

    keys.wait(slot)
    dots, spoiled = products.during_dots(query, key.at[slot], first_dots)
    keys.release(slot)
    top, total = blocks.row_constant(SHARE, -jnp.inf), along_rows(spoiled, PERIOD)
    state = weigh(dots, job.start_of(0, size), slot, top, total, True)
    wait_for_next_keys(0, slot)
    carry = blocks.zeros(SHARE, value.shape[2]), narrowed(state), slot
    clear = jnp.maximum(job.masked, 1)
    carry = lax.fori_loop(1, clear, functools.partial(later_step, True), carry)
    out, state, slot = lax.fori_loop(clear, job.steps, functools.partial(later_step, False), carry)
    share.release_kept()
    values.wait(slot)
    (out,) = products.add_products((out, state.weights, value.at[slot]))
    values.release(slot)
    forward.store(scoring, share, out, state.top, state.total)
    return keys.after(slot)
