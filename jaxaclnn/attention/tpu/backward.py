"""The backward kernel: a tile of keys stays in VMEM while the rows that see it stream past.

One kernel gives all three gradients, so the weights are recomputed once. The query's gradient is
summed in HBM, by one core for each key head and in the order of the keys, so runs repeat exactly.
"""

import functools
from dataclasses import dataclass
from typing import Any, Collection, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxaclnn.attention import guards, ranged
from jaxaclnn.attention.problem import Operands, Problem, Result
from jaxaclnn.attention.tpu import layout, stream
from jaxaclnn.attention.tpu.layout import SUBLANES, matmul
from jaxaclnn.attention.tpu.tiles import LANES, TpuAttentionTiles
from jaxaclnn.numerics import round_up
from jaxaclnn.pallas.tpu import launch
from jaxaclnn.transforms import full

X = dict(r=256, k=512, ahead=1)

@dataclass(frozen=True)
class _Settings:
    scoring: ranged.Scoring
    vector_types: Any
    group: int
    slopes_wanted: bool


class _Keys(NamedTuple):
    """What stays in VMEM."""

    key: Any  # [keys, D]
    key_transposed: Any
    value: Any  # [keys, Dv]
    words: Any  # for dropout, or None


def backward(
    problem: Problem,
    operands: Operands,
    result: Result,
    d_out: jax.Array,
    d_lse: jax.Array,
    wanted: Collection[str],
    tiles: TpuAttentionTiles,
) -> Operands:
    query, key, value = operands[:3]
    (total, heads, size), (_, key_heads, value_size) = query.shape, value.shape
    rows, keys = tiles.backward
    all_rows, all_keys = stream.streamed_length(total, rows), round_up(len(key), keys)
    scoring = ranged.Scoring.of(problem, operands)

    ranges = ranged.key_ranges(problem, all_rows)
    row_ranges = ranged.transposed(ranges, all_keys)
    terms = guards.row_terms(result, d_out, d_lse)
    lse, delta = (jnp.pad(x.T, ((0, 0), (0, all_rows - total))) for x in terms[:2])
    described = ranged.describe_rows(problem, operands, ranges), lse / scoring.factor, delta
    vectors, types = layout.pack(described, heads)
    words = ranged.key_words(problem, all_keys)
    k, v = layout.tokens_first(key, all_keys), layout.tokens_first(value, all_keys)
    k_transposed = layout.tokens_last(key, all_keys)
    depth, width = k_transposed.shape[1], round_up(value_size, 2 * SUBLANES)
    resident = _Keys(k, k_transposed, v, None if words is None else layout.along_sublanes(words))
    streamed = [layout.tokens_last(query, all_rows), layout.tokens_last(d_out, all_rows), vectors]
    # Each row's share of the slopes' gradient travels as one more feature of the query's.
    height = depth + SUBLANES * ("slopes" in wanted)
    zeros = full((heads, height, all_rows), 0, jnp.float32, like=query)

    def by_key(size: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, keys, size), lambda head, tile, *_: (head, tile, 0))

    def by_feature(size: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, size, keys), lambda head, tile, *_: (head, 0, tile))

    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    words_spec = None if words is None else pl.BlockSpec((keys, LANES), lambda _, tile, *__: (tile, 0))
    settings = _Settings(scoring, types, heads // key_heads, "slopes" in wanted)
    runs = stream.runs(row_ranges, keys, rows)
    d_query, d_keys = launch(
        functools.partial(_kernel, settings),
        [runs],
        [zeros, resident, streamed],
        name="attention_backward",
        out_shape=(zeros, [jax.ShapeDtypeStruct((key_heads, n, all_keys), key.dtype) for n in (depth, width)]),
        grid=(key_heads, all_keys // keys),
        semantics=("parallel", "arbitrary"),
        in_specs=[
            in_hbm,
            _Keys(by_key(k.shape[2]), by_feature(depth), by_key(v.shape[2]), words_spec),
            [in_hbm] * len(streamed),
        ],
        out_specs=(in_hbm, [by_feature(depth), by_feature(width)]),
        scratch_shapes=[
            [pltpu.VMEM((n, keys), jnp.float32) for n in (depth, width)],
            pltpu.VMEM((2, height, rows), jnp.float32),
            pltpu.SemaphoreType.DMA((2,)),
            [pltpu.VMEM((2, x.shape[1], rows), x.dtype) for x in streamed],
            *stream.scratch(),
        ],
        input_output_aliases={len(runs): 0},
        vmem_limit_bytes=48 * 2**20,
        interpret=tiles.interpret,
    )
    grads = Operands(
        (d_query[:, :size, :total] * problem.scale).astype(query.dtype).transpose(2, 0, 1),
        d_keys[0][:, :size, : len(key)].transpose(2, 0, 1),
        d_keys[1][:, :value_size, : len(key)].transpose(2, 0, 1),
        slopes=d_query[:, depth, :total].T if settings.slopes_wanted else None,
    )
    return guards.finish_gradients(problem, operands, grads, terms.bad, ranges, row_ranges)


def _kernel(
    settings: _Settings,
    runs: stream.Runs,
    _: Any,
    resident: _Keys,
    streamed: list[Any],
    d_query_hbm: Any,
    d_key_refs: list[Any],
    sums: list[Any],
    d_query_buffer: Any,
    moved: Any,
    buffers: list[Any],
    *stream_scratch: Any,
) -> None:
    key_head, tile = pl.program_id(0), pl.program_id(1)
    group, rows, keys = settings.group, d_query_buffer.shape[2], len(resident.key)
    for ref in sums:
        ref[...] = jnp.zeros(ref.shape, ref.dtype)

    def first_row(tile: Any, step: Any) -> jax.Array:
        return pl.multiple_of(runs.first[tile] + lax.div(step, group) * rows, LANES)

    def window(array: Any, tile: Any, step: Any) -> Any:
        return array.at[key_head * group + lax.rem(step, group), :, pl.ds(first_row(tile, step), rows)]

    def fetch(step: Any) -> Any:
        ends = window(d_query_hbm, tile, step), d_query_buffer.at[step & 1]
        return pltpu.make_async_copy(*ends, moved.at[step & 1])

    def store(step: Any) -> Any:
        ends = d_query_buffer.at[step & 1], window(d_query_hbm, tile, step)
        return pltpu.make_async_copy(*ends, moved.at[step & 1])

    def one_step(step: Any, slot: Any) -> None:
        pl.when(step >= 2)(lambda: store(step - 2).wait())
        fetch(step).start()
        refs = resident, [buffer.at[slot] for buffer in buffers], sums, d_query_buffer.at[step & 1]
        add = functools.partial(_add_gradients, settings, *refs, tile * keys, lambda: fetch(step).wait())
        lax.cond(runs.covers(tile, first_row(tile, step), rows), lambda: add(False), lambda: add(True))
        store(step).start()

    def steps(tile: Any) -> jax.Array:
        return runs.steps[tile] * group

    def sources(tile: Any, step: Any) -> list[Any]:
        return [window(array, tile, step) for array in streamed]

    stream.for_each_step(steps, sources, buffers, one_step, *stream_scratch)
    d_key_refs[0][...] = (sums[0][...] * settings.scoring.scale).astype(d_key_refs[0].dtype)
    d_key_refs[1][...] = (sums[1][...] / settings.scoring.keep_probability).astype(d_key_refs[1].dtype)
    # The next tile may read these rows.
    for step in (steps(tile) - 2, steps(tile) - 1):
        pl.when(step >= 0)(lambda: store(step).wait())


def _add_gradients(
    settings: _Settings,
    resident: _Keys,
    row_refs: list[Any],
    sums: list[Any],
    d_query_ref: Any,
    first_key: Any,
    wait: Any,
    masked: bool,
) -> None:
    scoring, (q_ref, d_out_ref, vectors_ref) = settings.scoring, row_refs
    depth, width, dtype = len(q_ref), len(d_out_ref), q_ref.dtype

    def score(keys, lanes):
        dots = matmul(resident.key[keys, :depth], q_ref[:, lanes])
        d_weights = matmul(resident.value[keys, :width], d_out_ref[:, lanes])
        return dots, d_weights

    later = []
    def absorb(keys, lanes, dots, d_weights):
        rows, lse, delta = layout.unpack(vectors_ref, ..., lanes, settings.vector_types)
        key = first_key + keys.start + lax.broadcasted_iota(jnp.int32, dots.shape, 0)
        used = weights = scoring.exp(scoring.scores(dots, rows, key) - lse)
        if resident.words is not None:
            kept = scoring.kept(rows, jnp.tile(resident.words[keys], (1, dots.shape[1] // LANES)))
            used = jnp.where(kept, weights, 0)
            d_weights = jnp.where(kept, d_weights * (1 / scoring.keep_probability), 0)
        d_logits = weights * (d_weights - delta)
        d_dots = scoring.through_cap(d_logits, dots)
        if masked:
            seen = ranged.visible(rows, key)
            used, d_logits, d_dots = (jnp.where(seen, x, 0) for x in (used, d_logits, d_dots))
        used, d_dots = used.astype(dtype), d_dots.astype(dtype)
        sums[1][:, keys] += matmul(d_out_ref[:, lanes], used, rhs_axis=1)
        sums[0][:, keys] += matmul(q_ref[:, lanes], d_dots, rhs_axis=1)
        later.append((slice(0, depth), lanes, lambda: matmul(resident.key_transposed[:, keys], d_dots)))
        if settings.slopes_wanted:
            share = -(d_logits * scoring.distance(rows, key)).sum(0, keepdims=True)
            later.append((slice(depth, depth + 1), lanes, lambda: share))
        if X.get("early"):
            flush()

    def flush():
        for a, b, f in later:
            d_query_ref[a, b] += f()
        later.clear()

    parts = [(k, r) for k in layout.strips(len(resident.key), X["k"]) for r in layout.strips(q_ref.shape[1], X["r"])]
    queue = []
    if X.get("early"):
        wait()
    for part in parts:
        queue.append((*part, *score(*part)))
        if len(queue) > X["ahead"]:
            absorb(*queue.pop(0))
    for item in queue:
        absorb(*item)
    if not X.get("early"):
        wait()
        flush()
