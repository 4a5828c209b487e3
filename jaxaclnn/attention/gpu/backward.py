"""The backward kernels' arithmetic: one keeps query rows and sums over keys, and one the reverse.

Both recompute the weights. That is seven matmuls in place of five, but every sum stays in one
warpgroup's registers, so there are no atomic additions and runs repeat exactly.

Each row brings its log-sum-exp in bits, "lse", and an "offset", which is `-delta` times the
probability of keeping a pair. A logit's gradient is then `weight * (kept * d_weight + offset)`
over that probability. One float cannot hold both a large top score and the row's sum, so such a
score comes apart, as the row's "base". Only masked steps subtract it, so all of that row's are.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn.attention.formula.scores import LOG2_E, Rows, Scoring
from jaxaclnn.attention.gpu import blocks
from jaxaclnn.attention.gpu.blocks import along_rows
from jaxaclnn.attention.gpu.jobs import Arrays
from jaxaclnn.attention.gpu.share import Share, Step, Walk

ROW_VECTORS = (*Rows._fields[2:], "base", "lse", "offset")


def query_gradient(scoring: Scoring, share: Share, walk: Walk) -> None:
    """It fills the output "query", and "slopes" with each row's part if that is there."""
    vector_of = _vectors(share, ROW_VECTORS)

    def add_step(step: Step, masked: bool, sums: Any) -> Any:
        vector = vector_of(step)
        key: Any = blocks.columns_from(step.first, share.shape) if scoring.alibi else None
        _, d_logits, d_dots = _pair_gradients(scoring, step, vector, key, masked=masked)
        if masked:
            seen = _seen(share, step)
            d_logits, d_dots = jnp.where(seen, d_logits, 0), blocks.zero_outside(seen, d_dots)
        d_query, d_slope = sums
        if d_slope is not None:
            d_slope -= (d_logits * scoring.distance(_rows(vector), key)).sum(1)
        return step.add(d_query, {"query": (d_dots, "key")}), d_slope

    rows = share.entries.size
    d_slope = blocks.row_constant(rows, 0) if "slopes" in share.outputs else None
    sums, d_slope = walk.fold(add_step, ({"query": blocks.zeros(rows, walk.width("key"))}, d_slope))
    lacking = _lacking(scoring, share)
    share.store_matrix("query", _times(sums["query"], scoring.scale * lacking))
    if d_slope is not None:
        share.store_vector("slopes", d_slope * lacking)


def key_gradients(scoring: Scoring, share: Share, walk: Walk) -> None:
    """It fills the outputs that there are, of "key" and "value"."""
    vector_of = _vectors(share, ["key_word"])
    key = share.entries.start + blocks.row_numbers(share.shape)

    def add_step(step: Step, masked: bool, sums: Arrays) -> Arrays:
        used, _, d_dots = _pair_gradients(
            scoring, step, vector_of(step), key, masked=masked, weights_only="key" not in sums
        )
        factors = {"key": (d_dots, "query"), "value": (used, "d_out")}
        seen = _seen(share, step) if masked else None
        terms = {
            name: (lhs if seen is None else blocks.zero_outside(seen, lhs), rhs)
            for name in sums
            for lhs, rhs in [factors[name]]
        }
        return step.add(sums, terms)

    zeros = {name: blocks.zeros(share.entries.size, walk.width(name)) for name in share.outputs}
    sums = walk.fold(add_step, zeros)
    factors, lacking = {"key": scoring.scale, "value": 1.0}, _lacking(scoring, share)
    for name, total in sums.items():
        share.store_matrix(name, _times(total, factors[name] * lacking))


def _vectors(share: Share, kept: Collection[str]) -> Callable[[Step], Callable[[str], Any]]:
    """For a step, each vector by name, spread over the block; None for one that is not there."""
    own = {name: share.lasting_vector(name) for name in share.inputs if name in kept}

    def of_step(step: Step) -> Callable[[str], Any]:
        @functools.cache
        def vector(name: str) -> jax.Array | None:
            return along_rows(own[name](), share.step) if name in own else step.vector(name)

        return vector

    return of_step


def _seen(share: Share, step: Step) -> jax.Array:
    """The edges are read anew after the products, since there are no registers to keep them in."""
    return blocks.inside([share.vector("start"), share.vector("stop")], step.first, share.step)


def _lacking(scoring: Scoring, share: Share) -> Any:
    """What the sums of a job's own entries lack, as one number or as one for each."""
    if "gain" not in share.inputs:
        return 1 / scoring.keep_probability
    return 1 / (scoring.keep_probability * share.vector("gain"))


def _times(total: jax.Array, factor: Any) -> jax.Array:
    return total * (factor if isinstance(factor, float) else along_rows(factor, total.shape[1]))


def _pair_gradients(
    scoring: Scoring,
    step: Step,
    vector: Callable[[str], Any],
    key: jax.Array,
    *,
    masked: bool,
    weights_only: bool = False,
) -> tuple[jax.Array, Any, Any]:
    """The weights that dropout kept, and the gradients of the logits and of the dot products.

    Nothing is masked yet, and constant factors are left to the sums.
    """
    # Starting the sum at the offset saves an addition for each pair.
    dots, centred = step.products(None if weights_only else lambda: vector("offset"))
    rows = _rows(vector)
    scored = scoring.scores(dots, rows, key)
    if masked:
        scored -= vector("base")
    used = weights = jnp.exp2(scored * (scoring.factor * LOG2_E) - vector("lse"))
    if rows.first_word is not None:
        kept = scoring.kept(rows, vector("key_word"))
        used = blocks.zero_outside(kept, weights)
    if weights_only:
        return used, None, None
    if rows.first_word is not None:
        centred = jnp.where(kept, centred, vector("offset"))
    d_logits = weights * centred
    return used, d_logits, scoring.through_cap(d_logits, dots)


def _rows(vector: Callable[[str], Any]) -> Rows:
    return Rows(None, None, *map(vector, Rows._fields[2:]))
