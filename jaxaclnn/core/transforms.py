"""What the operators need to behave under `shard_map`, `vmap` and `grad`."""

import functools
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.typing import DTypeLike

from jaxaclnn.core import compat

Tree = TypeVar("Tree")

# Field metadata that keeps a dataclass field out of its pytree's leaves.
STATIC = {"static": True}

_STAY_IN_FLOATS = (
    "keep what is trained, and all that is computed from it, in floating point; dequantize() "
    "turns quantized weights into floats, and mx_linear trains in MXFP8"
)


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


@jax.tree_util.register_static
@dataclass(frozen=True)
class Perturbed:
    """Marks an argument that is being differentiated, in a form that residuals can hold."""


def values_and_marks(primals: Any) -> tuple[Any, Any]:
    """Takes apart what a `custom_vjp` with `symbolic_zeros` gives to its forward rule.

    The second tree has `Perturbed()` for each float array that is being differentiated, else None.
    """

    def mark(x: Any) -> Perturbed | None:
        is_float = jnp.issubdtype(jax.typeof(x.value).dtype, jnp.floating)
        return Perturbed() if x.perturbed and is_float else None

    return custom_vjp_primal_tree_values(primals), jax.tree.map(mark, primals)


def is_perturbed(marks: Any) -> bool:
    """Whether any of a part of those marks is set."""
    return bool(jax.tree.leaves(marks, is_leaf=lambda x: isinstance(x, Perturbed)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def forbid_tangents(message: str, tree: Any) -> Any:
    """Returns `tree`, and raises `message` if it is differentiated."""
    return tree


@forbid_tangents.defjvp
def _refuse_gradient(message: str, primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(message)


def forbid_gradient(operator: str, tree: Tree, advice: str = _STAY_IN_FLOATS) -> Tree:
    """For where rounding would give a silent zero. The advice must keep gradients right."""
    return forbid_tangents(f"{operator} has no gradient: {advice}", tree)


def forbid_second_order(operator: str, tree: Tree) -> Tree:
    """Likewise inside a gradient rule, where a cast of bits would give that zero."""
    return forbid_tangents(f"{operator} has no derivative of its gradient", tree)
