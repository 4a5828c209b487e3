"""The backward kernels' loads and products."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.attention.formula.scores import Scoring
from jaxaclnn.attention.gpu import backward, blocks
from jaxaclnn.attention.gpu.jobs import Arrays, Job
from jaxaclnn.attention.hopper import pipeline, products
from jaxaclnn.attention.hopper.pipeline import Memory
from jaxaclnn.attention.hopper.tiles import SHARE
from jaxaclnn.pallas import gpu


def query_kernel(scoring: Scoring, group: int, step: int, inputs: Arrays) -> pipeline.Kernel:
    def load(memory: Memory, job: Job, slot: jax.Array) -> jax.Array:
        return _load_run(memory, job, step, lax.div(job.head, jnp.int32(group)), slot)

    streamed = [name for name in ("key", "value", "key_word") if name in inputs]
    arithmetic = functools.partial(backward.query_gradient, scoring)
    compute = functools.partial(_compute, arithmetic, [("query", "key"), ("d_out", "value")], 1)
    return pipeline.Kernel("backward_query", ["query", "d_out"], [streamed], step, load, compute)


def key_kernel(
    scoring: Scoring, group: int, step: int, inputs: Arrays, wanted: Collection[str]
) -> pipeline.Kernel:
    """It fills the `wanted` outputs, of "key" and "value"."""

    def load(memory: Memory, job: Job, slot: jax.Array) -> jax.Array:
        heads = job.head * group, (job.head + 1) * group
        return lax.fori_loop(*heads, functools.partial(_load_run, memory, job, step), slot)

    arithmetic = functools.partial(backward.key_gradients, scoring)
    return pipeline.Kernel(
        "_".join(["backward", *wanted]),
        kept=["key", "value"] if "key" in wanted else ["key"],
        streams=[[name for name in ("query", "d_out", *backward.ROW_VECTORS) if name in inputs]],
        step=step,
        load=load,
        compute=functools.partial(
            _compute, arithmetic, [("key", "query"), ("value", "d_out")], group
        ),
    )


def _load_run(memory: Memory, job: Job, size: int, head: jax.Array, slot: jax.Array) -> jax.Array:
    (ring,) = memory.streams

    def fill(step: jax.Array, slot: jax.Array) -> None:
        pipeline.fill(memory, ring, slot, head, job.start_of(step, size))

    return ring.go_round(job.steps, fill, slot)


@dataclass
class _Step:
    first: jax.Array
    kept: Arrays
    streamed: Arrays
    pairs: Sequence[tuple[str, str]]  # of a kept and a streamed matrix, for the two products

    def vector(self, name: str) -> jax.Array | None:
        if name not in self.streamed:
            return None
        return blocks.along_columns(blocks.column_vector(self.streamed[name]), SHARE)

    def products(self, offset: Callable[[], Any] | None) -> tuple[jax.Array, Any]:
        (lhs, rhs), (second_lhs, second_rhs) = self.pairs
        dots = products.during_dots(self.kept[lhs], self.streamed[rhs], products.finished)
        if offset is None:
            return dots, None
        term = offset(), self.kept[second_lhs], self.streamed[second_rhs].transpose((1, 0))
        (centred,) = products.add_products(term)
        return dots, centred

    def add(self, sums: Arrays, terms: Mapping[str, tuple[jax.Array, str]]) -> dict[str, Any]:
        triples = ((sums[name], lhs, self.streamed[rhs]) for name, (lhs, rhs) in terms.items())
        return dict(zip(terms, products.add_products(*triples), strict=True))


@dataclass
class _Walk:
    share: pipeline.Share
    pairs: Sequence[tuple[str, str]]
    heads: int
    slot: jax.Array  # the ring's next

    def width(self, name: str) -> int:
        return self.share.inputs[name].shape[2]

    def fold(self, body: Callable[[Any, bool, Any], Any], sums: Any) -> Any:
        share, job, (ring,) = self.share, self.share.job, self.share.memory.streams

        def step(masked: bool, number: jax.Array, carry: Any) -> tuple[Any, jax.Array]:
            sums, slot = carry
            ring.wait(slot)
            streamed = {name: buffer.at[slot] for name, buffer in ring.buffers.items()}
            first = job.start_of(number, share.step)
            sums = body(_Step(first, share.kept, streamed, self.pairs), masked, sums)
            ring.release(slot)
            return sums, ring.after(slot)

        def one_head(_: Any, carry: Any) -> Any:
            carry = lax.fori_loop(0, job.masked, functools.partial(step, True), carry)
            clear = gpu.loop_start(job.masked)
            return lax.fori_loop(clear, job.steps, functools.partial(step, False), carry)

        sums, self.slot = lax.fori_loop(0, self.heads, one_head, (sums, self.slot))
        share.release_kept()
        return sums


def _compute(
    arithmetic: Callable[[Any, Any], None],
    pairs: Sequence[tuple[str, str]],
    heads: int,
    share: pipeline.Share,
    slot: jax.Array,
) -> jax.Array:
    walk = _Walk(share, pairs, heads, slot)
    arithmetic(share, walk)
    return walk.slot
