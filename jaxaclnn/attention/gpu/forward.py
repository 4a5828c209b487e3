"""The forward kernels' arithmetic: an online softmax."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.attention.formula import softmax
from jaxaclnn.attention.formula.scores import Rows, Scoring
from jaxaclnn.attention.gpu import blocks
from jaxaclnn.attention.gpu.blocks import PERIOD, along_rows
from jaxaclnn.attention.gpu.share import Share


class Softmax(NamedTuple):
    weights: jax.Array  # of the latest step
    top: jax.Array  # each row's largest score so far
    total: jax.Array  # of each row's weights, in parts that are added up at the end
    decay: jax.Array  # what the latest step did to the earlier weights


def spoiled(share: Share, query: Any, sees_keys: jax.Array) -> jax.Array:
    """The start of each row's total: NaN if the row meets a number that is not finite, else 0."""
    own = (plgpu.load(query, layout=plgpu.Layout.WGMMA) * 0).astype(jnp.float32).sum(1)
    return jnp.where(sees_keys, own, 0) + share.vector("spoiled")


def weigh(
    scoring: Scoring,
    rows: Rows,
    dots: jax.Array,
    first_key: jax.Array,
    last_top: jax.Array,
    total: jax.Array,
    edges: Sequence[jax.Array] | None,
    key_word: Callable[[], jax.Array] | None = None,
) -> Softmax:
    """One step. With `edges` it is masked, and with `key_word` it has dropout."""
    size = dots.shape[1]
    spread = jax.tree.map(lambda x: along_rows(x, size), rows)
    scored = scoring.scores(dots, spread, first_key + blocks.column_numbers(dots.shape))
    if edges is not None:
        scored = jnp.where(blocks.inside(edges, first_key, size), scored, -jnp.inf)
    top = jnp.maximum(last_top, scored.max(1))
    shift = softmax.shift_for(top)
    # One fused multiply-add would save an instruction, and overflow on the top score's rounding.
    weights = scoring.exp(scored - along_rows(shift, size))
    decay = scoring.exp(last_top - shift)
    total = total * along_rows(decay, PERIOD) + blocks.sum_by_thread(weights)
    if key_word is not None:
        weights = blocks.zero_outside(scoring.kept(spread, key_word()), weights)
    return Softmax(weights, top, total, decay)


def store(scoring: Scoring, share: Share, out: jax.Array, top: jax.Array, total: jax.Array) -> None:
    sink = share.vector("sink") if "sink" in share.inputs else None
    top, row_sum, normaliser = scoring.finish(top, total.sum(1), sink)
    share.store_matrix("out", out * along_rows(normaliser, out.shape[1]))
    share.store_vector("top", top + 0 * row_sum)  # NaN together
    share.store_vector("row_sum", row_sum)
