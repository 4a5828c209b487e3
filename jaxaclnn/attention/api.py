"""`varlen_attention`: describes the call and hands it on."""

from typing import Literal, Unpack, overload

import jax

from jaxaclnn.attention import backends, vjp
from jaxaclnn.attention.description import WindowSize, describe, with_spare_sequences
from jaxaclnn.attention.options import VarlenOptions
from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.core.export import names_symbolic_sizes
from jaxaclnn.dispatch.layouts import Split, checked_split


@overload
def varlen_attention(
    query: ArrayInput,
    key: ArrayInput,
    value: ArrayInput,
    cu_seqlens_q: ArrayInput,
    cu_seqlens_kv: ArrayInput | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[VarlenOptions],
) -> jax.Array: ...
@overload
def varlen_attention(
    query: ArrayInput,
    key: ArrayInput,
    value: ArrayInput,
    cu_seqlens_q: ArrayInput,
    cu_seqlens_kv: ArrayInput | None = None,
    *,
    return_lse: Literal[True],
    **options: Unpack[VarlenOptions],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def varlen_attention(
    query: ArrayInput,
    key: ArrayInput,
    value: ArrayInput,
    cu_seqlens_q: ArrayInput,
    cu_seqlens_kv: ArrayInput | None = None,
    *,
    return_lse: bool,
    **options: Unpack[VarlenOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
@names_symbolic_sizes
def varlen_attention(
    query: ArrayInput,
    key: ArrayInput,
    value: ArrayInput,
    cu_seqlens_q: ArrayInput,
    cu_seqlens_kv: ArrayInput | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    local_window_size: WindowSize = None,
    key_ranges: tuple[ArrayInput, ArrayInput] | None = None,
    align: Literal["top_left", "bottom_right"] | None = None,
    prefix_lengths: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    bias: ArrayInput | None = None,
    alibi_slopes: ArrayInput | None = None,
    logit_softcap: float | None = None,
    sinks: ArrayInput | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    head_offset: ArrayInput = 0,
    return_lse: bool = False,
    split: Split | None = None,
    implementation: backends.Implementation = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Attention over sequences packed end to end, in memory linear in the number of tokens.

    For each sequence and head, with i and j counted inside the sequence:

        s[i, j] = cap(scale * query[i] . key[j]) + bias[i, j] - slope * |i + d - j|
        out[i]  = sum over visible j of dropout(softmax(s[i]))[j] * value[j]

    d is the key count less the query count under `align="bottom_right"`, and otherwise 0.
    Rows past the last sequence, and rows that see no key, give zeros, in gradients too. Arrays,
    offsets, the window and `head_offset` may be traced; the other options are static. Query, key,
    value, bias, slopes and sinks are differentiable in reverse mode.

    Args:
        query: [Tq, N, D] in float16, bfloat16 or float32.
        key: [Tkv, Nkv, D] of the same type. Query head n uses key head n // (N / Nkv).
        value: [Tkv, Nkv, Dv] of the same type.
        cu_seqlens_q: [B + 1] offsets: 0, then the running totals of the lengths.
        cu_seqlens_kv: the same for keys and values; by default `cu_seqlens_q`.
        scale: by default 1 / sqrt(D).
        is_causal: row i sees keys up to i + d.
        local_window_size: (left, right), or one number for both: row i sees keys from
            i + d - left to i + d + right.
        key_ranges: (start, stop), both integers [Tq]: a row sees only keys start <= j < stop, on
            top of the other masks. Neither may decrease within a sequence.
        align: "top_left" or "bottom_right". Required when `cu_seqlens_kv` is given together
            with `is_causal` or a window, since libraries disagree on the default.
        prefix_lengths: [B], with `is_causal`: these first keys are visible to every row.
        mask: [B or 1, N or 1, Sq, Skv], bool or uint8, True where visible, indexed by position
            inside the sequence. Sq and Skv cover the longest sequence, or are 1 to broadcast.
            Or [Tq, Tkv], indexed by packed row.
        bias: floats with the four axes of `mask`.
        alibi_slopes: [N] or [B, N], positive for the usual penalty.
        logit_softcap: c in cap(x) = c * tanh(x / c).
        sinks: [N], one more logit in each row's softmax, which has no value.
        dropout_rate: the chance that a weight is dropped, in [0, 1).
        dropout_key: a JAX random key; required if the rate is not 0.
        head_offset: this shard's first head, so that dropout equals that of one device.
        return_lse: also return each row's log-sum-exp.
        split: `{"heads": mesh axes}`, where a TPU mesh with automatic axes splits them.
        implementation: None for the fastest back end, a back end's name, or tile sizes for one:
            `AttentionTiles`, `TpuAttentionTiles`, `GpuAttentionTiles` or `AmpereAttentionTiles`.

    Returns:
        out [Tq, N, Dv] in query's type. With `return_lse`, (out, lse), where lse is float32
        [Tq, N], a natural logarithm, differentiable, and -inf on rows with an empty softmax.

    Raises:
        AclnnError: for a bad argument that is known while tracing.

    Unlike CANN's operator, True means visible, offsets start with 0, and the scale is not 1.

    Examples:
        >>> q = jnp.zeros((5, 1, 1))
        >>> v = jnp.arange(5.0).reshape(5, 1, 1)
        >>> jaxaclnn.varlen_attention(q, q, v, [0, 2, 5], is_causal=True).ravel().tolist()
        [0.0, 0.5, 2.0, 2.5, 3.0]
    """
    problem, operands = describe(
        query,
        key,
        value,
        cu_seqlens_q,
        cu_seqlens_kv,
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        key_ranges=key_ranges,
        align=align,
        prefix_lengths=prefix_lengths,
        mask=mask,
        bias=bias,
        alibi_slopes=alibi_slopes,
        logit_softcap=logit_softcap,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        head_offset=head_offset,
    )
    problem, operands = with_spare_sequences(problem, operands)
    return_lse = arguments.static_bool("return_lse", return_lse)
    named = checked_split(split, operands, heads=operands.query.shape[1])
    request = backends.request("varlen_attention", implementation, named)
    if not return_lse:
        return vjp.output(request, problem, operands)
    result, lse = vjp.attention(request, problem, operands)
    return result.out, lse
