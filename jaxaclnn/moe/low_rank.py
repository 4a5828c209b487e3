"""Weights with an unmerged low-rank adapter, whose product is two more float grouped matmuls."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxaclnn.core import arguments, sharding
from jaxaclnn.core.export import serializable
from jaxaclnn.core.flax_state import KnownToFlax
from jaxaclnn.core.numerics import contract, operand_type
from jaxaclnn.core.ragged import read_block
from jaxaclnn.dispatch.partitioning import moved_along_rows
from jaxaclnn.dispatch.plans import Request
from jaxaclnn.errors import require
from jaxaclnn.moe import one_layer, vjp
from jaxaclnn.moe import weights as stored
from jaxaclnn.moe.one_layer import CheckedLayer, OneLayer
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Problem


@serializable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank(KnownToFlax):
    """The weights `base + a @ b`, as in LoRA. They go wherever weights do, and are never merged.

    A product is `x @ base + (x @ a) @ b`, so a quantized base stays packed. `a` and `b` are
    differentiable, and so is a float base; no gradient is computed for a part that is not being
    differentiated. With `b` zero and finite rows, every result is the base's, bit for bit.

    There is no `alpha / r`: multiply `b` by it. A named `implementation` runs all three products.
    Layers may be stacked along more leading axes, as for `scan`.

    Attributes:
        base: floats, quantized weights of any type or a `OneLayer`, [e, k, n].
        a: [e, k, r] in float16, bfloat16 or float32.
        b: likewise, [e, r, n].

    Examples:
        >>> base = jaxaclnn.quantize_int4(jnp.full((1, 2, 1), 8.0))
        >>> weights = jaxaclnn.LowRank(base, jnp.ones((1, 2, 1)), jnp.full((1, 1, 1), 0.5))
        >>> jaxaclnn.grouped_matmul(jnp.ones((1, 2)), weights, [1]).tolist()
        [[17.0]]
    """

    base: Any
    a: jax.Array
    b: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        """(e, k, n)."""
        return self.base.shape

    def dequantize(self) -> jax.Array:
        """The merged weights, as float32 [e, k, n]."""
        base = _given_base("LowRank", self)
        require(not isinstance(base, OneLayer), "LowRank.base", "a OneLayer", "the layer itself")
        if isinstance(base, stored.QuantizedWeights):
            base = base.dequantize()
        floats = arguments.array("LowRank.base", base).astype(jnp.float32)
        require(floats.ndim >= 2, "LowRank.base", f"shape {floats.shape}", "[..., k, n]")
        return floats + contract("...kr,...rn->...kn", *_factors("LowRank", self, floats.shape))


# Checked, as is a `LowRank`'s base.
Weights: TypeAlias = LowRank | CheckedLayer | Packed | jax.Array


def checked(name: str, weights: Any) -> Weights:
    """One layer's weights, with an adapter or without."""
    if isinstance(weights, OneLayer) and isinstance(weights.stack, LowRank):
        return _layer_with_adapter(name, weights)
    if not isinstance(weights, LowRank):
        return one_layer.checked(name, weights)
    base = one_layer.checked(f"{name}.base", _given_base(name, weights))
    return LowRank(base, *_factors(name, weights, base.shape))


def base_of(weights: Weights) -> CheckedLayer | Packed | jax.Array:
    return weights.base if isinstance(weights, LowRank) else weights


def matrices_of(weights: Weights) -> Packed | jax.Array:
    """Those that show the base's format: a layer's own, or its whole stack."""
    base = base_of(weights)
    return base.stack if isinstance(base, CheckedLayer) else base


def for_each_part(weights: Weights, rows: Any, columns: Any, describe: Callable[..., Any]) -> Any:
    """`describe(part, rows, columns)` for each array, given what splits the weights' k and n.

    An adapter's rank is split by nothing, which is None. A part's last three axes are its experts,
    rows and columns; a stack has one more, and a layer's number has none.
    """

    def each(parts: Any, *axes: Any) -> Any:
        return jax.tree.map(lambda part: describe(part, *axes), parts)

    if not isinstance(weights, LowRank):
        return each(weights, rows, columns)
    base = each(weights.base, rows, columns)
    return LowRank(base, each(weights.a, rows, None), each(weights.b, None, columns))


def with_adapter(request: Request, weights: Weights, problem: Problem, out: jax.Array) -> jax.Array:
    """`out`, the result of `problem` on the base of `weights`, plus their adapter's term."""
    if not isinstance(weights, LowRank):
        return out
    x, a, b = problem.x, weights.a, weights.b
    if x.dtype == jnp.int8:  # which each float type holds
        a, b = vjp.beside_int8_rows((a, b))
        x = x.astype(a.dtype)
    if problem.combine is not None:  # or a dropped row's NaN would reach the gradient of `a`
        x = jnp.where(problem.combine.kept()[:, None], x, 0)
    narrow = vjp.matmul(request, Problem(x, a, problem.offsets))
    narrow = narrow.astype(operand_type(x.dtype) if x.dtype == b.dtype else jnp.float32)
    term = vjp.matmul(request, dataclasses.replace(problem, x=narrow, weights=b, first_expert=None))
    return _plus(out, sharding.like(out, term))


@jax.custom_jvp
def _plus(out: jax.Array, term: jax.Array) -> jax.Array:
    """A plain sum with a term of 0 would turn -0 into 0."""
    return jnp.where(term == 0, out, out + term)


_plus.defjvp(lambda primals, tangents: (_plus(*primals), jnp.add(*tangents)))


def _layer_with_adapter(name: str, weights: OneLayer) -> LowRank:
    """The adapter is small enough to be copied."""
    stack = _given_base(f"{name}.stack", weights.stack)
    base = one_layer.checked(name, OneLayer(stack, weights.number))
    assert isinstance(base, CheckedLayer)
    factors = _factors(f"{name}.stack", weights.stack, base.stack.shape)

    def own(factor: jax.Array, number: jax.Array) -> jax.Array:
        return read_block(factor, (number, 0, 0, 0), (1, *factor.shape[1:]))[0]

    # On each device, since a slice's gradient loses explicit axes outside `jax.set_mesh`.
    return LowRank(base, *(moved_along_rows(own, x, base.number, ()) for x in factors))


def _given_base(name: str, weights: LowRank) -> Any:
    expected = "weights without an adapter; join two adapters along r"
    require(not isinstance(weights.base, LowRank), f"{name}.base", "a LowRank", expected)
    return arguments.unwrapped(weights.base)


def _factors(name: str, weights: LowRank, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """`a` and `b`, checked against a base of `shape`."""
    *leading, k, n = shape
    a, b = arguments.array(f"{name}.a", weights.a), arguments.array(f"{name}.b", weights.b)

    def listed(*sizes: Any) -> str:
        return f"[{', '.join(map(str, (*leading, *sizes)))}]"

    fits = a.shape[:-1] == (*leading, k)
    require(fits, f"{name}.a", f"shape {a.shape}", f"{listed(k, 'r')}, for a base of shape {shape}")
    expected = f"{listed(a.shape[-1], n)}, for a's rank and a base of shape {shape}"
    require(b.shape == (*leading, a.shape[-1], n), f"{name}.b", f"shape {b.shape}", expected)
    return a, b
