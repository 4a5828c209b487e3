"""The forward kernel: a tile of rows stays in VMEM while the keys that it sees stream past.

A block of scores is [rows, keys]. What belongs to a row is kept repeated across the 128 lanes.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxaclnn.attention.formula import softmax
from jaxaclnn.attention.formula.ranges import key_ranges
from jaxaclnn.attention.formula.scores import Scoring
from jaxaclnn.attention.kernels import guards, top_scores
from jaxaclnn.attention.kernels.vectors import key_words
from jaxaclnn.attention.problem import Operands, Problem, Result, result_type
from jaxaclnn.attention.tpu import layout, stream
from jaxaclnn.attention.tpu.layout import as_column, matmul, widened
from jaxaclnn.attention.tpu.tiles import VMEM_LIMIT, TpuAttentionTiles, largest_divisor
from jaxaclnn.core.numerics import round_up
from jaxaclnn.dispatch.chips import LANES
from jaxaclnn.pallas.tpu import launch


@dataclass(frozen=True)
class _Settings:
    scoring: Scoring
    steps_per_key_head: int  # along the grid's first axis


class _Keys(NamedTuple):
    """What streams past."""

    key: Any  # [D, keys]
    value: Any  # [keys, Dv]
    word: Any  # [1, keys] for dropout, or None


class _Ending(NamedTuple):
    """What each row needs once it has seen all its keys."""

    poison: Any  # NaN if one of them was not finite, else 0
    sink: Any


def forward(problem: Problem, operands: Operands, tiles: TpuAttentionTiles) -> Result:
    query, key, value = operands[:3]
    (total, heads, _), (rows, keys) = query.shape, tiles.forward
    group = heads // key.shape[1]
    together = largest_divisor(group, tiles.forward_heads)
    all_rows, all_keys = round_up(total, rows), stream.streamed_length(len(key), keys)

    ranges = key_ranges(problem, all_rows)
    vectors = layout.row_vectors(problem, operands, ranges)
    sinks = softmax.sinks_of_rows(problem, operands, all_rows)
    poison = jnp.where(guards.sees_bad_key(operands, ranges).T, jnp.nan, jnp.float32(0))
    vectors, ending = jax.tree.map(lambda x: x[:, None], (vectors, _Ending(poison, sinks)))
    # A row's numbers reach no other row, so the query needs neither zeros for NaN nor padding.
    q = layout.by_head(query, max(total, rows))
    k, v = layout.finite_by_head(key, all_keys), layout.finite_by_head(value, all_keys)
    words = key_words(problem, all_keys)
    streamed = _Keys(k.swapaxes(1, 2), v, None if words is None else words[None])
    (_, _, depth), width = k.shape, v.shape[2]

    def matrix(size: int) -> pl.BlockSpec:
        return pl.BlockSpec((together, rows, size), lambda head, tile, _: (head, tile, 0))

    def vector(x: Any) -> pl.BlockSpec:
        if x.shape[0] == 1:
            return pl.BlockSpec((1, 1, rows), lambda head, tile, _: (0, 0, tile))
        return pl.BlockSpec((together, 1, rows), lambda head, tile, _: (head, 0, tile))

    statistic = jax.ShapeDtypeStruct((heads, 1, all_rows), jnp.float32)
    buffers = _Keys(
        pltpu.VMEM((2, depth, keys), k.dtype),
        pltpu.VMEM((2, keys, width), v.dtype),
        None if words is None else pltpu.VMEM((2, 1, keys), words.dtype),
    )
    scoring, dtype = Scoring.of(problem, operands), result_type(problem, operands)
    out, *statistics = launch(
        functools.partial(_kernel, _Settings(scoring, group // together)),
        [stream.runs(ranges, rows, keys)],
        [q, vectors, ending, streamed],
        name="attention_forward",
        out_shape=(jax.ShapeDtypeStruct((*q.shape[:2], width), dtype), statistic, statistic),
        grid=(heads // together, all_rows // rows),
        semantics=("parallel", "arbitrary"),
        in_specs=[matrix(depth), *jax.tree.map(vector, (vectors, ending)), stream.in_hbm(streamed)],
        out_specs=(matrix(width), vector(statistic), vector(statistic)),
        scratch_shapes=[
            Result(*(pltpu.VMEM((together, rows, n), jnp.float32) for n in (width, LANES, LANES))),
            jax.tree.map(
                lambda x: pltpu.VMEM((min(len(x), together), rows, LANES), x.dtype), vectors
            ),
            buffers,
            *stream.scratch(),
        ],
        vmem_limit_bytes=VMEM_LIMIT,
        interpret=tiles.interpret,
    )
    out = out[:, :total, : value.shape[2]].swapaxes(0, 1)
    return top_scores.result(scoring, out, *(x[:, 0, :total].T for x in statistics))


def _kernel(
    settings: _Settings,
    runs: stream.Runs,
    q_ref: Any,
    vectors: Any,
    ending: _Ending,
    streamed: _Keys,
    out_ref: Any,
    top_ref: Any,
    sum_ref: Any,
    state: Result,
    columns: Any,
    buffers: _Keys,
    *stream_scratch: Any,
) -> None:
    tile, heads, keys = pl.program_id(1), q_ref.shape[0], buffers.value.shape[1]
    key_head = lax.div(pl.program_id(0), settings.steps_per_key_head)
    for ref, start in zip(state, (0, -jnp.inf, 0), strict=True):
        ref[...] = jnp.full(ref.shape, start, ref.dtype)
    for vector, column in zip(*map(jax.tree.leaves, (vectors, columns)), strict=True):
        for head in range(column.shape[0]):
            column[head] = as_column(vector[head])

    def sources(tile: Any, step: Any) -> _Keys:
        span = pl.ds(runs.start(tile, step, keys), keys)
        word = None if streamed.word is None else streamed.word.at[:, span]
        return _Keys(streamed.key.at[key_head, :, span], streamed.value.at[key_head, span], word)

    def attend(step: Any, loaded: _Keys) -> None:
        first = runs.start(tile, step, keys)

        def each_head(masked: bool) -> None:
            # Unrolled, the heads would take a tenth fewer cycles and minutes to compile.
            refs = q_ref, columns, loaded, state
            pl.loop(0, heads)(functools.partial(_attend, settings.scoring, *refs, first, masked))

        lax.cond(runs.covers(tile, first, keys), lambda: each_head(False), lambda: each_head(True))

    stream.for_each_step(lambda tile: runs.steps[tile], sources, buffers, attend, *stream_scratch)

    @pl.loop(0, heads)
    def _(head: Any) -> None:
        top_score, total = state.row_max[head].T[:1], state.row_sum[head].T.sum(0, keepdims=True)
        poison, sink = jax.tree.map(lambda ref: ref[head], ending)
        # An infinite query can give scores of -inf, which would pass for hidden ones.
        poison += (q_ref[head].astype(jnp.float32) * 0).T.sum(0, keepdims=True)
        window = jax.tree.map(lambda ref: ref[0], vectors[0])
        poison = jnp.where(window.is_empty(), 0, poison)
        top_score, total = top_score + poison, total + poison
        top_ref[head], sum_ref[head], normaliser = settings.scoring.finish(top_score, total, sink)
        out = state.out[head] * widened(as_column(normaliser), out_ref.shape[2])
        out_ref[head] = out.astype(out_ref.dtype)


def _attend(
    scoring: Scoring,
    q_ref: Any,
    columns: Any,
    loaded: _Keys,
    state: Result,
    first_key: Any,
    masked: bool,
    head: Any,
) -> None:
    """One step of the online softmax, for one head."""
    keys, width = loaded.value.shape
    window, rows = jax.tree.map(lambda x: widened(x[head if x.shape[0] > 1 else 0], keys), columns)
    dots = matmul(q_ref[head], loaded.key[...])
    key = first_key + lax.broadcasted_iota(jnp.int32, dots.shape, 1)
    block = scoring.scores(dots, rows, key)
    if masked:
        block = jnp.where(window.sees(key), block, -jnp.inf)
    before = state.row_max[head]
    state.row_max[head] = row_max = jnp.maximum(before, block.max(1, keepdims=True))
    # Without a mask or ALiBi's slopes, which may be infinite, every row has seen something.
    shift = softmax.shift_for(row_max) if masked or scoring.alibi else row_max
    weights, decay = scoring.exp(block - widened(shift, keys)), scoring.exp(before - shift)
    # Each lane keeps a sum of its own until the end, since summing across lanes is slow.
    by_lane = functools.reduce(jnp.add, jnp.split(weights, keys // LANES, axis=1))
    state.row_sum[head] = state.row_sum[head] * decay + by_lane
    if loaded.word is not None:
        weights = jnp.where(scoring.kept(rows, loaded.word[...]), weights, 0)
    mixed = matmul(weights.astype(loaded.value.dtype), loaded.value[...])
    state.out[head] = state.out[head] * widened(decay, width) + mixed
