"""aclnnGroupedMatmulFinalizeRouting."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn.aclnn import unread
from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import INT32_MAX, ArrayInput
from jaxaclnn.core.export import names_symbolic_sizes
from jaxaclnn.errors import missing, require
from jaxaclnn.moe import api, backends
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Combine
from jaxaclnn.moe.weights import Int4Weights, checked
from jaxaclnn.vendor import limits
from jaxaclnn.vendor.advice import advice
from jaxaclnn.vendor.scale_words import decode_scale


@names_symbolic_sizes
def grouped_matmul_finalize_routing(
    x: ArrayInput,
    w: ArrayInput,
    *,
    scale: ArrayInput,
    bias: ArrayInput | None,
    offset: ArrayInput | None = None,
    pertoken_scale: ArrayInput | None = None,
    group_list: ArrayInput,
    shared_input: ArrayInput | None = None,
    logit: ArrayInput | None = None,
    row_index: ArrayInput,
    dtype: int = 0,
    shared_input_weight: float = 1.0,
    shared_input_offset: int = 0,
    transpose_x: bool = False,
    transpose_w: bool = False,
    group_list_type: int = 1,
    output_bs: int | None = None,
    strict: bool = False,
    implementation: backends.Implementation = None,
) -> jax.Array:
    """The W4A8 grouped matmul and combine, with CANN's arguments and conventions.

    For row i of expert g, with scale and offset taken from each position's scale group:

        h[i] = (x[i] - 8) @ (w[g] * scale[g]) + bias[g] + x[i] @ offset[g]
        y[row_index[i]] += h[i] * pertoken_scale[i] * logit[i]
        y[shared_input_offset + s] += shared_input_weight * shared_input[s]

    Arrays may be traced. Rows past the last group, and rows whose index is outside y, add nothing.

    Args:
        x: int8 [m, k], sorted by expert.
        w: int32 [e, k, n / 8] holding int4, or `jnp.int4` [e, k, n], which is packed on every call.
        scale: [e, G, n] as from `encode_scale`, or floats. G divides k.
        bias: float32 [e, n]. It is **not a layer bias**: it restores the 8 taken from x, as
            `compensation_bias` gives it. None means exactly that; zeros do not.
        offset: float32 shaped like `scale`, already multiplied by it.
        pertoken_scale: float32 [m].
        group_list: [e] integers: counts, or running totals if `group_list_type` is 0.
        shared_input: bfloat16 [S, n].
        logit: float32 [m], used as it is.
        row_index: [m] integers.
        dtype: 0, for float32. It and the two transposes have no other valid value.
        output_bs: the rows of y; None or 0 means m.
        strict: also refuse sizes that CANN's chips do not take, and a `bias` of None.
        implementation: as in `jaxaclnn.grouped_matmul`.

    Returns:
        y, float32 [output_bs, n].

    Examples:
        >>> x, w = jnp.array([[10, -3]], jnp.int8), jnp.array([[[5] * 8, [-4] * 8]], jnp.int4)
        >>> scale = aclnn.encode_scale(jnp.full((1, 1, 8), 0.5))
        >>> y = aclnn.grouped_matmul_finalize_routing(
        ...     x, w, scale=scale, bias=aclnn.compensation_bias(w, scale),
        ...     group_list=[1], row_index=[0],
        ... )
        >>> float(y[0, 0])
        31.0
    """
    x = arguments.array("x", x, (jnp.int8,))
    weights = checked("w", _weights(w, scale, _floats("offset", offset)))
    assert isinstance(weights, Packed)
    experts, k, n = weights.shape
    arguments.shape("x", x, m=None, k=k)
    require(x.size, "x", f"shape {x.shape}", "no empty axis")
    api.require_exact_sums("scale", weights)
    arguments.static_int("dtype", dtype, 0, 0)
    for name, transposed, stored in (
        ("transpose_x", transpose_x, "x transposed to [m, k]"),
        ("transpose_w", transpose_w, "w's int4 values transposed to [e, k, n]"),
    ):
        require(not arguments.static_bool(name, transposed), name, True, f"False, with {stored}")

    sizes = arguments.indices("group_list", group_list)
    arguments.shape("group_list", sizes, experts=experts)
    if arguments.static_int("group_list_type", group_list_type, 0, 1) == 0:
        sizes = jnp.diff(jax.lax.cummax(jnp.pad(sizes, (1, 0))))  # a decrease is an empty group
    rows = (
        0 if output_bs is None else arguments.static_int("output_bs", output_bs, 0, INT32_MAX - 1)
    )
    rows = rows or len(x)
    index = arguments.indices("row_index", row_index)
    arguments.shape("row_index", index, m=len(x))
    combine = Combine(index, _floats("logit", logit, m=len(x)), rows)
    if shared_input is not None:
        shared_input = arguments.array("shared_input", shared_input, (jnp.bfloat16,))
        require(shared_input.size, "shared_input", f"shape {shared_input.shape}", "no empty axis")
    placement = shared_input_weight, shared_input_offset
    shared = api.shared_term("shared_input", shared_input, *placement, (rows, n))
    if shared is None and shared_input_offset:
        unread.warn("shared_input_offset", "there is no shared_input", depth=1)
    if shared is None and arguments.known(shared_input_weight) != 1:
        unread.warn("shared_input_weight", "there is no shared_input", depth=1)
    x_scale = _floats("pertoken_scale", pertoken_scale, m=len(x))
    with advice("it is what compensation_bias gives, and not a layer's bias"):
        bias = _floats("bias", bias, experts=experts, n=n)
    if arguments.static_bool("strict", strict):
        shared_rows = 0 if shared is None else len(shared.rows)
        limits.grouped_matmul(len(x), weights.shape, weights.groups, shared_rows, rows)
        if bias is None:
            raise missing("bias", f"compensation_bias(w, scale) on Ascend{limits.STRICT}")
    request = backends.request("grouped_matmul_finalize_routing", implementation)
    return api.finalize_routing(request, x, weights, sizes, x_scale, combine, shared, bias)


def compensation_bias(w: ArrayInput, scale: ArrayInput) -> jax.Array:
    """The `bias` with which the product is plain `x @ (w * scale)`: float32 [e, n].

    It is 8 times each column's sum of `w * scale`. The arguments are those of
    `grouped_matmul_finalize_routing`; an offset takes no part.
    """
    return _column_sums(_weights(w, scale, None)) * 8


@jax.jit
def _column_sums(weights: Int4Weights) -> jax.Array:
    def one_expert(expert: Int4Weights) -> jax.Array:
        groups, n = expert.scale.shape
        integers = jax.tree.map(lambda x: x[None], expert).unpack().reshape(groups, -1, n)
        return (integers.sum(1, dtype=jnp.int32).astype(jnp.float32) * expert.scale).sum(0)

    return jax.lax.map(one_expert, weights)


def _weights(w: Any, scale: Any, offset: jax.Array | None) -> Int4Weights:
    with advice("an int32 holds eight neighbouring columns, lowest first, and an int4 one"):
        w = arguments.array("w", w, (jnp.int32, jnp.int4))
    arguments.shape("w", w, experts=None, k=None, columns=None)
    require(w.size, "w", f"shape {w.shape}", "no empty axis")
    if w.dtype == jnp.int4:
        require(w.shape[2] % 8 == 0, "w", f"{w.shape[2]} columns", "a multiple of 8")
        w = jax.lax.bitcast_convert_type(w.reshape(*w.shape[:2], -1, 8), jnp.int32)
    return Int4Weights.from_packed(w, decode_scale(scale), offset)


def _floats(name: str, value: Any, **axes: int) -> jax.Array | None:
    if value is None:
        return None
    floats = arguments.array(name, value, (jnp.float32,))
    if axes:
        arguments.shape(name, floats, **axes)
    return floats
