"""From a router's logits to each token's choices of expert."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.core import arguments, sharding
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.core.export import names_symbolic_sizes
from jaxaclnn.core.numerics import reduce_in_order
from jaxaclnn.dispatch import partitioning
from jaxaclnn.dispatch.layouts import Shard
from jaxaclnn.errors import require

_WIDE_ROW = 16  # LLVM vectorizes across rows of up to 8, and then fuses fewer multiplications


@names_symbolic_sizes
def choose_experts(
    logits: ArrayInput,
    k: int,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    normalize: bool = True,
    bias: ArrayInput | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """Each token's k best experts and their weights, as `expert_layer` takes them.

    The defaults are the router of Mixtral, Granite and gpt-oss. Of equal scores, the earlier
    expert wins. The weights are differentiable, and NaN for a token with a NaN among its logits.
    All but `logits` and `bias` are static.

    Args:
        logits: floats [T, e].
        k: how many experts a token gets.
        scoring: what turns a token's logits into its scores.
        normalize: divide the chosen scores by their sum.
        bias: floats [e], added to the scores for the choice alone.
        groups: the experts form this many equal runs, each ranked by the sum of its two best.
        top_groups: a token chooses only from this many of them; from all by default.
        scale: multiplies the weights, last.

    Returns:
        expert_ids: int32 [T, k], the best first.
        routing_weights: float32 [T, k].

    Examples:
        >>> ids, weights = jaxaclnn.choose_experts([[1.0, 0.0, 1.0]], 2)
        >>> ids.tolist(), weights.tolist()
        ([[0, 2]], [[0.5, 0.5]])
    """
    logits = arguments.factors("logits", logits)
    arguments.shape("logits", logits, tokens=None, experts=None)
    experts = logits.shape[1]
    arguments.one_of("scoring", scoring, ("softmax", "sigmoid"))
    groups = arguments.static_int("groups", groups, 1)
    require(experts % groups == 0, "groups", groups, f"a divisor of the {experts} experts")
    kept = arguments.static_int(
        "top_groups", groups if top_groups is None else top_groups, 1, groups
    )
    k = arguments.static_int("k", k, 1, experts // groups * kept)
    normalize = arguments.static_bool("normalize", normalize)
    scale = arguments.static_float("scale", scale)
    if bias is not None:
        bias = sharding.gathered(arguments.factors("bias", bias))
        arguments.shape("bias", bias, experts=experts)
    logits = sharding.rows_like(logits, logits)
    return _choose(logits, bias, k, scoring == "softmax", normalize, groups, kept, scale)


@jax.jit(static_argnums=range(2, 8))
def _choose(
    logits: jax.Array,
    bias: jax.Array | None,
    k: int,
    is_softmax: bool,
    normalize: bool,
    groups: int,
    kept: int,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    scores = _on_wide_rows(_softmax if is_softmax else jax.nn.sigmoid, logits)
    merits = logits  # in the order of the scores, which may round to ties
    if bias is not None or kept < groups:
        merits = scores if bias is None else scores + bias[None]
    ids = _best(lax.stop_gradient(merits), k, groups, kept)
    if normalize:  # by logarithms, since a sum may underflow
        chosen = jnp.take_along_axis(logits, ids, 1)
        chosen = chosen if is_softmax else _on_wide_rows(jax.nn.log_sigmoid, chosen)
        weights = _on_wide_rows(_softmax, chosen)
    else:
        weights = jnp.take_along_axis(scores, ids, 1)
    # `top_k` ranks a NaN by its sign, and so may pass it over.
    return ids, jnp.where(jnp.isnan(logits).any(1, keepdims=True), jnp.nan, weights) * scale


def _on_wide_rows(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`function(x)`. On a CPU, XLA's `exp` rounds narrow rows by how many there are."""

    def widened(x: jax.Array) -> jax.Array:
        wide = jnp.pad(x, ((0, 0), (0, _WIDE_ROW - x.shape[1])), constant_values=-jnp.inf)
        return lax.optimization_barrier(function(wide))[:, : x.shape[1]]

    if x.shape[1] >= _WIDE_ROW:
        return function(x)
    return lax.platform_dependent(x, cpu=widened, default=function)


def _softmax(x: jax.Array) -> jax.Array:
    terms = jnp.exp(x - reduce_in_order(jnp.maximum, lax.stop_gradient(x))[:, None])
    return terms / reduce_in_order(jnp.add, terms)[:, None]


def _best(merits: jax.Array, k: int, groups: int, kept: int) -> jax.Array:
    """Each device ranks its own tokens: for a `top_k`, XLA would gather them all."""

    def rank(shard: Shard | None, merits: jax.Array) -> jax.Array:
        merits = jnp.where(merits == 0, 0, merits)  # `top_k` ranks -0 below 0
        return lax.top_k(_in_best_groups(merits, groups, kept) if kept < groups else merits, k)[1]

    if not partitioning.is_needed(merits) or merits.size == 0:
        return rank(None, merits)
    tokens, arrays = merits.shape[0], {"merits": merits}
    ids = jax.ShapeDtypeStruct((tokens, k), jnp.int32)
    return partitioning.over_devices(
        rank, arrays, {"merits": "tokens ."}, ids, "tokens .", {"tokens": tokens}
    )


def _in_best_groups(merits: jax.Array, groups: int, kept: int) -> jax.Array:
    """With -inf for the experts of other groups."""
    grouped = merits.reshape(merits.shape[0], groups, merits.shape[1] // groups)
    best = lax.top_k(lax.top_k(grouped, min(2, grouped.shape[2]))[0].sum(2), kept)[1]
    is_kept = (best[:, None] == jnp.arange(groups, dtype=jnp.int32)[None, :, None]).any(2)
    return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(merits.shape)
