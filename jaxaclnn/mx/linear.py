"""A linear layer whose three matmuls run in MXFP8."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxaclnn import arguments, dispatch
from jaxaclnn.arguments import ArrayInput
from jaxaclnn.errors import require
from jaxaclnn.mx.api import BACKENDS, Implementation, matmul_add
from jaxaclnn.mx.format import element_type, mx_quantize
from jaxaclnn.transforms import vary


class _Recipe(NamedTuple):
    wish: dispatch.Request
    dtype: np.dtype
    gradient_dtype: np.dtype


def mx_linear(
    x: ArrayInput,
    weight: ArrayInput,
    *,
    grad_into: Any = None,
    dtype: DTypeLike = jnp.float8_e4m3fn,
    gradient_dtype: DTypeLike = jnp.float8_e4m3fn,
    implementation: Implementation = None,
) -> jax.Array:
    """`x @ weight`, with the product and both gradients taken in MXFP8.

    Each of the three matmuls quantizes its operands along the axis it sums over, with
    `rounding="ceil"` so that nothing is clipped, and sums in float32. The gradients are those of
    the unquantized product. Rows of padding must be finite, since the weight's gradient sums them.

    Args:
        x: [..., k] in float16, bfloat16 or float32.
        weight: [k, n] in any of those types.
        grad_into: a float32 `jax.new_ref` of shape [k, n]. The backward pass then adds the weight's
            gradient to it in place, and `jax.grad` returns zeros for `weight`. This is how to sum
            over micro-batches without a gradient array for each.
        dtype: the FP8 type of `x` and `weight`; static, like the next two.
        gradient_dtype: the FP8 type of the incoming gradient.
        implementation: as in `mx_matmul_add`.

    Returns:
        [..., n] in the type of `x`.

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
    recipe = _Recipe(
        dispatch.request("mx_matmul_add", implementation, BACKENDS),
        element_type("dtype", dtype),
        element_type("gradient_dtype", gradient_dtype),
    )
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return _linear(recipe, *vary((rows, weight)), grad_into).reshape(*x.shape[:-1], weight.shape[1])


@jax.jit(static_argnums=(0, 2, 4))
def _product(
    wish: dispatch.Request, a: jax.Array, a_type: Any, b: jax.Array, b_type: Any, acc: Any = None
) -> jax.Array:
    """`acc + a.T @ b`."""
    lhs = mx_quantize(a, dtype=a_type, rounding="ceil")
    rhs = mx_quantize(b, dtype=b_type, rounding="ceil")
    return matmul_add(wish, acc, lhs, rhs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(recipe: _Recipe, x: jax.Array, weight: jax.Array, grad_into: Any) -> jax.Array:
    return _product(recipe.wish, x.T, recipe.dtype, weight, recipe.dtype).astype(x.dtype)


def _linear_forward(recipe: _Recipe, *operands: Any) -> tuple[jax.Array, Any]:
    return _linear(recipe, *operands[:2], None), operands


def _linear_backward(recipe: _Recipe, operands: Any, d_out: jax.Array) -> tuple[Any, Any, None]:
    x, weight, grad_into = operands
    wish, dtype, gradient_dtype = recipe
    d_x = _product(wish, d_out.T, gradient_dtype, weight.T, dtype).astype(x.dtype)
    if grad_into is None:
        return d_x, _product(wish, x, dtype, d_out, gradient_dtype).astype(weight.dtype), None
    grad_into[...] = _product(wish, x, dtype, d_out, gradient_dtype, grad_into[...])
    return d_x, None, None


_linear.defvjp(_linear_forward, _linear_backward)
