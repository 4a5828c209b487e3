"""The backward kernel: a tile of keys stays in VMEM while the rows that see it stream past.

One kernel gives all three gradients, so the weights are recomputed once. The query's gradient is
summed in HBM, by one core for each key head and in the order of the keys, so runs repeat exactly.
A block of scores is [keys, rows], which leaves no product that needs it transposed.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxaclnn.attention.formula.ranges import key_ranges, transposed
from jaxaclnn.attention.formula.scores import Scoring
from jaxaclnn.attention.kernels import guards, top_scores
from jaxaclnn.attention.kernels.vectors import key_words
from jaxaclnn.attention.problem import Operands, Problem, Ranges, Result, result_type
from jaxaclnn.attention.tpu import layout, stream
from jaxaclnn.attention.tpu.layout import as_column, matmul, widened
from jaxaclnn.attention.tpu.tiles import VMEM_LIMIT, TpuAttentionTiles, largest_divisor
from jaxaclnn.core.numerics import exponent_of, finite_or, power_of_two, round_up
from jaxaclnn.dispatch.chips import LANES, SUBLANES
from jaxaclnn.pallas.tpu import launch


@dataclass(frozen=True)
class _Settings:
    scoring: Scoring
    vector_types: Any
    head_groups: int  # for each key head; the query heads of a group step together
    slopes_wanted: bool


class _Keys(NamedTuple):
    """What stays in VMEM."""

    key: Any  # [keys, D]
    value: Any  # [keys, Dv]
    word: Any  # for dropout, or None
    transposed: Any = None  # [D, keys]


class _Rows(NamedTuple):
    """What streams past."""

    query: Any  # [heads, rows, D]
    d_out: Any  # [heads, rows, Dv]
    vectors: Any  # int32 [heads, 8 or 16, rows]: stacked, so that one copy moves them all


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
    (total, heads, size), key_heads, (rows, keys) = query.shape, key.shape[1], tiles.backward
    all_rows, all_keys = stream.streamed_length(total, rows), round_up(len(key), keys)
    ranges = key_ranges(problem, all_rows)
    row_ranges = transposed(ranges, all_keys)
    terms = guards.row_terms(result, d_out, d_lse)
    streamed, types = _streamed(problem, operands, ranges, result, terms, d_out)
    k, v = layout.finite_by_head(key, all_keys), layout.finite_by_head(value, all_keys)
    words = key_words(problem, all_keys)
    # Each row's share of the slopes' gradient travels as one more feature of the query's.
    depth = round_up(size, 2 * SUBLANES)
    height = depth + SUBLANES * ("slopes" in wanted)
    zeros = jnp.zeros((heads, height, all_rows), jnp.float32)

    def matrix(x: jax.Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, keys, x.shape[2]), lambda head, tile, _: (head, tile, 0))

    runs = stream.runs(row_ranges, keys, rows)
    together = largest_divisor(heads // key_heads, tiles.backward_heads)
    head_groups = heads // key_heads // together
    settings = _Settings(Scoring.of(problem, operands), types, head_groups, height > depth)
    word_spec = None if words is None else pl.BlockSpec((1, keys), lambda _, tile, __: (0, tile))
    dtype = result_type(problem, operands)
    d_query, d_key, d_value = launch(
        functools.partial(_kernel, settings),
        [runs],
        [zeros, _Keys(k, v, None if words is None else words[None]), streamed],
        name="attention_backward",
        out_shape=(zeros, *(jax.ShapeDtypeStruct(x.shape, dtype) for x in (k, v))),
        grid=(key_heads, all_keys // keys),
        semantics=("parallel", "arbitrary"),
        in_specs=[
            stream.in_hbm(zeros),
            _Keys(matrix(k), matrix(v), word_spec),
            stream.in_hbm(streamed),
        ],
        out_specs=(stream.in_hbm(zeros), matrix(k), matrix(v)),
        scratch_shapes=[
            [pltpu.VMEM((keys, x.shape[2]), jnp.float32) for x in (k, v)],
            pltpu.VMEM((depth, keys), k.dtype),
            None if words is None else pltpu.VMEM((keys, LANES), words.dtype),
            pltpu.VMEM((2, together, height, rows), jnp.float32),
            pltpu.SemaphoreType.DMA((2,)),
            _Rows(
                pltpu.VMEM((2, together, rows, k.shape[2]), k.dtype),
                pltpu.VMEM((2, together, rows, v.shape[2]), v.dtype),
                pltpu.VMEM((2, together, streamed.vectors.shape[1], rows), jnp.int32),
            ),
            *stream.scratch(),
        ],
        input_output_aliases={len(runs): 0},
        vmem_limit_bytes=VMEM_LIMIT,
        interpret=tiles.interpret,
    )
    # The barrier has XLA narrow the sums before it transposes them.
    narrow = lax.optimization_barrier((d_query[:, :size, :total] * problem.scale).astype(dtype))
    grads = Operands(
        narrow.transpose(2, 0, 1),
        layout.from_heads(d_key, key),
        layout.from_heads(d_value, value),
        slopes=d_query[:, depth, :total].T if height > depth else None,
    )
    return guards.finish_gradients(problem, operands, grads, terms.bad, ranges, row_ranges)


def _streamed(
    problem: Problem,
    operands: Operands,
    ranges: Ranges,
    result: Result,
    terms: guards.RowTerms,
    d_out: jax.Array,
) -> tuple[_Rows, Any]:
    """Every row's arrays, and the tree of its vectors' types."""
    (total, heads, _), all_rows = d_out.shape, len(ranges.start)
    headroom = _headroom(problem, operands.value, d_out)
    shift, factor = _normaliser(Scoring.of(problem, operands), result, headroom)
    shift, factor = jnp.where(terms.idle, jnp.inf, shift), jnp.where(terms.idle, 0, factor)
    by_row = shift, terms.delta * factor, factor
    *statistics, factor = (jnp.pad(x.T, ((0, 0), (0, all_rows - total))) for x in by_row)
    wide = layout.finite_by_head(d_out, all_rows).astype(jnp.float32)
    scaled = (wide * factor[..., None]).astype(d_out.dtype)
    vectors = (*layout.row_vectors(problem, operands, ranges), *statistics)
    words = [lax.bitcast_convert_type(x, jnp.int32) for x in jax.tree.leaves(vectors)]
    stacked = jnp.stack([jnp.broadcast_to(x, (heads, all_rows)) for x in words], 1)
    stacked = jnp.pad(stacked, ((0, 0), (0, -len(words) % SUBLANES), (0, 0)))
    query = layout.finite_by_head(operands.query, all_rows)
    return _Rows(query, scaled, stacked), jax.tree.map(lambda x: x.dtype, vectors)


def _normaliser(
    scoring: Scoring, result: Result, headroom: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A shift and a factor for each row: its weights are `scoring.exp(score - shift) * factor`.

    The kernel takes only the shift, and finds the factor in the cotangent. That factor is the
    `headroom`, times what rounding took from the shift: beside a large score, all of the row's sum.
    """
    top, row_sum = top_scores.of(scoring, result)
    # The barrier keeps XLA from cancelling the two `top`.
    shift = lax.optimization_barrier(top + jnp.log(row_sum * headroom) / scoring.factor)
    return shift, scoring.exp(shift - top) / row_sum


def _headroom(problem: Problem, value: jax.Array, d_out: jax.Array) -> jax.Array:
    """For each row, a power of two that keeps its cotangent's product with any value finite.

    A hidden pair then needs only its weight masked, not its gradient too, which costs a tenth of
    the kernel's time. The row's weights are divided by it. It is 1 unless numbers are huge.
    """
    rows, values = d_out.astype(jnp.float32), finite_or(value.astype(jnp.float32), 0)
    spare = 126 - int(value.shape[2] / problem.keep_probability).bit_length()
    excess = exponent_of(jnp.abs(rows).max(2)) + exponent_of(jnp.abs(values).max()) - spare
    return power_of_two(-jnp.clip(excess, 0, 125))


def _kernel(
    settings: _Settings,
    runs: stream.Runs,
    _: Any,
    resident: _Keys,
    streamed: _Rows,
    d_query_hbm: Any,
    d_key_ref: Any,
    d_value_ref: Any,
    sums: list[Any],
    transposed_ref: Any,
    word_ref: Any,
    d_query_buffer: Any,
    moved: Any,
    buffers: _Rows,
    *stream_scratch: Any,
) -> None:
    key_head, tile, scoring = pl.program_id(0), pl.program_id(1), settings.scoring
    (_, together, _, rows), (depth, keys) = d_query_buffer.shape, transposed_ref.shape
    for ref in sums:
        ref[...] = jnp.zeros(ref.shape, ref.dtype)
    transposed_ref[...] = resident.key[...].T[:depth]
    if word_ref is not None:
        word_ref[...] = as_column(resident.word[...])
    resident = resident._replace(word=word_ref, transposed=transposed_ref)

    def steps(tile: Any) -> jax.Array:
        return runs.steps[tile] * settings.head_groups

    def place(tile: Any, step: Any) -> tuple[Any, Any]:
        """A step's query heads and their rows."""
        head_group = key_head * settings.head_groups + lax.rem(step, settings.head_groups)
        start = runs.start(tile, lax.div(step, settings.head_groups), rows)
        return pl.ds(head_group * together, together), pl.ds(start, rows)

    def sources(tile: Any, step: Any) -> _Rows:
        heads, span = place(tile, step)
        query, d_out, vectors = streamed
        return _Rows(query.at[heads, span], d_out.at[heads, span], vectors.at[heads, :, span])

    def d_query_copy(step: Any, *, back: bool) -> Any:
        heads, span = place(tile, step)
        ends = d_query_hbm.at[heads, :, span], d_query_buffer.at[step & 1]
        return pltpu.make_async_copy(*(ends[::-1] if back else ends), moved.at[step & 1])

    def finish_storing(step: Any) -> None:
        pl.when(step >= 0)(lambda: d_query_copy(step, back=True).wait())

    def one_step(step: Any, loaded: _Rows) -> None:
        finish_storing(step - 2)
        fetch = d_query_copy(step, back=False)
        fetch.start()

        def add(masked: bool) -> None:
            for head in range(together):
                own = _Rows(*(ref.at[head] for ref in loaded))
                parts = _add_gradients(settings, resident, own, sums, tile * keys, masked)
                if head == 0:
                    fetch.wait()  # this late, the copy hides behind the head's matmuls
                for first, part in zip((0, depth), parts, strict=False):
                    d_query_buffer[step & 1, head, first : first + len(part)] += part

        whole = runs.covers(tile, place(tile, step)[1].start, rows)
        lax.cond(whole, lambda: add(False), lambda: add(True))
        d_query_copy(step, back=True).start()

    stream.for_each_step(steps, sources, buffers, one_step, *stream_scratch)
    d_key_ref[...] = (sums[0][...] * scoring.scale).astype(d_key_ref.dtype)
    d_value_ref[...] = (sums[1][...] * (1 / scoring.keep_probability)).astype(d_value_ref.dtype)
    # One tile's steps never share a row, but the next tile's may be these.
    finish_storing(steps(tile) - 2)
    finish_storing(steps(tile) - 1)


def _add_gradients(
    settings: _Settings,
    resident: _Keys,
    loaded: _Rows,
    sums: list[Any],
    first_key: Any,
    masked: bool,
) -> list[jax.Array]:
    """One head's five products, in the order that schedules best. Returns the query's part."""
    scoring, dtype = settings.scoring, loaded.query.dtype
    dtypes, tree = jax.tree.flatten(settings.vector_types)
    vectors = (lax.bitcast_convert_type(loaded.vectors[n : n + 1], x) for n, x in enumerate(dtypes))
    window, rows, shift, delta = jax.tree.unflatten(tree, vectors)

    dots = matmul(resident.key[...], loaded.query[...], rhs_axis=1)
    key = first_key + lax.broadcasted_iota(jnp.int32, dots.shape, 0)
    if masked and scoring.softcap is not None:
        dots = jnp.where(jnp.isnan(dots), 0, dots)  # a hidden pair's product may have overflowed
    exponent = scoring.scores(dots, rows, key) - shift
    used = weights = scoring.exp(
        jnp.where(window.sees(key), exponent, -jnp.inf) if masked else exponent
    )
    if resident.word is not None:
        kept = scoring.kept(rows, widened(resident.word[...], dots.shape[1]))
        used = jnp.where(kept, weights, 0)
    sums[1][...] += matmul(used.astype(dtype), loaded.d_out[...])

    d_weights = matmul(resident.value[...], loaded.d_out[...], rhs_axis=1)
    if resident.word is None:
        d_logits = weights * (d_weights - delta)
    else:
        d_logits = used * (d_weights * (1 / scoring.keep_probability)) - weights * delta
    d_dots = scoring.through_cap(d_logits, dots).astype(dtype)
    sums[0][...] += matmul(d_dots, loaded.query[...])
    d_query = matmul(resident.transposed[...], d_dots)
    if not settings.slopes_wanted:
        return [d_query]
    return [d_query, -(d_logits * scoring.distance(rows, key)).sum(0, keepdims=True)]
