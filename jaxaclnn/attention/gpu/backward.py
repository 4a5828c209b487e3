"""The backward kernels: one keeps query rows and sums over keys, and one does the reverse.

Both recompute the weights. That is seven matmuls in place of five, but every sum stays in one
warpgroup's registers, so there are no atomic additions and runs repeat exactly.

Each row brings its log-sum-exp in bits, "lse", and an "offset", which is `-delta` times the
probability of keeping a pair. A logit's gradient is then `weight * (kept * d_weight + offset)`
over that probability.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.attention.gpu import blocks, pipeline
from jaxaclnn.attention.gpu.blocks import along_rows
from jaxaclnn.attention.gpu.pipeline import Arrays, Memory
from jaxaclnn.attention.gpu.schedule import Job
from jaxaclnn.attention.ranged import LOG2_E, Rows, Scoring

_ROW_VECTORS = (*Rows._fields[2:], "lse", "offset")


def query_kernel(scoring: Scoring, group: int, step: int, inputs: Arrays) -> pipeline.Kernel:
    """It fills the output "query", and "slopes" with each row's share if that is there."""

    def load(memory: Memory, job: Job, slot: jax.Array) -> jax.Array:
        return _load_run(memory, job, step, lax.div(job.head, jnp.int32(group)), slot)

    streamed = [name for name in ("key", "value", "key_word") if name in inputs]
    compute = functools.partial(_query_gradient, scoring, step)
    return pipeline.Kernel("backward_query", ["query", "d_out"], [streamed], step, load, compute)


def key_kernel(
    scoring: Scoring, group: int, step: int, inputs: Arrays, wanted: Collection[str]
) -> pipeline.Kernel:
    """It fills the `wanted` outputs, of "key" and "value"."""

    def load(memory: Memory, job: Job, slot: jax.Array) -> jax.Array:
        heads = job.head * group, (job.head + 1) * group
        return lax.fori_loop(*heads, functools.partial(_load_run, memory, job, step), slot)

    return pipeline.Kernel(
        "_".join(["backward", *wanted]),
        kept=["key", "value"] if "key" in wanted else ["key"],
        streams=[[name for name in ("query", "d_out", *_ROW_VECTORS) if name in inputs]],
        step=step,
        load=load,
        compute=functools.partial(_key_gradients, scoring, group, step),
    )


def _load_run(memory: Memory, job: Job, size: int, head: jax.Array, slot: jax.Array) -> jax.Array:
    (ring,) = memory.streams

    def step(step: jax.Array, slot: jax.Array) -> jax.Array:
        ring.fill(slot, memory.inputs, head, job.start_of(step, size))
        return ring.after(slot)

    return lax.fori_loop(0, job.steps, step, slot)


def _for_each_step(
    memory: Memory, job: Job, size: int, body: Callable[..., Any], carry: tuple[Any, jax.Array]
) -> tuple[Any, jax.Array]:
    """Folds `body(streamed, first entry, edges to mask, sums)`. It must leave no wgmma running."""
    (ring,) = memory.streams

    def step(masked: bool, step: jax.Array, carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        sums, slot = carry
        # Read anew for each step, since there are no registers to keep them in.
        edges = [pipeline.own_vector(memory.inputs[n], job) for n in ("start", "stop") if masked]
        ring.wait(slot)
        streamed = {name: buffer.at[slot] for name, buffer in ring.buffers.items()}
        sums = body(streamed, job.start_of(step, size), edges, sums)
        ring.release(slot)
        return sums, ring.after(slot)

    carry = lax.fori_loop(0, job.masked, functools.partial(step, True), carry)
    return lax.fori_loop(job.masked, job.steps, functools.partial(step, False), carry)


def _query_gradient(
    scoring: Scoring,
    size: int,
    memory: Memory,
    job: Job,
    slot: jax.Array,
    kept: Arrays,
    release_kept: Callable[[], None],
) -> jax.Array:
    own = {n: pipeline.own_vector(x, job) for n, x in memory.inputs.items() if n in _ROW_VECTORS}

    def step(streamed: Arrays, first: jax.Array, edges: Sequence[jax.Array], sums: Any) -> Any:
        def vector(name: str) -> jax.Array | None:
            if name in streamed:
                return blocks.along_columns(streamed[name])
            return along_rows(own[name], size) if name in own else None

        key = first + blocks.column_numbers(size)
        pairs = [(kept["query"], streamed["key"]), (kept["d_out"], streamed["value"])]
        _, d_logits, d_dots = _pair_gradients(scoring, pairs, vector, key)
        if edges:
            seen = blocks.inside(edges, first, size)
            d_logits, d_dots = jnp.where(seen, d_logits, 0), blocks.zero_outside(seen, d_dots)
        d_query, d_slope = sums
        if d_slope is not None:
            d_slope -= (d_logits * scoring.distance(_rows(vector), key)).sum(1)
        return *blocks.add_products((d_query, d_dots, streamed["key"])), d_slope

    d_slope = blocks.row_constant(0) if "slopes" in memory.outputs else None
    sums = blocks.zeros(kept["query"].shape[1]), d_slope
    (d_query, d_slope), slot = _for_each_step(memory, job, size, step, (sums, slot))
    release_kept()
    share = 1 / scoring.keep_probability
    pipeline.store_matrix(memory, "query", job, d_query * (scoring.scale * share))
    if d_slope is not None:
        pipeline.store_vector(memory.outputs["slopes"], job, d_slope * share)
    return slot


def _key_gradients(
    scoring: Scoring,
    group: int,
    size: int,
    memory: Memory,
    job: Job,
    slot: jax.Array,
    kept: Arrays,
    release_kept: Callable[[], None],
) -> jax.Array:
    """Blocks are [keys, rows] here, so that they are the left operands of the sums."""
    own = {n: pipeline.own_vector(x, job) for n, x in memory.inputs.items() if n == "key_word"}
    key = pipeline.own_entries(job).start + blocks.row_numbers(size)

    def step(
        streamed: Arrays, first: jax.Array, edges: Sequence[jax.Array], sums: Arrays
    ) -> Arrays:
        def vector(name: str) -> jax.Array | None:
            if name in streamed:
                return blocks.along_columns(streamed[name])
            return along_rows(own[name], size) if name in own else None

        pairs = [(kept["key"], streamed["query"])]
        pairs += [(kept["value"], streamed["d_out"])] if "key" in sums else []
        used, _, d_dots = _pair_gradients(scoring, pairs, vector, key)
        factors = {"key": (d_dots, streamed["query"]), "value": (used, streamed["d_out"])}
        seen = blocks.inside(edges, first, size) if edges else None
        terms = [
            (total, lhs if seen is None else blocks.zero_outside(seen, lhs), rhs)
            for name, total in sums.items()
            for lhs, rhs in [factors[name]]
        ]
        return dict(zip(sums, blocks.add_products(*terms), strict=True))

    sums = {name: blocks.zeros(output.shape[2]) for name, output in memory.outputs.items()}
    sums, slot = lax.fori_loop(
        0, group, lambda _, carry: _for_each_step(memory, job, size, step, carry), (sums, slot)
    )
    release_kept()
    factors = {"key": scoring.scale, "value": 1}
    for name, total in sums.items():
        pipeline.store_matrix(memory, name, job, total * (factors[name] / scoring.keep_probability))
    return slot


def _pair_gradients(
    scoring: Scoring, pairs: list[tuple[Any, Any]], vector: Callable[[str], Any], key: jax.Array
) -> tuple[jax.Array, Any, Any]:
    """The weights that dropout kept, and the gradients of the logits and of the dot products.

    The first of `pairs` gives the dot products, and the second, if the gradients are wanted, the
    weights' gradient. Nothing is masked yet, and constant factors are left to the sums.
    """
    rows, dots = _rows(vector), blocks.during_dots(*pairs[0], blocks.finished)
    if pairs[1:]:  # starting the sum at the offset saves an addition for each pair
        (lhs, rhs), offset = pairs[1], vector("offset")
        (centred,) = blocks.add_products((offset, lhs, rhs.transpose((1, 0))))
    scored = scoring.scores(dots, rows, key)
    used = weights = jnp.exp2(scored * (scoring.factor * LOG2_E) - vector("lse"))
    if rows.first_word is not None:
        kept = scoring.kept(rows, vector("key_word"))
        used = blocks.zero_outside(kept, weights)
    if not pairs[1:]:
        return used, None, None
    d_logits = weights * (centred if rows.first_word is None else jnp.where(kept, centred, offset))
    return used, d_logits, scoring.through_cap(d_logits, dots)


def _rows(vector: Callable[[str], Any]) -> Rows:
    return Rows(None, None, *map(vector, Rows._fields[2:]))
