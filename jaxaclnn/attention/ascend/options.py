"""A described call as CANN's arguments.

Each sparse mode sets conditions on the lengths, which are traced here. So every sequence is cut
down to a piece that meets them, which drops only rows that see no key and keys that no row sees.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn.ascend.calls import AttentionOptions, Pieces
from jaxaclnn.attention.formula import tables
from jaxaclnn.attention.formula.ranges import (
    bounded_reach,
    key_range,
    key_ranges,
    positions,
    reaches,
)
from jaxaclnn.attention.problem import Band, Operands, Pairs, Problem
from jaxaclnn.core.arguments import INT32_MAX
from jaxaclnn.vendor.encodings import TABLE_ROWS, prefix_mask, triangle_mask

_REPAIR_EMPTY_ROWS = 2  # as `inner_precise`


def mask_forms(problem: Problem) -> tuple[Problem, Problem]:
    """The call if `mask_at_corner` turns out true, and if it turns out false."""
    assert problem.mask is not None
    packed = dataclasses.replace(problem, mask_at_corner=None)
    return dataclasses.replace(packed, mask=problem.mask[None, None], mask_layout="padded"), packed


def translate(problem: Problem, operands: Operands) -> list[AttentionOptions]:
    """One set of options, or two that serve different rows."""
    whole = _whole_sequences(problem) if problem.segments is None else _segments(problem)
    plain = _with_terms(AttentionOptions(whole, problem.scale), problem, operands)
    if problem.mask is not None:
        parts = [_dense(plain, problem)]
    elif problem.prefix is not None:
        parts = _prefixed(plain, problem.prefix, problem.band.bottom_right)
    else:
        parts = [_banded(plain, problem, trim=not is_one_call(problem, operands))]
    if is_one_call(problem, operands):
        return parts
    return [part._replace(pieces=_without_idle(part.pieces)) for part in parts]


def is_one_call(problem: Problem, operands: Operands) -> bool:
    """Whether something spans the whole batch, so that it cannot be cut.

    These all come from the `aclnn` functions, whose callers owe CANN's conditions anyway.
    """
    return any(x is not None for x in (problem.cut_band, problem.keep_bits, operands.bias))


def has_backward(problem: Problem, operands: Operands) -> bool:
    """Whether the backward operator takes it. It refuses a band of one key, and a packed mask."""
    if problem.keep_bits is not None and np.float32(problem.keep_probability) == 1:
        return False  # it would ignore the bits
    before, after = problem.band.before, problem.band.after
    if problem.mask is None:
        if problem.window is not None:  # which may turn out to be one key wide
            return False
        if after is not None and after < 0 and is_one_call(problem, operands):
            return False  # it wants -after keys even of an empty sequence, which cannot be left out
        return before is None or after is None or before + after > 0
    several = problem.query_offsets.size > 2
    return not (problem.mask_layout == "packed" and several and is_one_call(problem, operands))


def mask_varies(problem: Problem) -> bool:
    """Whether the dense mask, with the ranges folded in, differs between sequences or heads."""
    if problem.mask is None:
        return False
    if problem.mask_layout == "packed":
        return problem.mask_at_corner is not None and _ranges_vary(problem)
    return problem.mask.shape[:2] != (1, 1) or _ranges_vary(problem)


def _whole_sequences(problem: Problem) -> Pieces:
    queries, keys = problem.query_offsets, problem.key_offsets
    zeros = jnp.zeros_like(queries[1:])
    shift = zeros if problem.alibi_shift is None else problem.alibi_shift
    if problem.cut_band is not None:  # in mode 8, CANN itself keeps it for the first sequence
        shift = zeros + shift[0]
    rows, seen = problem.lengths or (jnp.diff(queries), jnp.diff(keys))
    extents = queries[:-1], rows, keys[:-1], seen
    return Pieces(*extents, zeros + INT32_MAX, zeros + INT32_MAX, zeros, shift)


def _segments(problem: Problem) -> Pieces:
    """A piece for each row, which is empty unless a segment starts there."""
    assert problem.segments is not None
    start, stop = problem.segments
    sequence, i = positions(problem.query_offsets, len(start))
    first = problem.query_offsets[sequence] + jnp.where(i == start, start, stop)
    size, zeros = jnp.where(i == start, stop - start, 0), jnp.zeros_like(start)
    return Pieces(first, size, first, size, zeros + INT32_MAX, zeros + INT32_MAX, zeros, zeros)


def _with_terms(plain: AttentionOptions, problem: Problem, operands: Operands) -> AttentionOptions:
    plain = plain._replace(drop_mask=problem.keep_bits, keep_prob=problem.keep_probability)
    if (slopes := operands.slopes) is not None:
        shift = slopes[0] if len(slopes) == 1 else slopes
        return plain._replace(real_shift=shift, pse_type=3 if problem.alibi_root else 2)
    if operands.bias is not None:
        table = _fitted_table(problem, operands.bias, plain.pieces.keys.max())
        return plain._replace(real_shift=table, pse_type=0 if problem.bias_scale == 1 else 1)
    return plain


def _fitted_table(problem: Problem, table: jax.Array, longest: jax.Array) -> jax.Array:
    """The compressed bias, with the rows that CANN expects when W is the longest length."""
    sequences, heads, _, width = table.shape
    head, row, j = (x.astype(jnp.int32) for x in jnp.ogrid[:heads, :TABLE_ROWS, :width])
    i = jnp.maximum(row + longest - TABLE_ROWS, 0)

    def one_sequence(sequence: jax.Array) -> jax.Array:
        entries = tables.read(problem, "diagonal", table, Pairs(sequence, head, i, j))
        return jnp.broadcast_to(entries, table.shape[1:])

    return jax.vmap(one_sequence)(jnp.arange(sequences, dtype=jnp.int32))


def _banded(plain: AttentionOptions, problem: Problem, trim: bool) -> AttentionOptions:
    band, pieces = problem.band, plain.pieces
    if problem.cut_band is not None:
        mode, pieces = 7 if band.bottom_right else 8, _cut(pieces, problem)
    elif problem.window is not None:
        mode, pieces = 4, _window(pieces, problem)
    elif _is_unbounded(problem):
        return plain
    elif band.before is None and band.after == 0:
        mode = 3 if band.bottom_right else 2
        if band.bottom_right and trim:
            pieces = _skip_rows(pieces, jnp.maximum(pieces.queries - pieces.keys, 0))
    else:
        mode, pieces = 4, _window(pieces, problem) if trim else _with_counts(pieces, band)
    return plain._replace(pieces=pieces, sparse_mode=mode, atten_mask=triangle_mask())


def _cut(pieces: Pieces, problem: Problem) -> Pieces:
    """The backward operator checks the band even of a sequence without keys, where any will do."""
    assert problem.cut_band is not None
    has_keys = pieces.keys.at[problem.cut_sequence].get(mode="clip") > 0
    own, causal = _with_counts(pieces, problem.cut_band), _with_counts(pieces, Band(after=0))
    return jax.tree.map(lambda *counts: jnp.where(has_keys, *counts), own, causal)


def _window(pieces: Pieces, problem: Problem) -> Pieces:
    """Mode 4 counts from the bottom right, so a band from the top left moves with each sequence."""
    before, after = reaches(problem.band, problem.window)
    diagonal = (pieces.keys - pieces.queries) * int(problem.band.bottom_right)
    blind = jnp.clip(-(diagonal + after), 0, pieces.queries)
    pieces, diagonal = _skip_rows(pieces, blind), diagonal + blind
    queries = jnp.clip(pieces.keys + before - diagonal, 0, pieces.queries)
    moved = pieces.keys - queries - diagonal
    return pieces._replace(queries=queries, pre_tokens=before + moved, next_tokens=after - moved)


def _prefixed(
    plain: AttentionOptions, prefix: jax.Array, bottom_right: bool
) -> list[AttentionOptions]:
    """Mode 6 counts from the bottom right too. From the top left, surplus rows see every key."""
    pieces, rest = plain.pieces, []
    prefix = jnp.clip(prefix, 0, pieces.keys)
    if not bottom_right:
        square = jnp.minimum(pieces.queries, pieces.keys)
        rest = [plain._replace(pieces=_skip_rows(pieces, square))]
        pieces = pieces._replace(queries=square, keys=jnp.maximum(square, prefix))
    pieces = pieces._replace(prefix=jnp.maximum(prefix, pieces.keys - pieces.queries))
    options = plain._replace(pieces=pieces, sparse_mode=6, atten_mask=prefix_mask())
    return [options._replace(inner_precise=_REPAIR_EMPTY_ROWS), *rest]


def _dense(plain: AttentionOptions, problem: Problem) -> AttentionOptions:
    """Mode 0. CANN's band only skips tiles, so the mask has to hide what the ranges hide."""
    assert problem.mask is not None
    band, pieces, (rows, keys) = problem.band, plain.pieces, problem.mask.shape[-2:]
    if problem.mask_layout == "packed":
        start, stop = (x[:, None] for x in key_ranges(problem, rows))
    else:
        i = jnp.arange(rows, dtype=jnp.int32)[None, None, :, None]
        before, after = reaches(band, problem.window)
        start, stop = i - before, i + after + 1
        if _ranges_vary(problem):
            sequence = jnp.arange(len(pieces.keys), dtype=jnp.int32)[:, None, None, None]
            start, stop = key_range(problem, sequence, i)
        covered = jnp.minimum(pieces.queries, rows), jnp.minimum(pieces.keys, keys)
        pieces = pieces._replace(queries=covered[0], keys=covered[1])
    j = jnp.arange(keys, dtype=jnp.int32).reshape(*(1,) * (start.ndim - 1), keys)
    hidden = (problem.mask.astype(bool) == problem.mask_hides) | (j < start) | (j >= stop)
    if not _ranges_vary(problem):
        pieces = _with_counts(pieces, Band(after=band.after))
    return plain._replace(pieces=pieces, atten_mask=hidden, inner_precise=_REPAIR_EMPTY_ROWS)


def _is_unbounded(problem: Problem) -> bool:
    return problem.band.before is None and problem.band.after is None and problem.window is None


def _ranges_vary(problem: Problem) -> bool:
    return problem.prefix is not None or (problem.band.bottom_right and not _is_unbounded(problem))


def _with_counts(pieces: Pieces, band: Band) -> Pieces:
    return pieces._replace(
        pre_tokens=jnp.full_like(pieces.keys, bounded_reach(band.before)),
        next_tokens=jnp.full_like(pieces.keys, bounded_reach(band.after)),
    )


def _skip_rows(pieces: Pieces, rows: jax.Array) -> Pieces:
    return pieces._replace(
        first_query=pieces.first_query + rows,
        queries=pieces.queries - rows,
        start_shift=pieces.start_shift + rows,
    )


def _without_idle(pieces: Pieces) -> Pieces:
    """Several modes, and any `real_shift`, are refused if a sequence has no rows or no keys."""
    busy = (pieces.queries > 0) & (pieces.keys > 0)
    queries, keys = (jnp.where(busy, x, 0) for x in (pieces.queries, pieces.keys))
    return pieces._replace(queries=queries, keys=keys)
