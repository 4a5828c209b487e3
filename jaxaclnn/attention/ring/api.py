"""`ring_attention`: checks the arguments, deals the tokens out and runs the ring."""

import functools
from collections.abc import Hashable
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn import dispatch
from jaxaclnn.attention import backends, vjp
from jaxaclnn.attention.description import WindowSize, describe
from jaxaclnn.attention.options import PackedOptions
from jaxaclnn.attention.problem import Operands, Problem
from jaxaclnn.attention.ring.passes import RoundTheRing
from jaxaclnn.attention.ring.pieces import Devices, Piece, between
from jaxaclnn.core import arguments, sharding
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.core.batching import one_after_another, with_rule
from jaxaclnn.core.export import names_symbolic_sizes
from jaxaclnn.core.transforms import vary, varying_axes
from jaxaclnn.errors import require


@overload
def ring_attention(
    query: ArrayInput,
    key: ArrayInput,
    value: ArrayInput,
    cu_seqlens_q: ArrayInput,
    cu_seqlens_kv: ArrayInput | None = None,
    *,
    axis_name: Hashable,
    return_lse: Literal[False] = False,
    **options: Unpack[PackedOptions],
) -> jax.Array: ...
@overload
def ring_attention(
    query: ArrayInput,
    key: ArrayInput,
    value: ArrayInput,
    cu_seqlens_q: ArrayInput,
    cu_seqlens_kv: ArrayInput | None = None,
    *,
    axis_name: Hashable,
    return_lse: Literal[True],
    **options: Unpack[PackedOptions],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def ring_attention(
    query: ArrayInput,
    key: ArrayInput,
    value: ArrayInput,
    cu_seqlens_q: ArrayInput,
    cu_seqlens_kv: ArrayInput | None = None,
    *,
    axis_name: Hashable,
    return_lse: bool,
    **options: Unpack[PackedOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
@names_symbolic_sizes
def ring_attention(
    query: ArrayInput,
    key: ArrayInput,
    value: ArrayInput,
    cu_seqlens_q: ArrayInput,
    cu_seqlens_kv: ArrayInput | None = None,
    *,
    axis_name: Hashable,
    scale: float | None = None,
    is_causal: bool = False,
    local_window_size: WindowSize = None,
    align: Literal["top_left", "bottom_right"] | None = None,
    prefix_lengths: ArrayInput | None = None,
    alibi_slopes: ArrayInput | None = None,
    logit_softcap: float | None = None,
    sinks: ArrayInput | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    head_offset: ArrayInput = 0,
    return_lse: bool = False,
    implementation: backends.Implementation = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`varlen_attention` for a packed batch whose tokens are split over devices, in `shard_map`.

    Device d passes the d-th of equal shares of the rows, and gets the results for those rows. Keys
    and values go round a ring of `ppermute`, so memory falls with the number of devices. Causal
    work is balanced inside the call. Results, dropout bits and gradients are one device's.

    Args:
        query: [Tq / devices, N, D].
        key: [Tkv / devices, Nkv, D].
        value: [Tkv / devices, Nkv, Dv].
        cu_seqlens_q: offsets into the whole batch, the same on every device.
        cu_seqlens_kv: likewise. It and the other arguments are those of `varlen_attention`, whole
            and the same on every device, `dropout_key` too. There is no dense mask or bias.
        axis_name: the mesh axis that splits the tokens; static.

    Returns:
        out [Tq / devices, N, Dv], and with `return_lse` also lse [Tq / devices, N].

    Examples:
        >>> attend = jax.shard_map(
        ...     lambda v: jaxaclnn.ring_attention(
        ...         0 * v, v, v, [0, 4], is_causal=True, axis_name="t"
        ...     ),
        ...     mesh=jax.sharding.Mesh(jax.devices()[:1], "t"),
        ...     in_specs=jax.P("t"), out_specs=jax.P("t"),
        ... )
        >>> jax.jit(attend)(jnp.arange(4.0).reshape(4, 1, 1)).ravel().tolist()
        [0.0, 0.5, 1.0, 1.5]
    """
    size = sharding.world_size("axis_name", axis_name)
    problem, operands = describe(
        query,
        key,
        value,
        cu_seqlens_q,
        cu_seqlens_kv,
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        align=align,
        prefix_lengths=prefix_lengths,
        alibi_slopes=alibi_slopes,
        logit_softcap=logit_softcap,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        head_offset=head_offset,
        shares=size,
    )
    for name, x in (("query", operands.query), ("key", operands.key)):
        require(len(x), name, f"shape {x.shape}", "at least one token on each device")
    return_lse = arguments.static_bool("return_lse", return_lse)
    folded = size > 1 and (problem.band.after is not None or problem.window is not None)
    devices = Devices(axis_name, size, len(operands.query), len(operands.key), folded)
    request = backends.request("ring_attention", implementation)
    return _attend(request, devices, return_lse, problem, operands)


@jax.jit(static_argnums=(0, 1, 2))
def _attend(
    request: dispatch.Request,
    devices: Devices,
    return_lse: bool,
    problem: Problem,
    operands: Operands,
) -> Any:
    axes = varying_axes((problem, operands, lax.axis_index(devices.axis_name)))
    problem, operands = vary((problem, operands), axes)
    query, key, value = map(devices.deal, operands[:3])
    operands = operands._replace(query=query, key=key, value=value)

    piece = Piece(jnp.int32(0), jnp.int32(0))
    halves = Operands(*(x[: len(x) // 2] for x in operands[:3]))._replace(slopes=operands.slopes)
    pair = vjp.passes_for(request, backends.plan_forward, between(problem, piece, piece), halves)
    passes = RoundTheRing(devices, pair, request.is_interpreted)
    attend = functools.partial(vjp.differentiable, passes)
    result, lse = with_rule(one_after_another, attend, problem, operands)
    return jax.tree.map(devices.collect, (result.out, lse) if return_lse else result.out)
