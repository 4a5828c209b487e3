"""The experts' default activation."""

import jax
import jax.numpy as jnp

from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.errors import require


def swiglu(hidden: ArrayInput, up: ArrayInput | None = None) -> jax.Array:
    """`silu(gate) * up`. Without `up`, the last axis holds the gate's columns and then the others.

    Examples:
        >>> jaxaclnn.swiglu(jnp.array([0.0, 100.0, 5.0, 2.0])).tolist()
        [0.0, 200.0]
    """
    hidden = arguments.array("hidden", hidden)
    if up is not None:
        up = arguments.array("up", up, (hidden.dtype,))
        require(up.shape == hidden.shape, "up", f"shape {up.shape}", f"the gate's {hidden.shape}")
        return jax.nn.silu(hidden) * up
    even = hidden.ndim and hidden.shape[-1] % 2 == 0
    require(even, "hidden", f"shape {hidden.shape}", "a last axis of gate and up halves")
    gate, other = jnp.split(hidden, 2, axis=-1)
    return jax.nn.silu(gate) * other
