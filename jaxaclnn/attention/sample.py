"""The small problems on which attention's kernels have their trials."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxaclnn.attention.problem import (
    Band,
    Layout,
    Lengths,
    Operands,
    Origins,
    Problem,
    Ranges,
    Result,
)
from jaxaclnn.attention.xla import passes
from jaxaclnn.attention.xla.tiles import AttentionTiles
from jaxaclnn.dispatch.trials import yardstick
from jaxaclnn.dispatch.trials.samples import (
    Sampler,
    TileSize,
    filled,
    offsets_from,
    random,
    resized,
    rounding_of,
    shrunk,
    uniform,
)

_XLA_TILES = AttentionTiles(((128, 128),))
_PADDING = 13


def narrowed(band: Band, most: int, least: int = -2) -> Band:
    """So that a wide window still hides keys of a sample."""
    before, after = (x and max(min(x, most), least) for x in (band.before, band.after))
    return Band(before, after, band.bottom_right)


def query_size(problem: Problem, operands: Operands) -> float:
    """For logits of about 2, so that no row is a mere average, too small to show an error."""
    return 2 / min(max(abs(problem.scale) * math.sqrt(operands.key.shape[2]), 0.5), 64)


def draw_terms(rng: np.random.Generator, operands: Operands) -> dict[str, Any]:
    slopes = random(rng, operands.slopes, 1 / 32)
    return {
        "slopes": slopes if slopes is None else abs(slopes),
        "sinks": random(rng, operands.sinks),
    }


def rounding(problem: Problem, operands: Operands, *_: Any) -> float:
    return rounding_of(operands.query.dtype)


def _shrink(
    tile: TileSize, problem: Problem, operands: Operands
) -> tuple[Problem, Operands] | None:
    if problem.query_offsets.size < 2:
        return None
    size = max(tile.rows, tile.columns)
    third, sequences = size + size // 8 + 1, 3 if problem.is_padded_batch else 4
    tokens, longest = 3 * third, third if problem.is_padded_batch else 2 * third
    group = shrunk(operands.query.shape[1] // operands.key.shape[1], 4)
    is_costly = operands.bias is not None and group > 2  # XLA reads a table entry by entry
    key_heads = min(operands.key.shape[1], 1 if is_costly else 2)
    heads = key_heads * group

    def unless_shared(x: Any, *shape: int) -> Any:
        sizes = () if x is None else zip(x.shape, shape, strict=True)
        return resized(x, *(1 if own == 1 else size for own, size in sizes))

    def table(x: Any, layout: Layout) -> Any:
        if layout in ("padded", "diagonal"):
            rows = x.shape[2] if layout == "diagonal" else longest
            return unless_shared(x, sequences, heads, rows, longest)
        flat = heads * tokens * (longest if layout == "ragged" else 1)
        return resized(x, tokens, tokens) if layout == "packed" else resized(x, flat)

    band = narrowed(problem.band, size + 9, 0 if _is_for_whole_batch(problem) else -2)
    if problem.bias_layout == "diagonal":  # which comes with causal calls only
        band = dataclasses.replace(band, before=band.before and tokens)
    changes: dict[str, Any] = {}
    for names, length in (
        (("query_offsets", "key_offsets"), sequences + 1),
        (("lengths", "prefix", "alibi_shift", "origins"), sequences),
        (("key_ranges", "segments"), tokens),
        (("keep_bits",), heads * tokens * longest // 8),
    ):
        changes |= {name: resized(getattr(problem, name), length) for name in names}
    small = dataclasses.replace(
        problem,
        band=band,
        cut_band=problem.cut_band and Band(tokens, 0, bottom_right=True),
        mask=table(problem.mask, problem.mask_layout),
        **changes,
    )
    return small, Operands(
        resized(operands.query, tokens, heads, operands.query.shape[2]),
        resized(operands.key, tokens, key_heads, operands.key.shape[2]),
        resized(operands.value, tokens, key_heads, operands.value.shape[2]),
        table(operands.bias, problem.bias_layout),
        unless_shared(operands.slopes, sequences, heads),
        resized(operands.sinks, heads),
    )


def _is_for_whole_batch(problem: Problem) -> bool:
    """CANN's forms that cannot be cut. It takes them only for sequences that are not empty."""
    is_table = problem.bias_layout == "diagonal"
    return is_table or problem.cut_band is not None or problem.keep_bits is not None


def _lengths(problem: Problem, tokens: int, padded: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each sequence's rows and keys: many, none, one, and the rest."""
    third = tokens // 3
    if problem.is_padded_batch:
        return np.full(3, third), np.full(3, third)

    def with_the_rest(*first: int) -> np.ndarray:
        return np.array([*first, tokens - sum(first) - _PADDING * padded])

    queries = with_the_rest(2 * third - 9, 2 * _is_for_whole_batch(problem), 1)
    is_square = _is_for_whole_batch(problem) or problem.segments is not None
    return queries, queries if is_square else with_the_rest(2 * third - 2, 5, 2)


def _positions(lengths: np.ndarray, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's sequence, and its place there. Padding continues the last one."""
    offsets = offsets_from(lengths)
    sequence = np.searchsorted(offsets[1:-1], np.arange(tokens), "right")
    return sequence, np.arange(tokens) - offsets[sequence]


def _draw(
    rng: np.random.Generator, padded: bool, problem: Problem, operands: Operands
) -> tuple[Problem, Operands]:
    tokens = len(operands.query)
    queries, keys = _lengths(problem, tokens, padded)
    (sequence, i), (key_sequence, j) = _positions(queries, tokens), _positions(keys, tokens)
    rows_in_use, keys_in_use = queries.copy(), keys.copy()
    if problem.lengths is not None or problem.segments is not None:
        for in_use in (rows_in_use, keys_in_use):
            in_use[1], in_use[-1] = 0, in_use[-1] - _PADDING * padded
    # Segments of 53 rows, and past them empty ranges.
    stop = np.minimum(i // 53 * 53 + 53, rows_in_use[sequence])
    segments = np.where(i < stop, i // 53 * 53, stop), stop
    first_row, first_key = rng.integers(0, 9, (2, len(keys))) * (problem.origins is not None)

    def parts(kind: Any, like: Any, *values: Any) -> Any:
        return like and kind(*map(filled, like, values))

    drawn = dataclasses.replace(
        problem,
        query_offsets=offsets_from(queries),
        key_offsets=offsets_from(keys),
        window=filled(problem.window, [tokens // 4, 7]),
        lengths=parts(Lengths, problem.lengths, rows_in_use, keys_in_use),
        key_ranges=parts(Ranges, problem.key_ranges, i // 3, np.minimum(i + 9, keys[sequence])),
        segments=parts(Ranges, problem.segments, *segments),
        cut_sequence=filled(problem.cut_sequence, (len(keys) - 1) * problem.band.bottom_right),
        prefix=filled(problem.prefix, keys // 3),
        mask=filled(problem.mask, uniform(rng, problem.mask) < 0.5),
        mask_at_corner=filled(problem.mask_at_corner, padded),
        bias_per_key=filled(problem.bias_per_key, padded),
        alibi_shift=filled(problem.alibi_shift, keys - queries + first_row - first_key),
        dropout_seed=random(rng, problem.dropout_seed),
        head_offset=filled(problem.head_offset, 3),
        sequence_offset=filled(problem.sequence_offset, 2),
        keep_bits=random(rng, problem.keep_bits),
        origins=parts(Origins, problem.origins, first_row, first_key, keys - queries),
    )
    unused_rows, unused_keys = i >= rows_in_use[sequence], j >= keys_in_use[key_sequence]
    return drawn, Operands(
        random(rng, operands.query, query_size(problem, operands), unused_rows),
        random(rng, operands.key, unused=unused_keys),
        random(rng, operands.value, unused=unused_keys),
        random(rng, operands.bias),
        **draw_terms(rng, operands),
    )


def _shrink_backward(
    tile: TileSize, problem: Problem, operands: Operands, result: Result, d_out: Any, d_lse: Any
) -> tuple[Any, ...] | None:
    if (call := _shrink(tile, problem, operands)) is None:
        return None
    rows = call[1].query.shape[:2]
    result, d_out, d_lse = jax.tree.map(
        lambda x: resized(x, *rows, *x.shape[2:]), (result, d_out, d_lse)
    )
    return *call, result, d_out, d_lse


def _draw_backward(
    rng: np.random.Generator,
    padded: bool,
    problem: Problem,
    operands: Operands,
    result: Result,
    d_out: Any,
    d_lse: Any,
) -> tuple[Any, ...]:
    """The forward pass is XLA's, so that this verdict does not rest on the other."""
    problem, operands = call = _draw(rng, padded, problem, operands)
    out, row_max, row_sum = yardstick.on_xla(
        passes.forward, yardstick.widened(call), tiles=_XLA_TILES
    )
    kept = out.astype(result.out.dtype), np.where(row_max == -np.inf, 0, row_max), row_sum
    unused = np.isnan(np.asarray(operands.query)[:, 0, 0])
    return *call, Result(*kept), random(rng, d_out, 1, unused), random(rng, d_lse, 1, unused)


FORWARD = Sampler(_shrink, _draw, _XLA_TILES, rounding)
BACKWARD = Sampler(_shrink_backward, _draw_backward, _XLA_TILES, rounding, times=3)
