"""Looks up each row's expert bias, with a gradient that is summed in a fixed order."""

import jax
import jax.numpy as jnp

from jaxaclnn.core import sharding
from jaxaclnn.core.numerics import contract, finite_or, take_rows
from jaxaclnn.core.transforms import vary
from jaxaclnn.dispatch.partitioning import over_devices


@jax.jit
def bias_rows(bias: jax.Array, experts: jax.Array) -> jax.Array:
    """`bias[experts]` for float32 [e, n] and int32 [m]; zeros for a row that names no expert."""
    if (
        not sharding.is_explicit((bias, experts))
        or sharding.on_shard.value
        or 0 in (bias.size, experts.size)
    ):
        return _look_up(*vary((bias, experts)))
    return over_devices(
        lambda shard, bias, experts: _look_up(bias, experts),
        {"bias": bias, "experts": experts},
        {"bias": ". columns", "experts": "rows"},
        jax.ShapeDtypeStruct((len(experts), bias.shape[1]), jnp.float32),
        "rows columns",
        {"rows": len(experts), "columns": bias.shape[1]},
        differentiable=True,
    )


@jax.custom_vjp
def _look_up(bias: jax.Array, experts: jax.Array) -> jax.Array:
    return take_rows(bias, experts)


def _backward(operands: tuple[jax.Array, jax.Array], d_rows: jax.Array) -> tuple[jax.Array, None]:
    """A dot, since a GPU's scatter adds in any order. It must not spread NaN to other experts."""
    bias, experts = operands
    member = experts[:, None] == jnp.arange(len(bias), dtype=jnp.int32)[None]
    total = contract("me,mn->en", member.astype(jnp.float32), finite_or(d_rows, 0))
    spoiled = (member & ~jnp.isfinite(d_rows).all(1, keepdims=True)).any(0)
    return jnp.where(spoiled[:, None], jnp.nan, total), None


_look_up.defvjp(lambda *operands: (take_rows(*operands), operands), _backward)
