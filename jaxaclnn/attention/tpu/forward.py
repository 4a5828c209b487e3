"""The forward kernel: a tile of rows stays in VMEM while the keys that it sees stream past."""

import functools
import os
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxaclnn.attention import guards, ranged, scores
from jaxaclnn.attention.problem import Operands, Problem, Result
from jaxaclnn.attention.tpu import layout, stream
from jaxaclnn.attention.tpu.layout import SUBLANES, matmul
from jaxaclnn.attention.tpu.tiles import LANES, TpuAttentionTiles
from jaxaclnn.numerics import round_up
from jaxaclnn.pallas.tpu import launch

X = dict(r=256, k=512, ahead=1)

@dataclass(frozen=True)
class _Settings:
    scoring: ranged.Scoring
    vector_types: Any
    steps_per_key_head: int  # along the grid's first axis


def forward(problem: Problem, operands: Operands, tiles: TpuAttentionTiles) -> Result:
    query, key, value = operands[:3]
    (total, heads, _), (_, key_heads, value_size) = query.shape, value.shape
    (rows, keys), group = tiles.forward, heads // key_heads
    together = max(n for n in range(1, tiles.heads + 1) if group % n == 0)
    all_rows, all_keys = round_up(total, rows), stream.streamed_length(len(key), keys)

    ranges = ranged.key_ranges(problem, all_rows)
    sinks = ranged.sinks_of_rows(problem, operands, all_rows)
    vectors, types = layout.pack((ranged.describe_rows(problem, operands, ranges), sinks), heads)
    k, v = layout.tokens_first(key, all_keys), layout.tokens_last(value, all_keys)
    q = layout.tokens_last(query, all_rows, k.shape[2])
    streamed = [k, v]
    buffers = [pltpu.VMEM((2, keys, k.shape[2]), k.dtype), pltpu.VMEM((2, v.shape[1], keys), v.dtype)]
    if (words := ranged.key_words(problem, all_keys)) is not None:
        streamed.append(layout.along_sublanes(words))
        buffers.append(pltpu.VMEM((2, keys, LANES), words.dtype))

    def resident(height: int) -> pl.BlockSpec:
        return pl.BlockSpec((together, height, rows), lambda head, tile, *_: (head, 0, tile))

    settings = _Settings(ranged.Scoring.of(problem, operands), types, group // together)
    out, statistics = launch(
        functools.partial(_kernel, settings),
        [stream.runs(ranges, rows, keys)],
        [q, vectors, streamed],
        name="attention_forward",
        out_shape=(
            jax.ShapeDtypeStruct((heads, v.shape[1], all_rows), query.dtype),
            jax.ShapeDtypeStruct((heads, 2, all_rows), jnp.float32),
        ),
        grid=(heads // together, all_rows // rows),
        semantics=("parallel", "arbitrary"),
        in_specs=[
            resident(q.shape[1]),
            resident(vectors.shape[1]),
            [pl.BlockSpec(memory_space=pl.ANY)] * len(streamed),
        ],
        out_specs=(resident(v.shape[1]), resident(2)),
        scratch_shapes=[
            Result(*(pltpu.VMEM((together, n, rows), jnp.float32) for n in (v.shape[1], 1, SUBLANES))),
            buffers,
            *stream.scratch(),
        ],
        vmem_limit_bytes=48 * 2**20,
        interpret=tiles.interpret,
    )
    row_max, row_sum = statistics[..., :total].transpose(1, 2, 0)
    result = Result(out[:, :value_size, :total].transpose(2, 0, 1), row_max, row_sum)
    return guards.spoil_result(result, operands, ranges)


def _kernel(
    settings: _Settings,
    runs: stream.Runs,
    q_ref: Any,
    vectors_ref: Any,
    streamed: list[Any],
    out_ref: Any,
    statistics_ref: Any,
    state: Result,
    buffers: list[Any],
    *stream_scratch: Any,
) -> None:
    tile, keys = pl.program_id(1), buffers[0].shape[1]
    key_head = lax.div(pl.program_id(0), settings.steps_per_key_head)
    for ref, start in zip(state, (0, -jnp.inf, 0), strict=True):
        ref[...] = jnp.full(ref.shape, start, ref.dtype)

    def sources(tile: Any, step: Any) -> list[Any]:
        span = pl.ds(pl.multiple_of(runs.first[tile] + step * keys, LANES), keys)
        k, v, *words = streamed
        return [k.at[key_head, span], v.at[key_head, :, span], *(x.at[span] for x in words)]

    def attend(step: Any, slot: Any) -> None:
        first = runs.first[tile] + step * keys

        def each_head(masked: bool) -> None:
            refs = q_ref, vectors_ref, [buffer.at[slot] for buffer in buffers], state
            pl.loop(0, len(q_ref))(functools.partial(_attend, settings, *refs, first, masked))

        lax.cond(runs.covers(tile, first, keys), lambda: each_head(False), lambda: each_head(True))

    stream.for_each_step(lambda tile: runs.steps[tile], sources, buffers, attend, *stream_scratch)

    @pl.loop(0, len(q_ref))
    def _(head: Any) -> None:
        _, sink = layout.unpack(vectors_ref, head, slice(None), settings.vector_types)
        total = state.row_sum[head].sum(0, keepdims=True)
        row_max, row_sum, normaliser = settings.scoring.finish(state.row_max[head], total, sink)
        out_ref[head] = (state.out[head] * normaliser).astype(out_ref.dtype)
        statistics_ref[head, :1], statistics_ref[head, 1:] = row_max, row_sum


def _attend(
    settings: _Settings,
    q_ref: Any,
    vectors_ref: Any,
    tile_refs: list[Any],
    state: Result,
    first_key: Any,
    masked: bool,
    head: Any,
) -> None:
    """One step of the online softmax, for one head."""
    scoring, (k_ref, v_ref, *words) = settings.scoring, tile_refs

    def score(keys: slice, lanes: slice) -> jax.Array:
        rows, _ = layout.unpack(vectors_ref, head, lanes, settings.vector_types)
        dots = matmul(k_ref[keys], q_ref[head, :, lanes])
        key = first_key + keys.start + lax.broadcasted_iota(jnp.int32, dots.shape, 0)
        block = scoring.scores(dots, rows, key)
        return jnp.where(ranged.visible(rows, key), block, -jnp.inf) if masked else block

    def absorb(keys: slice, lanes: slice, block: jax.Array) -> None:
        rows, _ = layout.unpack(vectors_ref, head, lanes, settings.vector_types)
        before = state.row_max[head, :, lanes]
        row_max = jnp.maximum(before, block.max(0, keepdims=True))
        shift = scores.shift_for(row_max)
        weights, decay = scoring.exp(block - shift), scoring.exp(before - shift)
        state.row_max[head, :, lanes] = row_max
        partial = weights.reshape(-1, SUBLANES, weights.shape[1]).sum(0)
        state.row_sum[head, :, lanes] = state.row_sum[head, :, lanes] * decay + partial
        if words:
            key_word = jnp.tile(words[0][keys], (1, weights.shape[1] // LANES))
            weights = jnp.where(scoring.kept(rows, key_word), weights, 0)
        mixed = matmul(v_ref[:, keys], weights.astype(v_ref.dtype))
        state.out[head, :, lanes] = state.out[head, :, lanes] * decay + mixed

    parts = [(k, r) for k in layout.strips(len(k_ref), X["k"]) for r in layout.strips(q_ref.shape[2], X["r"])]
    queue = []
    for part in parts:
        queue.append((*part, score(*part)))
        if len(queue) > X["ahead"]:
            absorb(*queue.pop(0))
    for item in queue:
        absorb(*item)
