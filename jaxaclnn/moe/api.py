"""The grouped matmuls: check the arguments, describe the call and hand it on."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import INT32_MAX, ArrayInput
from jaxaclnn.core.export import names_symbolic_sizes
from jaxaclnn.core.numerics import offsets_of
from jaxaclnn.core.reporting import report
from jaxaclnn.core.transforms import STATIC
from jaxaclnn.dispatch.plans import Request
from jaxaclnn.errors import require
from jaxaclnn.moe import backends, vjp
from jaxaclnn.moe.low_rank import LowRank, Weights, base_of, checked, matrices_of, with_adapter
from jaxaclnn.moe.one_layer import OneLayer, fields_of
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Combine, Problem, routed
from jaxaclnn.moe.weights import QuantizedWeights


@names_symbolic_sizes
def grouped_matmul(
    x: ArrayInput,
    weights: QuantizedWeights | LowRank | OneLayer | ArrayInput,
    group_sizes: ArrayInput,
    *,
    x_scale: ArrayInput | None = None,
    implementation: backends.Implementation = None,
) -> jax.Array:
    """Multiplies each expert's rows by its matrix: `out[i] = x[i] @ w[expert of i] * x_scale[i]`.

    The work follows the rows that have an expert; rows past the last group give zeros, in
    gradients too. Every array may be traced. With float `x`, it, `x_scale`, float `weights` and a
    `LowRank`'s `a` and `b` are differentiable in reverse mode, and quantized weights stay packed.
    Differentiating by their scales, or with int8 `x`, raises.

    Args:
        x: [m, k], sorted by expert: float16, bfloat16 or float32, which is not rounded. Or int8,
            for `Int4Weights`, `Int8Weights` and `Fp4Weights`.
        weights: floats, quantized weights of any type, a `LowRank` or a `OneLayer`, all [e, k, n].
            Integer products are summed in int32, and floats of two types multiplied in float32.
        group_sizes: [e] row counts, at most m in all. A negative one is 0. Traced ones stop at m,
            which `checkify` reports.
        x_scale: [m] floats, such as those from `quantize_int8`.
        implementation: None for the fastest back end, a back end's name, or its tiles:
            `GroupedMatmulTiles`, `TpuGroupedMatmulTiles`, `GpuGroupedMatmulTiles` or
            `AmpereGroupedMatmulTiles`.

    Returns:
        float32 [m, n].

    Examples:
        >>> w = jnp.array([[[2.0]], [[3.0]]])
        >>> jaxaclnn.grouped_matmul(jnp.ones((4, 1)), w, [1, 2]).ravel().tolist()
        [2.0, 3.0, 3.0, 0.0]
    """
    operands = checked_operands(x, weights, group_sizes, x_scale)
    return _multiply_and_report(backends.request("grouped_matmul", implementation), *operands)


@names_symbolic_sizes
def grouped_matmul_finalize_routing(
    x: ArrayInput,
    weights: QuantizedWeights | LowRank | OneLayer | ArrayInput,
    group_sizes: ArrayInput,
    row_index: ArrayInput,
    *,
    num_rows: int,
    x_scale: ArrayInput | None = None,
    routing_weights: ArrayInput | None = None,
    shared: ArrayInput | None = None,
    shared_weight: ArrayInput = 1.0,
    shared_offset: int = 0,
    implementation: backends.Implementation = None,
) -> jax.Array:
    """`grouped_matmul`, with the rows weighted and summed back into token order.

        out[row_index[i]]      += x[i] @ w[expert of i] * x_scale[i] * routing_weights[i]
        out[shared_offset + s] += shared_weight * shared[s]

    A token's terms are added in ascending order of i, and the shared term last, so every run
    gives the same bits. Rows past the last group, and rows whose index is outside
    [0, num_rows), add nothing even if they hold NaN: a negative index is padding, and `checkify`
    reports one that is too large. With float `x`, every float argument is differentiable but
    quantized weights; with int8 `x` only the shared term is, and the others raise.

    Args:
        x: as in `grouped_matmul`, like `weights`, `group_sizes`, `x_scale` and `implementation`.
        row_index: [m] integers, the output row of each row of `x`.
        num_rows: the number of output rows; static.
        routing_weights: [m] floats, used as they are.
        shared: [S, n] floats, a shared expert's output.
        shared_weight: a scalar.
        shared_offset: the output row of `shared[0]`; static.

    Returns:
        float32 [num_rows, n].

    Unlike CANN's operator, this needs no compensation bias, and the scales are plain floats.

    Examples:
        >>> w = jaxaclnn.quantize_int4(jnp.array([[[2.0]], [[3.0]]]))
        >>> x = jnp.ones((3, 1), jnp.int8)
        >>> out = jaxaclnn.grouped_matmul_finalize_routing(x, w, [1, 2], [0, 0, 1], num_rows=2)
        >>> out.ravel().tolist()
        [5.0, 3.0]
    """
    x, weights, group_sizes, x_scale = checked_operands(x, weights, group_sizes, x_scale)
    num_rows = arguments.static_int("num_rows", num_rows, 0, INT32_MAX - 1)
    index = arguments.whole_indices("row_index", row_index, m=len(x))
    combine = Combine(index, _row_factors("routing_weights", routing_weights, len(x)), num_rows)
    term = shared_term("shared", shared, shared_weight, shared_offset, (num_rows, weights.shape[2]))
    request = backends.request("grouped_matmul_finalize_routing", implementation)
    return _finalize_and_report(request, x, weights, group_sizes, x_scale, combine, term)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SharedTerm:
    """A shared expert's rows, their weight, and the output row of the first."""

    rows: jax.Array
    weight: jax.Array
    offset: int = dataclasses.field(metadata=STATIC)


def shared_term(
    name: str, rows: Any, weight: Any, offset: Any, out_shape: tuple[int, int]
) -> SharedTerm | None:
    """Checks the arguments `name`, `name`_weight and `name`_offset."""
    offset = arguments.static_int(f"{name}_offset", offset, 0)
    weight = arguments.factors(f"{name}_weight", weight)
    arguments.shape(f"{name}_weight", weight)
    if rows is None:
        return None
    rows = arguments.array(name, rows)
    arguments.shape(name, rows, rows=None, n=out_shape[1])
    got = f"{len(rows)} rows at {name}_offset {offset}"
    require(offset + len(rows) <= out_shape[0], name, got, f"them to fit {out_shape[0]} rows")
    return SharedTerm(rows, weight, offset)


def _row_factors(name: str, value: Any, rows: int) -> jax.Array | None:
    """An optional float32 for each row."""
    if value is None:
        return None
    factors = arguments.factors(name, value)
    arguments.shape(name, factors, m=rows)
    return factors


def require_exact_sums(name: str, weights: Packed) -> None:
    """Refuses scale groups so long that an int32 sum could wrap."""
    longest = INT32_MAX // (136 * 128)  # the largest |x - 8| times the largest |16 w|
    size = weights.group_size
    expected = f"at most {longest}, so that int32 sums are exact; use more groups"
    require(size <= longest, name, f"scale groups of {size} rows", expected)


@jax.jit(static_argnums=0)
def finalize_routing(
    request: Request,
    x: jax.Array,
    weights: Weights,
    group_sizes: jax.Array,
    x_scale: jax.Array | None,
    combine: Combine,
    shared: SharedTerm | None,
    bias: jax.Array | None = None,
) -> jax.Array:
    """Runs checked arguments."""
    offsets = offsets_of(group_sizes, len(x))
    index = jnp.where(routed(offsets, len(x)), combine.row_index, -1)
    combine = dataclasses.replace(combine, row_index=index)
    own = fields_of(base_of(weights))
    problem = Problem(x, offsets=offsets, x_scale=x_scale, combine=combine, bias=bias, **own)
    out = with_adapter(request, weights, problem, vjp.matmul(request, problem))
    if shared is None:
        return out
    term = shared.weight * shared.rows.astype(jnp.float32)
    return out + jnp.pad(term, ((shared.offset, len(out) - shared.offset - len(term)), (0, 0)))


@jax.jit(static_argnums=0)
def _finalize_and_report(
    request: Request,
    x: jax.Array,
    weights: Any,
    group_sizes: jax.Array,
    x_scale: jax.Array | None,
    combine: Combine,
    shared: SharedTerm | None,
) -> jax.Array:
    group_sizes, index = _reported(group_sizes, len(x)), combine.row_index
    fits = (index < combine.num_rows) | ~routed(offsets_of(group_sizes, len(x)), len(x))
    index = report(index, fits, f"row_index: expected rows below num_rows = {combine.num_rows}")
    combine = dataclasses.replace(combine, row_index=index)
    return finalize_routing(request, x, weights, group_sizes, x_scale, combine, shared)


@jax.jit(static_argnums=0)
def multiply(
    request: Request, x: jax.Array, weights: Any, group_sizes: jax.Array, x_scale: jax.Array | None
) -> jax.Array:
    """Runs `grouped_matmul`'s checked arguments."""
    offsets = offsets_of(group_sizes, len(x))
    problem = Problem(x, offsets=offsets, x_scale=x_scale, **fields_of(base_of(weights)))
    return with_adapter(request, weights, problem, vjp.matmul(request, problem))


@jax.jit(static_argnums=0)
def _multiply_and_report(
    request: Request, x: jax.Array, weights: Any, group_sizes: jax.Array, x_scale: jax.Array | None
) -> jax.Array:
    return multiply(request, x, weights, _reported(group_sizes, len(x)), x_scale)


def _reported(group_sizes: jax.Array, rows: int) -> jax.Array:
    fits = offsets_of(group_sizes, min(rows + 1, INT32_MAX))[-1] <= rows
    return report(group_sizes, fits, f"group_sizes: expected a total of at most {rows}")


def checked_operands(x: Any, weights: Any, group_sizes: Any, x_scale: Any) -> tuple[Any, ...]:
    weights = checked("weights", weights)
    base, dtype = matrices_of(weights), arguments.raw_array("x", x).dtype
    if isinstance(base, Packed) and not jnp.issubdtype(dtype, jnp.floating):
        expected = "floats, because FP8 weights are no integers to multiply int8 by"
        require(base.element != "e4m3", "x", f"dtype {dtype}", expected)
        require_exact_sums("weights", base)
        fits = dtype == jnp.int8 or isinstance(x, list | tuple)  # Python's numbers have no width
        require(fits, "x", f"dtype {dtype}", "floats, or int8 as from quantize_int8")
        x = arguments.array("x", x, (jnp.int8,))
    else:
        x = arguments.array("x", x)
    experts, k, _ = weights.shape
    arguments.shape("x", x, m=None, k=k)
    sizes = arguments.whole_indices("group_sizes", group_sizes, experts=experts)
    if isinstance(sizes, np.ndarray):
        total = sizes.clip(0).sum(dtype=np.int64)
        require(total <= len(x), "group_sizes", f"{total} rows in all", f"at most x's {len(x)}")
    return x, weights, sizes, _row_factors("x_scale", x_scale, len(x))
