"""The custom calls, in CANN's terms. Their operands are in the order that handler.cc binds."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxaclnn.ascend import plugin
from jaxaclnn.core import compat
from jaxaclnn.core.transforms import vary, varying_axes
from jaxaclnn.dispatch import chips
from jaxaclnn.vendor.statistics import LANES


class Pieces(NamedTuple):
    """For each sequence, the rows and keys that CANN gets and its own options, as int32 [B].

    The handler joins neighbours into one call wherever their options agree. It skips a piece with
    neither rows nor keys, and what lies outside every piece is left unwritten.
    """

    first_query: jax.Array
    queries: jax.Array
    first_key: jax.Array
    keys: jax.Array
    pre_tokens: jax.Array
    next_tokens: jax.Array
    prefix: jax.Array
    start_shift: jax.Array  # q_start_idx - kv_start_idx


class AttentionOptions(NamedTuple):
    """What both passes take besides query, key and value. The handler cuts the tables to size."""

    pieces: Pieces
    scale: float
    sparse_mode: int = 0
    atten_mask: jax.Array | None = None
    real_shift: jax.Array | None = None
    pse_type: int = 1
    drop_mask: jax.Array | None = None
    keep_prob: float = 1.0
    inner_precise: int = 0


def attention(
    query: jax.Array, key: jax.Array, value: jax.Array, options: AttentionOptions
) -> Sequence[jax.Array]:
    """softmax_max and softmax_sum, in CANN's order with a block for each piece, and the output."""
    statistic = jax.ShapeDtypeStruct((*query.shape[:2], LANES), jnp.float32)
    out = jax.ShapeDtypeStruct((*query.shape[:2], value.shape[2]), query.dtype)
    tables, attributes = _split(options)
    operands = (query, key, value, *tables)
    return _call(plugin.ATTENTION, operands, [statistic, statistic, out], **attributes)


def attention_grad(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    options: AttentionOptions,
    dy: jax.Array,
    statistics: Sequence[jax.Array],
    out: jax.Array,
) -> Sequence[jax.Array]:
    """dq, dk and dv."""
    tables, attributes = _split(options)
    operands = (query, key, value, *tables, dy, *statistics, out)
    return _call(plugin.ATTENTION_GRAD, operands, [query, key, value], **attributes)


def grouped_matmul(
    x: jax.Array,
    w: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    pertoken_scale: jax.Array,
    counts: jax.Array,
    logit: jax.Array,
    row_index: jax.Array,
) -> jax.Array:
    """float32 [m, n]. CANN insists on a shared input, so it gets one row of zeros."""
    n = scale.shape[2]
    shared = jnp.zeros((1, n), jnp.bfloat16)
    operands = (x, w, _int64(scale), bias, pertoken_scale, _int64(counts), shared, logit)
    y = jax.ShapeDtypeStruct((len(x), n), jnp.float32)
    # CANN overwrites x. As an aliased output, XLA copies it if anything else still needs it.
    return _call(plugin.GROUPED_MATMUL, (*operands, _int64(row_index)), [y, x], {0: 1})[0]


def mx_matmul(
    x1: jax.Array, x2: jax.Array, x1_scale: jax.Array, x2_scale: jax.Array, y: jax.Array
) -> jax.Array:
    """`y + x1.T @ x2` in place. The elements travel as uint8, since the plugin maps no FP8 type."""
    types = {"x1_type": plugin.FP8_TYPES[x1.dtype.name], "x2_type": plugin.FP8_TYPES[x2.dtype.name]}
    bits = (lax.bitcast_convert_type(x, jnp.uint8) for x in (x1, x2))
    return _call(plugin.MX_MATMUL, (*bits, x1_scale, x2_scale, y), [y], {4: 0}, **types)[0]


def _split(options: AttentionOptions) -> tuple[list[jax.Array], dict[str, Any]]:
    tables = (options.real_shift, options.drop_mask, options.atten_mask)
    arrays = [jnp.zeros(0, jnp.uint8) if x is None else x for x in tables]
    return [*arrays, jnp.stack(options.pieces, 1)], {
        "scale": np.float64(options.scale),
        "keep_prob": np.float64(options.keep_prob),
        "sparse_mode": np.int64(options.sparse_mode),
        "pse_type": np.int64(options.pse_type),
        "inner_precise": np.int64(options.inner_precise),
    }


def _int64(x: jax.Array) -> jax.Array:
    """32-bit patterns as the low halves of int64s, which JAX lacks unless x64 is on."""
    low = lax.bitcast_convert_type(x, jnp.uint32)
    return jnp.stack([low, jnp.zeros_like(low)], -1)


def _call(
    target: str,
    operands: Sequence[jax.Array],
    results: Sequence[Any],
    aliases: dict[int, int] | None = None,
    **attributes: Any,
) -> Sequence[jax.Array]:
    first, *others = operands = vary(operands)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    call = jax.ffi.ffi_call(target, shapes, input_output_aliases=aliases)
    outputs = call(_gate().bind(first, target=target), *others, **attributes)
    return vary(outputs, varying_axes(operands))


@functools.cache
def _gate() -> Primitive:
    """An identity that fails to lower, with the reason, where its custom call could not run.

    Only lowering knows the platform, and JAX takes no rule for a platform that it does not have.
    """
    primitive = Primitive("jaxaclnn_ascend_only")

    def require(target: str, reason: str | None) -> None:
        if reason:
            raise NotImplementedError(
                f"{plugin.OPERATORS[target]} cannot run on 'ascend': {reason}"
            )

    def run(x: Any, *, target: str) -> Any:
        require(target, plugin.refusal(target))
        return x

    def lower(context: Any, x: Any, *, target: str) -> list[Any]:
        (platforms, exported, *_), present = compat.program_of(context), chips.ascend_device()
        if not set(platforms) & set(chips.ASCEND_PLATFORMS):
            elsewhere = f"the program is being compiled for {' and '.join(platforms)}"
            require(target, elsewhere if present else f"{elsewhere}, and {plugin.refusal(target)}")
        if present and not exported:
            require(target, plugin.refusal(target))
        return [x]

    primitive.def_impl(run)
    primitive.def_abstract_eval(lambda x, *, target: x)
    mlir.register_lowering(primitive, lower)
    return primitive
