"""Joins attention results over separate sets of keys."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.attention.formula import softmax
from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.errors import require


def merge_attention(
    outputs: Sequence[ArrayInput] | ArrayInput, lses: Sequence[ArrayInput] | ArrayInput
) -> tuple[jax.Array, jax.Array]:
    """Attention over all keys, from that of the same queries over disjoint parts of them.

        lse = log(sum over parts of exp(lses[p]))      out = sum of exp(lses[p] - lse) * outputs[p]

    A part whose log-sum-exp is -inf adds nothing, even if its output is NaN. Both arguments are
    differentiable. Give `sinks` to one part only.

    Args:
        outputs: each part's [..., Dv], as a sequence or stacked along a first axis.
        lses: each part's [...], from `return_lse=True`.

    Returns:
        The output in the parts' type, and the float32 log-sum-exp.

    Examples:
        >>> out, lse = jaxaclnn.merge_attention([[[1.0]], [[3.0]]], [[0.0], [0.0]])
        >>> out.tolist()
        [[2.0]]
    """
    stacked, weights = arguments.array("outputs", _stack("outputs", outputs)), _stack("lses", lses)
    require(stacked.ndim > 1 and len(stacked), "outputs", f"shape {stacked.shape}", "some parts")
    fits = weights.shape == stacked.shape[:-1]
    require(fits, "lses", f"shape {weights.shape}", f"{stacked.shape[:-1]}, parts first")
    return _merge(stacked, arguments.factors("lses", weights))


def _stack(name: str, parts: Any) -> Any:
    if not isinstance(parts, list | tuple) or not any(isinstance(x, jax.Array) for x in parts):
        return arguments.array(name, parts)
    arrays = [arguments.array(name, part) for part in parts]
    kinds = [f"{x.dtype}{list(x.shape)}" for x in arrays]
    require(len(set(kinds)) == 1, name, " and ".join(kinds), "parts of one shape and type")
    return jnp.stack(arrays)


@jax.jit
def _merge(outputs: jax.Array, lses: jax.Array) -> tuple[jax.Array, jax.Array]:
    present = lses != -jnp.inf
    shift = lax.stop_gradient(softmax.shift_for(lses.max(0)))
    # Selected, not multiplied by 0, so that NaN in an empty row's cotangent stays out.
    weights = jnp.where(present, jnp.exp(lses - shift[None]), 0)
    total = weights.sum(0)
    shares = (weights * softmax.reciprocal(total)[None])[..., None]
    out = (shares * jnp.where(present[..., None], outputs, 0).astype(jnp.float32)).sum(0)
    lse = jnp.where(total == 0, -jnp.inf, shift + jnp.log(jnp.where(total == 0, 1, total)))
    return out.astype(outputs.dtype), lse
