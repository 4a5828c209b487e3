"""The weighted sum of a token's slots, once its experts' rows have come back."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.core import arguments, sharding
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.core.export import names_symbolic_sizes
from jaxaclnn.core.transforms import vary, varying_axes


@names_symbolic_sizes
def combine_slots(
    data: ArrayInput, filled: ArrayInput, routing_weights: ArrayInput | None = None
) -> jax.Array:
    """`out[t] = sum over filled slots s of routing_weights[t, s] * data[t, s]`.

    The sum runs in slot order in float32 and is rounded once. An empty slot adds nothing even if
    it or its weight is NaN. `data` and the weights are differentiable.

    Args:
        data: [T, K, H] in float16, bfloat16 or float32, as in `Window`.
        filled: bool [T, K].
        routing_weights: floats [T, K]; by default ones.

    Returns:
        [T, H] in the type of `data`.

    Examples:
        >>> jaxaclnn.combine_slots([[[2.0], [8.0]]], [[True, False]], [[0.5, 0.5]]).tolist()
        [[1.0]]
    """
    data = arguments.array("data", data)
    arguments.shape("data", data, tokens=None, slots=None, width=None)
    tokens, slots, _ = data.shape
    filled = arguments.booleans("filled", filled)
    arguments.shape("filled", filled, tokens=tokens, slots=slots)
    if routing_weights is None:
        routing_weights = jnp.ones((tokens, slots), jnp.float32)
    weights = arguments.factors("routing_weights", routing_weights)
    arguments.shape("routing_weights", weights, tokens=tokens, slots=slots)
    return _combine(data, *(sharding.like(data, x) for x in (filled.astype(bool), weights)))


def _terms(data: jax.Array, filled: jax.Array, weights: jax.Array) -> jax.Array:
    rows = jnp.where(filled[..., None], data, 0).astype(jnp.float32)
    return rows * jnp.where(filled, weights, 0)[..., None]


@jax.custom_jvp
def _weighted_sum(data: jax.Array, filled: jax.Array, weights: jax.Array) -> jax.Array:
    # Each term is rounded before it is added, as in the grouped matmul's combine, so that split
    # serving gives one device's bits. A last factor of 1 keeps XLA from fusing those two steps,
    # though only in a loop that is not unrolled.
    ones = filled.astype(jnp.float32)

    def add_slot(slot: jax.Array, total: jax.Array) -> jax.Array:
        term = _terms(data[:, slot], filled[:, slot], weights[:, slot])
        return total + term * ones[:, slot, None]

    if not data.shape[1]:
        return data.sum(1)
    zeros = vary(jnp.zeros_like(data[:, 0], jnp.float32), varying_axes((data, filled, weights)))
    return lax.fori_loop(0, data.shape[1], add_slot, zeros).astype(data.dtype)


@_weighted_sum.defjvp
def _tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """In one pass, where the loop's own derivative would store every slot's rows."""
    (data, filled, weights), (d_data, _, d_weights) = primals, tangents
    terms = _terms(d_data, filled, weights) + _terms(data, filled, d_weights)
    return _weighted_sum(*primals), terms.sum(1).astype(data.dtype)


_combine = jax.jit(_weighted_sum)
