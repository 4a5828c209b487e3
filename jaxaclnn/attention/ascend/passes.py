"""Attention on aclnnFlashAttentionVarLenScoreV2 and aclnnFlashAttentionUnpaddingScoreGradV2.

CANN leaves spare rows unwritten, and multiplies hidden keys' values by 0, which keeps NaN. So
whatever meets a zero weight is made finite on the way in, and results are selected on the way out.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.ascend import calls
from jaxaclnn.ascend.calls import AttentionOptions, Pieces
from jaxaclnn.attention.ascend.options import has_backward, mask_forms, translate
from jaxaclnn.attention.formula import softmax
from jaxaclnn.attention.formula.ranges import key_ranges, transposed
from jaxaclnn.attention.kernels import guards
from jaxaclnn.attention.problem import Operands, Problem, Result
from jaxaclnn.attention.xla import passes
from jaxaclnn.attention.xla.tiles import default_tiles
from jaxaclnn.core.numerics import finite_or, segment_of_rows
from jaxaclnn.dispatch.chips import traced_for
from jaxaclnn.vendor import statistics


def forward(problem: Problem, operands: Operands, tiles: None) -> Result:
    if problem.mask_at_corner is not None:
        return _by_mask_form(forward, problem, operands, tiles)
    query, key, value = operands[:3]
    # A hidden score is replaced, so NaN in a key reaches just the rows that see that key.
    key = jnp.where(jnp.isfinite(value).all(-1, keepdims=True), finite_or(key, jnp.nan), jnp.nan)
    query, value = finite_or(query, jnp.nan), finite_or(value, 0)
    result = Result(jnp.zeros((), query.dtype), jnp.float32(-jnp.inf), jnp.float32(0))
    for options in translate(problem, operands):
        *stored, out = calls.attention(query, key, value, options)
        blocks, served = _query_blocks(options.pieces, len(query))
        row_max, row_sum = (statistics.from_vendor_order(x, blocks) for x in stored)
        sees = served[:, None] & (row_sum != statistics.EMPTY_ROW)
        result = Result(
            jnp.where(sees[..., None], out, result.out),
            jnp.where(sees, jnp.where(jnp.isnan(row_sum), jnp.nan, row_max), result.row_max),
            jnp.where(sees, row_sum, result.row_sum),
        )
    sinks = softmax.sinks_of_rows(problem, operands, len(query))
    return result if sinks is None else _with_sinks(result, sinks.T)


def backward(
    problem: Problem,
    operands: Operands,
    result: Result,
    d_out: jax.Array,
    d_lse: jax.Array,
    wanted: Collection[str],
    tiles: None,
) -> Operands:
    if problem.mask_at_corner is not None:
        return _by_mask_form(backward, problem, operands, result, d_out, d_lse, wanted, tiles)

    def on_xla() -> Operands:
        xla_tiles = default_tiles(traced_for(operands))
        return passes.backward(problem, operands, result, d_out, d_lse, wanted, xla_tiles)

    if not has_backward(problem, operands):
        return on_xla()
    terms = guards.row_terms(result, d_out, d_lse)
    idle = terms.idle
    query, key, value = (finite_or(x, 0) for x in operands[:3])
    dy, out = (jnp.where(idle[..., None], 0, x) for x in (d_out, result.out))
    # Under the largest maximum, every weight of a row is exactly 0.
    rows = jnp.where(idle, statistics.EMPTY_ROW, result.row_max), jnp.where(idle, 1, result.row_sum)
    parts = translate(problem, operands)

    def through_lse(dq: jax.Array, dk: jax.Array) -> tuple[jax.Array, jax.Array]:
        """CANN takes no such cotangent, but zero values and an output of -1 give its formula."""
        lse_dy = jnp.where(idle, 0, d_lse).astype(dy.dtype)[..., None]
        zeros, minus_one = jnp.zeros_like(value[..., :1]), jnp.full_like(lse_dy, -1)
        more = _gradients(parts, query, key, zeros, lse_dy, rows, minus_one)
        return dq + more[0], dk + more[1]

    dq, dk, dv = _gradients(parts, query, key, value, dy, rows, out)
    dq, dk = lax.cond(((d_lse != 0) & ~idle).any(), through_lse, lambda *same: same, dq, dk)
    ranges = key_ranges(problem, len(query))
    seen_by = transposed(ranges, len(key))
    grads = Operands(dq, dk, dv)
    grads = guards.finish_gradients(problem, operands, grads, terms.bad, ranges, seen_by)
    if {"bias", "slopes"}.isdisjoint(wanted):
        return grads
    # CANN never computes `dpse`. XLA drops what its own pass does for the other gradients.
    learned = on_xla()
    return grads._replace(bias=learned.bias, slopes=learned.slopes)


def _by_mask_form(one_pass: Callable[..., Any], problem: Problem, *others: Any) -> Any:
    """CANN gets the two forms of a mask in different shapes, so each is a branch."""
    branches = (functools.partial(one_pass, form, *others) for form in mask_forms(problem))
    return lax.cond(problem.mask_at_corner, *branches)


def _gradients(
    parts: Sequence[AttentionOptions],
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    dy: jax.Array,
    rows: Sequence[jax.Array],
    out: jax.Array,
) -> list[jax.Array]:
    totals: list[jax.Array] = []
    for options in parts:
        pieces = options.pieces
        blocks, served = _query_blocks(pieces, len(query))
        _, used = _blocks(pieces.first_key, jnp.where(pieces.queries > 0, pieces.keys, 0), len(key))
        stored = [statistics.to_vendor_order(x, blocks) for x in rows]
        raw = calls.attention_grad(query, key, value, options, dy, stored, out)
        written = zip((served, used, used), raw, strict=True)
        grads = [jnp.where(where[:, None, None], x, 0) for where, x in written]
        totals = jax.tree.map(jnp.add, totals, grads) if totals else grads
    return totals


def _query_blocks(pieces: Pieces, total: int) -> tuple[jax.Array, jax.Array]:
    return _blocks(pieces.first_query, jnp.where(pieces.keys > 0, pieces.queries, 0), total)


def _blocks(first: jax.Array, sizes: jax.Array, total: int) -> tuple[jax.Array, jax.Array]:
    """Offsets in which gaps and pieces take turns, and which of `total` rows lie in a piece."""
    offsets = jnp.pad(jnp.stack([first, first + sizes], 1).ravel(), (1, 0))
    return offsets, segment_of_rows(offsets, total) % 2 == 1


def _with_sinks(result: Result, sinks: jax.Array) -> Result:
    """Adds one more logit to each softmax. The backward pass needs only these statistics."""
    row_max, row_sum, decay = softmax.with_sink(result.row_max, result.row_sum, sinks)
    from_keys = result.row_sum * decay
    out = result.out.astype(jnp.float32) * (from_keys * softmax.reciprocal(row_sum))[..., None]
    return Result(out.astype(result.out.dtype), row_max, row_sum)
