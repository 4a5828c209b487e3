"""A linear layer whose three matmuls run in MXFP8."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxaclnn import dispatch
from jaxaclnn.core import arguments, compat, sharding
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.core.batching import one_after_another, with_rule
from jaxaclnn.core.export import names_symbolic_sizes, symbolic_shapes
from jaxaclnn.core.numerics import padded_to, round_up
from jaxaclnn.core.transforms import forbid_second_order, vary, varying_axes
from jaxaclnn.dispatch import partitioning
from jaxaclnn.dispatch.layouts import Split, checked_split, require_distinct
from jaxaclnn.errors import require
from jaxaclnn.mx import backends, sharded, vjp
from jaxaclnn.mx.format import BLOCK, element_type, mx_quantize


class _Recipe(NamedTuple):
    request: dispatch.Request
    dtype: np.dtype
    gradient_dtype: np.dtype


# The axes of each array. The mesh axes that split the tokens split nothing else, which is FSDP.
_AXES = {
    "x": ("tokens", "inputs"),
    "weight": ("inputs", "outputs"),
    "cotangent": ("tokens", "outputs"),
}


@names_symbolic_sizes
def mx_linear(
    x: ArrayInput,
    weight: ArrayInput,
    *,
    grad_into: jax.Ref | None = None,
    dtype: DTypeLike = jnp.float8_e4m3fn,
    gradient_dtype: DTypeLike = jnp.float8_e4m3fn,
    split: Split | None = None,
    implementation: backends.Implementation = None,
) -> jax.Array:
    """`x @ weight`, with the product and both gradients taken in MXFP8.

    Each of the three matmuls quantizes its operands along the axis it sums over, with
    `rounding="ceil"` so that nothing is clipped, and sums in float32. The gradients are those of
    the unquantized product. A row whose input or cotangent is all zeros is padding: it has no part
    in the weight's gradient or in its scales, whatever the other of the two holds.

    Args:
        x: [..., k] in float16, bfloat16 or float32.
        weight: [k, n] in any of those types.
        grad_into: a float32 `jax.new_ref` of shape [k, n]. The backward pass then adds the weight's
            gradient to it in place, and `jax.grad` returns zeros for `weight`. This is how to sum
            over micro-batches without a gradient array for each. There is a backward pass only
            where `x` or `weight` is being differentiated.
        dtype: the FP8 type of `x` and `weight`; static, like the next two.
        gradient_dtype: the FP8 type of the incoming gradient.
        split: the mesh axes of "tokens", and of the weight's "inputs" or "outputs", for a TPU mesh
            with automatic axes. Leave out those of FSDP, whose weights are gathered.
        implementation: as in `mx_matmul_add`.

    Returns:
        [..., n] in the type of `x`.

    Examples:
        >>> x, w = jnp.ones((4, 2)), jnp.ones((2, 1))
        >>> total = jax.new_ref(jnp.zeros((2, 1)))
        >>> for micro_batch in (x, 2 * x):
        ...     _ = jax.grad(lambda w: jaxaclnn.mx_linear(micro_batch, w, grad_into=total).sum())(w)
        >>> total[...].tolist()
        [[12.0], [12.0]]
    """
    x, weight = arguments.array("x", x), arguments.array("weight", weight)
    require(x.ndim > 0, "x", "a scalar", "[..., k]")
    arguments.shape("weight", weight, k=x.shape[-1], n=None)
    if grad_into is not None:
        is_ref = isinstance(grad_into, jax.Ref)
        require(is_ref, "grad_into", type(grad_into).__name__, "a reference from jax.new_ref")
        arguments.shape("grad_into", grad_into, k=weight.shape[0], n=weight.shape[1])
        require(grad_into.dtype == jnp.float32, "grad_into", f"dtype {grad_into.dtype}", "float32")
    rows = sharding.merged(x, x.ndim - 1)
    named = require_distinct(checked_split(split, (x, weight), **_units(rows, weight)))
    request = backends.request("mx_matmul_add", implementation).pinned(x, weight)
    recipe = _Recipe(
        dataclasses.replace(request, split=named),
        element_type("dtype", dtype),
        element_type("gradient_dtype", gradient_dtype),
    )
    rows, weight = vary((rows, weight))
    if grad_into is None:
        out = _without_reference(recipe, rows, weight)
    else:
        out = _with_reference(recipe, rows, weight, grad_into)
    return sharding.unmerged(out, x, x.ndim - 1)


@jax.jit(static_argnums=0)
def _without_reference(recipe: _Recipe, x: jax.Array, weight: jax.Array) -> jax.Array:
    def as_more_rows(function: Any, batched: Any, arrays: Any) -> Any:
        """Examples that share the weight are one product."""
        if batched[1] or symbolic_shapes(arrays) or sharding.spec_of(arrays[0])[1]:
            return one_after_another(function, batched, arrays)
        (examples, rows, _), n = arrays[0].shape, arrays[1].shape[1]
        out = _without_reference(recipe, _end_to_end(arrays[0]), arrays[1])
        return [out.reshape(examples, round_up(rows, BLOCK), n)[:, :rows]]

    return with_rule(as_more_rows, lambda *xs: _linear(recipe, *xs, None), x, weight)


def _units(x: Any, weight: Any) -> dict[str, int]:
    return {"tokens": x.shape[0], "outputs": weight.shape[1], "inputs": weight.shape[0]}


@jax.jit(static_argnums=(0, 1))
def _product(recipe: _Recipe, names: tuple[str, str], a: Any, b: Any, acc: Any = None) -> jax.Array:
    """`acc` plus the product of two of `_AXES`, over the axis that they share."""
    (k,) = set(_AXES[names[0]]) & set(_AXES[names[1]])
    (a, m), (b, n) = (
        (x, _AXES[name][1]) if _AXES[name][0] == k else (x.T, _AXES[name][0])
        for name, x in zip(names, (a, b), strict=True)
    )

    def multiply(acc: Any, *operands: jax.Array) -> jax.Array:
        types = (recipe.gradient_dtype if name == "cotangent" else recipe.dtype for name in names)
        pairs = zip(_without_padding(*operands) if k == "tokens" else operands, types, strict=True)
        lhs, rhs = (mx_quantize(x, dtype=dtype, rounding="ceil") for x, dtype in pairs)
        return vjp.matmul_add(recipe.request, acc, lhs, rhs)

    split = recipe.request.split
    if not partitioning.is_needed((a, b), split) or 0 in (a.size, b.size):
        return multiply(acc, a, b)
    # Each device quantizes its own share, so that needs no whole blocks.
    sizes = {k: a.shape[0], m: a.shape[1], n: b.shape[1]}
    units = {name: sizes[name] for name in ("tokens", "outputs", "inputs")}
    arrays = {"grad_into": acc, names[0]: a, names[1]: b}
    return sharded.product(multiply, arrays, (k, m, n), units, split)


def _without_padding(x: jax.Array, d_out: jax.Array) -> tuple[jax.Array, ...]:
    """A row that adds nothing would still set its block's scale, and round the others away."""
    counts = (x != 0).any(1, keepdims=True) & (d_out != 0).any(1, keepdims=True)
    return jnp.where(counts, x, 0), jnp.where(counts, d_out, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(recipe: _Recipe, x: jax.Array, weight: jax.Array, grad_into: Any) -> jax.Array:
    return _product(recipe, ("x", "weight"), x, weight).astype(x.dtype)


def _linear_forward(recipe: _Recipe, *operands: Any) -> tuple[jax.Array, Any]:
    return _linear(recipe, *operands[:2], None), operands


def _linear_backward(recipe: _Recipe, operands: Any, d_out: jax.Array) -> tuple[Any, Any, None]:
    *factors, grad_into = operands
    x, weight, d_out = forbid_second_order("mx_linear", (*factors, d_out))
    d_x = sharding.like(x, _product(recipe, ("cotangent", "weight"), d_out, weight).astype(x.dtype))
    if grad_into is None:
        d_weight = _product(recipe, ("x", "cotangent"), x, d_out)
        return d_x, sharding.like(weight, d_weight.astype(weight.dtype)), None
    _for_all_examples(functools.partial(_add_gradient, recipe))(grad_into, x, d_out)
    return d_x, None, None


def _add_gradient(recipe: _Recipe, total: Any, x: jax.Array, d_out: jax.Array) -> tuple[()]:
    """Adds the weight's to the reference `total`, which several devices may share."""
    before, d_weight = total[...], functools.partial(_product, recipe, ("x", "cotangent"), x, d_out)
    if shared := tuple(sorted(varying_axes(x) - varying_axes(before), key=str)):
        total[...] = before + lax.psum(d_weight(), shared)
    elif _is_gathered(before, x):
        total[...] = before + sharding.like(before, d_weight())
    else:
        total[...] = sharding.like(before, d_weight(before))
    return ()


def _for_all_examples(add_one: Callable[..., tuple[()]]) -> Callable[..., tuple[()]]:
    """Inside `vmap`, JAX lets nothing write to a reference that the examples share."""
    add = jax.custom_batching.custom_vmap(add_one)

    @add.def_vmap
    def _(examples: int, batched: list[bool], total: Any, *rows: jax.Array) -> Any:
        if batched[0]:
            return jax.vmap(add_one, tuple(0 if own else None for own in batched))(total, *rows), ()
        model = rows[batched.index(True) - 1]
        stacked = (
            x if own else sharding.rows_like(model, jnp.broadcast_to(x, (examples, *x.shape)))
            for x, own in zip(rows, batched[1:], strict=True)
        )
        return add(total, *map(_end_to_end, stacked)), ()

    return add if compat.BATCHES_REFERENCES else add_one


def _end_to_end(examples: jax.Array) -> jax.Array:
    """Their rows as one matrix, in which no block of 32 rows spans two."""
    return sharding.merged(padded_to(examples, BLOCK, 1), 2)


def _is_gathered(total: jax.Array, x: jax.Array) -> bool:
    """Whether adding to it in the product would gather it, as with FSDP."""
    tokens = sharding.axes_in(sharding.spec_of(x)[0])
    return any(sharding.only(tokens, sharding.spec_of(total)))


_linear.defvjp(_linear_forward, _linear_backward)
_with_reference = jax.jit(_linear, static_argnums=0)
