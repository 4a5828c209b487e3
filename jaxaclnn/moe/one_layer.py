"""One layer of stacked weights, which a back end reads where it lies."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn.core import arguments, sharding
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.core.export import serializable
from jaxaclnn.errors import require
from jaxaclnn.moe import weights as stored
from jaxaclnn.moe.packed import Packed


@serializable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OneLayer:
    """The weights `stack[number]`, without the copy that indexing makes. They go where weights do.

    In a loop over layers, that copy reads every expert, which takes many times as long as decoding
    a token. Under `jit`, close over the stack and loop over the numbers.

    Attributes:
        stack: floats, quantized weights of any type or a `LowRank`, [layers, e, k, n].
        number: an integer. A traced one is clipped to the stack, which `checkify` reports.

    Examples:
        >>> stack = jnp.array([2.0, 3.0]).reshape(2, 1, 1, 1)
        >>> def layer(number, x):
        ...     return jaxaclnn.grouped_matmul(x, jaxaclnn.OneLayer(stack, number), [1])
        >>> jax.lax.fori_loop(0, 2, layer, jnp.ones((1, 1))).tolist()
        [[6.0]]
    """

    stack: Any
    number: ArrayInput

    @property
    def shape(self) -> tuple[int, ...]:
        """(e, k, n)."""
        return self.stack.shape[1:]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CheckedLayer:
    stack: Packed | jax.Array  # [layers, e, k, n]
    number: jax.Array  # int32, inside the stack

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]


def checked(name: str, weights: Any) -> CheckedLayer | Packed | jax.Array:
    """One layer's weights, by themselves or in their stack."""
    if isinstance(weights, CheckedLayer):
        return weights
    if not isinstance(weights, OneLayer):
        return stored.checked(name, weights)
    stack = stored.checked(f"{name}.stack", weights.stack, stacked=True)
    for part in jax.tree.leaves(stack):
        spec = sharding.spec_of(part)
        expected = "the axis of layers to be whole, or each call would gather all of them"
        require(
            sharding.shards(part, spec[0]) == 1, f"{name}.stack", f"the sharding {spec}", expected
        )
    number = arguments.layer_number(f"{name}.number", weights.number, stack.shape[0])
    return CheckedLayer(stack, jnp.asarray(number))


def fields_of(weights: CheckedLayer | Packed | jax.Array) -> dict[str, Any]:
    """What a `Problem` says of these weights."""
    if not isinstance(weights, CheckedLayer):
        return {"weights": weights}
    experts = jax.tree.map(lambda part: sharding.merged(part, 2), weights.stack)
    return {"weights": experts, "first_expert": weights.number * weights.shape[0]}
