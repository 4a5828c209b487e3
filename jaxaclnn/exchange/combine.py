"""The weighted sum of a token's slots, once its experts' rows have come back."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn import arguments
from jaxaclnn.arguments import ArrayInput
from jaxaclnn.transforms import full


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
    return _combine(data, filled.astype(bool), weights)


@jax.jit
def _combine(data: jax.Array, filled: jax.Array, weights: jax.Array) -> jax.Array:
    def add_slot(slot: jax.Array, total: jax.Array) -> jax.Array:
        present = filled[:, slot, None]
        # Selected before the product for the gradients' sake, and after it so that XLA rounds as
        # it does in the grouped matmul's combine, and split serving gives one device's bits.
        row = jnp.where(present, data[:, slot], 0).astype(jnp.float32)
        return total + jnp.where(present, row * jnp.where(present, weights[:, slot, None], 0), 0)

    tokens, slots, width = data.shape
    zeros = full((tokens, width), 0, jnp.float32, like=(data, filled, weights))
    return (lax.fori_loop(0, slots, add_slot, zeros) if slots else zeros).astype(data.dtype)
