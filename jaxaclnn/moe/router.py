"""From a router's logits to each token's choices of expert."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.core.export import names_symbolic_sizes
from jaxaclnn.errors import require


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
    expert wins. The weights are differentiable. All but `logits` and `bias` are static.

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

    is_softmax = scoring == "softmax"
    scores = jax.nn.softmax(logits) if is_softmax else jax.nn.sigmoid(logits)
    merits = logits  # in the order of the scores, which may round to ties
    if bias is not None or kept < groups:
        merits = scores if bias is None else scores + _checked_bias(bias, experts)[None]
        merits = _in_best_groups(merits, groups, kept) if kept < groups else merits
    ids = lax.top_k(lax.stop_gradient(merits), k)[1]
    if arguments.static_bool("normalize", normalize):  # by logarithms, since a sum may underflow
        chosen = jnp.take_along_axis(logits, ids, 1)
        weights = jax.nn.softmax(chosen if is_softmax else jax.nn.log_sigmoid(chosen))
    else:
        weights = jnp.take_along_axis(scores, ids, 1)
    return ids, weights * arguments.static_float("scale", scale)


def _checked_bias(bias: ArrayInput, experts: int) -> jax.Array:
    checked = arguments.factors("bias", bias)
    arguments.shape("bias", checked, experts=experts)
    return checked


def _in_best_groups(merits: jax.Array, groups: int, kept: int) -> jax.Array:
    """With -inf for the experts of other groups."""
    grouped = merits.reshape(len(merits), groups, merits.shape[1] // groups)
    best = lax.top_k(lax.top_k(grouped, min(2, grouped.shape[2]))[0].sum(2), kept)[1]
    is_kept = (best[:, None] == jnp.arange(groups, dtype=jnp.int32)[None, :, None]).any(2)
    return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(merits.shape)
