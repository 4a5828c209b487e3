"""What the operators need to behave under `shard_map`, `vmap` and `grad`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxaclnn.core import compat

Tree = TypeVar("Tree")

# Field metadata that keeps a dataclass field out of its pytree's leaves.
STATIC = {"static": True}


def varying_axes(tree: Any) -> frozenset[Any]:
    """The `shard_map` axes over which any array of `tree` differs between devices."""
    kinds = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(*(kind.manual_axis_type.varying for kind in kinds))


def vary(tree: Tree, axes: frozenset[Any] | None = None) -> Tree:
    """Types every array of `tree` as varying over `axes`, by default all that any of them has.

    Called ahead of a `custom_vjp`, this makes JAX sum the gradients of replicated arguments.
    """
    wanted = varying_axes(tree) if axes is None else axes

    def cast(leaf: Any) -> Any:
        absent = tuple(sorted(wanted - varying_axes(leaf), key=str))
        if not absent:
            return leaf
        if _aborts_in_psum(leaf):  # which is the cast's gradient
            return lax.pcast(leaf.astype(jnp.float32), absent, to="varying").astype(leaf.dtype)
        return lax.pcast(leaf, absent, to="varying")

    return jax.tree.map(cast, tree)


def _aborts_in_psum(x: Any) -> bool:
    if compat.SUMS_BFLOAT16_ON_ANY_MESH or jax.typeof(x).dtype != jnp.bfloat16:
        return False
    mesh = jax.sharding.get_abstract_mesh()
    return bool(mesh.explicit_axes) and getattr(mesh.abstract_device, "device_kind", "cpu") == "cpu"


def full(shape: tuple[int, ...], value: float, dtype: DTypeLike, *, like: Any) -> jax.Array:
    """A constant array that varies as `like` does, as the start of a loop's carry must."""
    return vary(jnp.full(shape, value, dtype), varying_axes(like))


def map_under_vmap(function: Callable[..., Tree], *operands: Any) -> Tree:
    """Calls `function`, which `vmap` will run once for each example.

    Batching a loop with a traced trip count makes every step select over its whole carry, which
    is quadratic when the carry is the output.
    """
    return jax.custom_batching.sequential_vmap(function)(*operands)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _undifferentiable(message: str, tree: Any) -> Any:
    return tree


@_undifferentiable.defjvp
def _refuse_gradient(message: str, primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(message)


def forbid_gradient(operator: str, tree: Tree) -> Tree:
    """Returns `tree`, and raises if it is differentiated: rounding would give a silent zero."""
    advice = (
        "use the floating-point form for training, or apply jax.lax.stop_gradient to its arguments"
    )
    return _undifferentiable(f"{operator} has no gradient: {advice}", tree)


def forbid_second_order(operator: str, tree: Tree) -> Tree:
    """Likewise inside a gradient rule, where a cast of bits would give that zero."""
    return _undifferentiable(f"{operator} has no derivative of its gradient", tree)
