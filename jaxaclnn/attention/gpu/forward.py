"""The forward kernel: 128 query rows stay in shared memory while their keys stream past.

A step starts two matmuls: this step's dot products, and the last step's weights times its values.
The softmax then runs beside the second, and beside both of the other warpgroup's.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.attention import scores
from jaxaclnn.attention.gpu import blocks, pipeline
from jaxaclnn.attention.gpu.blocks import PERIOD, along_rows
from jaxaclnn.attention.gpu.pipeline import Arrays, Memory
from jaxaclnn.attention.gpu.schedule import Job
from jaxaclnn.attention.ranged import LOG2_E, Rows, Scoring


class _Softmax(NamedTuple):
    weights: jax.Array  # of the latest step
    top: jax.Array  # each row's largest logit so far, in bits
    total: jax.Array  # of each row's weights, in parts that are added up at the end
    decay: jax.Array  # what the latest step did to the earlier weights


def kernel(scoring: Scoring, group: int, step: int, inputs: Arrays) -> pipeline.Kernel:
    words = [["key_word"]] if "key_word" in inputs else []
    return pipeline.Kernel(
        "forward",
        kept=["query"],
        streams=[["key"], ["value"], *words],
        step=step,
        load=functools.partial(_load, group, step),
        compute=functools.partial(_compute, scoring, step),
        takes_turns=True,
    )


def _load(group: int, size: int, memory: Memory, job: Job, slot: jax.Array) -> jax.Array:
    """Values go a step behind their keys, which is the order in which the slots come free."""
    keys, values, *words = memory.streams
    head = lax.div(job.head, jnp.int32(group))

    def fill(rings: list[pipeline.Ring], step: Any, slot: jax.Array) -> None:
        for ring in rings:
            ring.fill(slot, memory.inputs, head, job.start_of(step, size))

    def later_step(step: jax.Array, last_slot: jax.Array) -> jax.Array:
        slot = keys.after(last_slot)
        fill([keys, *words], step, slot)
        fill([values], step - 1, last_slot)
        return slot

    fill([keys, *words], 0, slot)
    slot = lax.fori_loop(1, job.steps, later_step, slot)
    fill([values], job.steps - 1, slot)
    return keys.after(slot)


def _compute(
    scoring: Scoring,
    size: int,
    memory: Memory,
    job: Job,
    slot: jax.Array,
    kept: Arrays,
    release_kept: Callable[[], None],
) -> jax.Array:
    keys, values, *_ = memory.streams
    query, key, value = kept["query"], keys.buffers["key"], values.buffers["value"]
    own = {n: pipeline.own_vector(x, job) for n, x in memory.inputs.items() if n in Rows._fields}
    take_turn, pass_turn = pipeline.turns(memory)
    softmax = functools.partial(_softmax, scoring, memory, Rows(**own))

    def first_dots(accumulator: Any) -> tuple[jax.Array, jax.Array]:
        spoiled = _spoiled(memory, job, query, own["stop"] > own["start"])
        return blocks.finished(accumulator), spoiled

    def later_step(masked: bool, step: jax.Array, carry: Any) -> Any:
        out, last, last_slot = carry
        slot = keys.after(last_slot)

        def mix(out_accumulator: Any, accumulator: Any) -> jax.Array:
            values.wait(last_slot)
            plgpu.wgmma(out_accumulator, last.weights, value.at[last_slot])
            pass_turn()
            return blocks.finished(accumulator, later=1)

        def overlapped(refs: tuple[Any, _Softmax]) -> None:
            dots = blocks.during_dots(query, key.at[slot], functools.partial(mix, refs[0]))
            keys.release(slot)
            state = softmax(dots, job.start_of(step, size), slot, last.top, last.total, masked)
            # Or the compiler would put the arithmetic off until after the wait that follows.
            for ref, result in zip(refs[1], lax.optimization_barrier(state), strict=True):
                ref[...] = result
            wait_for_next_keys(step, slot)

        take_turn()
        # `run_state` ends by waiting for every wgmma, and returns only what is in its refs.
        unset = last._replace(weights=blocks.zeros(size))
        out, state = pl.run_state(overlapped)((plgpu.ACC.init(out), unset))
        values.release(last_slot)
        return out * along_rows(state.decay, out.shape[1]), narrowed(state), slot

    def wait_for_next_keys(step: Any, slot: jax.Array) -> None:
        # A branch is also the one thing that `ptxas` does not move a wait for wgmma across.
        pl.when(step + 1 < job.steps)(lambda: keys.wait(keys.after(slot)))

    def narrowed(state: _Softmax) -> _Softmax:
        return state._replace(weights=state.weights.astype(value.dtype))

    keys.wait(slot)
    dots, spoiled = blocks.during_dots(query, key.at[slot], first_dots)
    keys.release(slot)
    top, total = blocks.row_constant(-jnp.inf), along_rows(spoiled, PERIOD)
    state = softmax(dots, job.start_of(0, size), slot, top, total, True)
    wait_for_next_keys(0, slot)
    carry = blocks.zeros(value.shape[2]), narrowed(state), slot
    clear = jnp.maximum(job.masked, 1)
    carry = lax.fori_loop(1, clear, functools.partial(later_step, True), carry)
    out, state, slot = lax.fori_loop(clear, job.steps, functools.partial(later_step, False), carry)
    release_kept()
    values.wait(slot)
    (out,) = blocks.add_products((out, state.weights, value.at[slot]))
    values.release(slot)
    _store(scoring, memory, job, out, state)
    return keys.after(slot)


def _spoiled(memory: Memory, job: Job, query: Any, sees_keys: jax.Array) -> jax.Array:
    """The start of each row's total: NaN if the row meets a number that is not finite, else 0."""
    own = (plgpu.load(query, layout=plgpu.Layout.WGMMA) * 0).astype(jnp.float32).sum(1)
    plgpu.commit_smem()  # orders that load before the copy of a later tile
    return jnp.where(sees_keys, own, 0) + pipeline.own_vector(memory.inputs["spoiled"], job)


def _softmax(
    scoring: Scoring,
    memory: Memory,
    rows: Rows,
    dots: jax.Array,
    first_key: jax.Array,
    slot: jax.Array,
    last_top: jax.Array,
    total: jax.Array,
    masked: bool,
) -> _Softmax:
    size = dots.shape[1]
    spread = jax.tree.map(lambda x: along_rows(x, size), rows)
    scored = scoring.scores(dots, spread, first_key + blocks.column_numbers(size))
    if masked:
        scored = jnp.where(blocks.inside(rows[:2], first_key, size), scored, -jnp.inf)
    # Scaling the maximum apart leaves one fused multiply-add for each pair.
    to_bits = scoring.factor * LOG2_E
    top = jnp.maximum(last_top, scored.max(1) * to_bits)
    shift = scores.shift_for(top)
    weights = jnp.exp2(scored * to_bits - along_rows(shift, size))
    decay = jnp.exp2(last_top - shift)
    total = total * along_rows(decay, PERIOD) + blocks.sum_by_thread(weights)
    for words in memory.streams[2:]:
        words.wait(slot)
        key_word = blocks.along_columns(words.buffers["key_word"].at[slot])
        weights = blocks.zero_outside(scoring.kept(spread, key_word), weights)
        words.release(slot)
    return _Softmax(weights, top, total, decay)


def _store(scoring: Scoring, memory: Memory, job: Job, out: jax.Array, state: _Softmax) -> None:
    sink = pipeline.own_vector(memory.inputs["sink"], job) if "sink" in memory.inputs else None
    top_score = state.top * (1 / (scoring.factor * LOG2_E))
    row_max, row_sum, normaliser = scoring.finish(top_score, state.total.sum(1), sink)
    pipeline.store_matrix(memory, "out", job, out * along_rows(normaliser, out.shape[1]))
    pipeline.store_vector(memory.outputs["row_max"], job, row_max + 0 * row_sum)  # NaN together
    pipeline.store_vector(memory.outputs["row_sum"], job, row_sum)
