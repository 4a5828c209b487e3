"""`paged_attention` and `write_pages`: they check the arguments and describe the call."""

import dataclasses
import math
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp

from jaxaclnn import dispatch
from jaxaclnn.attention import checks
from jaxaclnn.attention.description import WindowSize, checked_band
from jaxaclnn.attention.formula import softmax
from jaxaclnn.attention.formula.ranges import MAX_ROWS, positions, reaches
from jaxaclnn.attention.options import PagedOptions
from jaxaclnn.attention.paged import backends, sharded
from jaxaclnn.attention.paged.problem import Paging, Write, slots_of
from jaxaclnn.attention.problem import Operands, Problem
from jaxaclnn.core import arguments, sharding
from jaxaclnn.core.arguments import INT32_MAX, ArrayInput, Indices
from jaxaclnn.core.export import names_symbolic_sizes
from jaxaclnn.core.reporting import report
from jaxaclnn.core.transforms import forbid_gradient
from jaxaclnn.dispatch.layouts import Split, checked_split
from jaxaclnn.errors import require

_FP8 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e4m3fnuz, jnp.float8_e5m2fnuz
_CACHE_TYPES = (*arguments.FLOATS, *_FP8)
_FOR_TRAINING = "train with varlen_attention, which needs no cache"


@overload
def paged_attention(
    query: ArrayInput,
    key_pages: ArrayInput,
    value_pages: ArrayInput,
    page_table: ArrayInput,
    cu_seqlens_q: ArrayInput,
    kv_lengths: ArrayInput,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[PagedOptions],
) -> jax.Array: ...
@overload
def paged_attention(
    query: ArrayInput,
    key_pages: ArrayInput,
    value_pages: ArrayInput,
    page_table: ArrayInput,
    cu_seqlens_q: ArrayInput,
    kv_lengths: ArrayInput,
    *,
    return_lse: Literal[True],
    **options: Unpack[PagedOptions],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def paged_attention(
    query: ArrayInput,
    key_pages: ArrayInput,
    value_pages: ArrayInput,
    page_table: ArrayInput,
    cu_seqlens_q: ArrayInput,
    kv_lengths: ArrayInput,
    *,
    return_lse: bool,
    **options: Unpack[PagedOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
@names_symbolic_sizes
def paged_attention(
    query: ArrayInput,
    key_pages: ArrayInput,
    value_pages: ArrayInput,
    page_table: ArrayInput,
    cu_seqlens_q: ArrayInput,
    kv_lengths: ArrayInput,
    *,
    scale: float | None = None,
    is_causal: bool = True,
    local_window_size: WindowSize = None,
    alibi_slopes: ArrayInput | None = None,
    logit_softcap: float | None = None,
    sinks: ArrayInput | None = None,
    key_scale: ArrayInput | None = None,
    value_scale: ArrayInput | None = None,
    layer: ArrayInput | None = None,
    return_lse: bool = False,
    split: Split | None = None,
    implementation: backends.Implementation = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Attention over a paged cache, for any mix of prompt chunks and single tokens.

    A sequence's queries are its last tokens, so write their keys first with `write_pages`. Time
    and scratch memory follow the keys that are seen. Whatever no row sees may hold anything, in the
    pages and in the table. There is no gradient. Options not listed are `varlen_attention`'s.

    Args:
        query: [Tq, N, D] in float16, bfloat16 or float32.
        key_pages: [pages, page size, Nkv, D] in any of those types or FP8. A plain [B, S, Nkv, D]
            cache is B pages of size S.
        value_pages: [pages, page size, Nkv, Dv], likewise.
        page_table: integers [B, most pages]. Key j of sequence b is row `j % page size` of page
            `page_table[b, j // page size]`. Sequences may share pages. A traced entry that names no
            page reads as zeros.
        cu_seqlens_q: [B + 1] offsets into `query`, from 0.
        kv_lengths: [B]: the keys in use, the new tokens included.
        key_scale: a scalar or [Nkv]; the real key is the stored one times this.
        value_scale: likewise.
        layer: an integer, if the pages of several layers are stacked along one more leading axis.
            Nothing is copied. A traced one is clipped to the stack, which `checkify` reports.
        split: `{"heads": mesh axes}`, where a TPU mesh with automatic axes splits the key heads.
        implementation: None for the fastest back end, a back end's name, or `AttentionTiles`.

    Returns:
        out: [Tq, N, Dv] in the query's type.
        lse: float32 [Tq, N], only with `return_lse`; -inf on empty rows.

    Examples:
        >>> values = jnp.array([9.0, 0.0, 2.0, 4.0]).reshape(2, 2, 1, 1)  # two pages of two
        >>> query = jnp.zeros((1, 1, 1))
        >>> jaxaclnn.paged_attention(query, values, values, [[1, 0]], [0, 1], [3]).tolist()
        [[[5.0]]]
    """
    query, key_pages, value_pages = _query_and_pages(query, key_pages, value_pages, layer)
    (_, heads, depth), (pool, _, key_heads, _) = query.shape, key_pages.shape[-4:]
    offsets, paging = _paging(key_pages, len(query), page_table, cu_seqlens_q, kv_lengths)
    band, window = checked_band(is_causal, local_window_size, "bottom_right", True)
    surplus = paging.key_counts - checks.lengths(offsets)
    xp = arguments.namespace(surplus, window)
    first_seen = xp.maximum(surplus - reaches(band, window)[0], 0)
    exist = _exist(paging, pool, offsets, first_seen)
    expected = f"pages in use from 0 to {pool - 1}"
    table = arguments.expect("page_table", paging.table, exist, expected)
    paging = dataclasses.replace(
        paging,
        table=_in_stack(table, key_pages, layer),
        key_scale=_scale("key_scale", key_scale, key_heads),
        value_scale=_scale("value_scale", value_scale, key_heads),
    )
    slopes, sinks, softcap = checks.terms(alibi_slopes, sinks, logit_softcap, len(surplus), heads)
    problem = Problem(
        jnp.asarray(offsets),
        jnp.cumulative_sum(paging.key_counts, dtype=jnp.int32, include_initial=True),
        scale=depth**-0.5 if scale is None else arguments.static_float("scale", scale),
        band=band,
        window=window,
        softcap=softcap,
        alibi_shift=None if slopes is None else jnp.asarray(surplus),
    )
    keys, values = (sharding.merged(x, x.ndim - 2) for x in (key_pages, value_pages))
    operands = Operands(query, keys, values, slopes=slopes, sinks=sinks)
    return_lse = arguments.static_bool("return_lse", return_lse)
    request = _request("paged_attention", implementation, backends.FORWARD, split, key_pages)
    call = forbid_gradient("paged_attention", (problem, operands, paging), _FOR_TRAINING)
    result = _attend(request, *call)
    return (result.out, softmax.log_sum_exp(result)) if return_lse else result.out


@names_symbolic_sizes
def write_pages(
    pages: ArrayInput,
    rows: ArrayInput,
    page_table: ArrayInput,
    cu_seqlens_q: ArrayInput,
    kv_lengths: ArrayInput,
    *,
    layer: ArrayInput | None = None,
    split: Split | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`pages`, with `rows` as each sequence's last tokens. It works in place if they are donated.

    Padding is not written, nor is a row whose page does not exist, which `checkify` reports. No
    two rows may have the same place. There is no gradient. Arguments not listed are those of
    `paged_attention`.

    Args:
        pages: [pages, page size, Nkv, D], of keys or of values; with `layer`, a stack of such.
        rows: [Tq, Nkv, D], which are rounded to the pages' type. Finite values beyond the range of
            FP8 become its largest; divide them by their `key_scale` or `value_scale` first.

    Examples:
        >>> rows = jnp.array([7.0, 8.0]).reshape(2, 1, 1)
        >>> pool = jnp.zeros((2, 2, 1, 1))
        >>> jaxaclnn.write_pages(pool, rows, [[1, 0]], [0, 2], [3]).ravel().tolist()
        [8.0, 0.0, 0.0, 7.0]
    """
    pages, rows = _pages("pages", pages, layer), arguments.array("rows", rows, _CACHE_TYPES)
    pool, _, heads, depth = pages.shape[-4:]
    arguments.shape("rows", rows, tokens=None, heads=heads, head_size=depth)
    checks.whole_sequences("rows", rows)
    offsets, paging = _paging(pages, len(rows), page_table, cu_seqlens_q, kv_lengths)
    # Not clipped: a row beyond the table must be dropped, and not land on an earlier token.
    counts = arguments.whole_indices("kv_lengths", kv_lengths, sequences=None)
    new = checks.lengths(offsets)
    expected = "lengths that include the new tokens"
    first = arguments.expect("kv_lengths", counts, counts >= new, expected) - new
    message = f"page_table: expected pages to write from 0 to {pool - 1}"
    table = report(paging.table, _exist(paging, pool, offsets, first), message)
    paging = dataclasses.replace(paging, table=_in_stack(table, pages, layer))
    request = _request("write_pages", implementation, backends.WRITE, split, pages)
    pages, rows = forbid_gradient("write_pages", (pages, rows), _FOR_TRAINING)
    return _write(request, pages, rows, paging, offsets, first)


_attend = jax.jit(sharded.forward, static_argnums=0)


@jax.jit(static_argnums=0)
def _write(
    request: dispatch.Request,
    pages: jax.Array,
    rows: jax.Array,
    paging: Paging,
    offsets: jax.Array,
    first: jax.Array,
) -> jax.Array:
    sequence, i = positions(offsets, len(rows))
    slots = slots_of(paging, math.prod(pages.shape[:-2]), sequence, first[sequence] + i)
    if pages.itemsize == 1 and rows.dtype != pages.dtype:
        wide, most = rows.astype(jnp.float32), float(jnp.finfo(pages.dtype).max)
        rows = jnp.where(jnp.isfinite(wide), jnp.clip(wide, -most, most), wide)
    return sharded.write(request, Write(pages, rows.astype(pages.dtype), slots))


def _request(
    operator: str, implementation: Any, candidates: Any, split: Any, pages: jax.Array
) -> dispatch.Request:
    request = dispatch.request(operator, implementation, candidates).pinned(pages)
    return dataclasses.replace(request, split=checked_split(split, pages, heads=pages.shape[-2]))


def _in_stack(table: Indices, pages: jax.Array, layer: Any) -> Indices:
    """The table, counting the pages of all layers. A bad entry must not reach another layer's."""
    if layer is None:
        return table
    layers, pool = pages.shape[:2]
    first = arguments.layer_number("layer", layer, layers) * pool
    return jnp.where((table >= 0) & (table < pool), first + table, -1)


def _pages(name: str, value: Any, layer: Any) -> jax.Array:
    pages = arguments.array(name, value, _CACHE_TYPES)
    stack = {} if layer is None else {"layers": None}
    arguments.shape(name, pages, **stack, pages=None, page_size=None, heads=None, head_size=None)
    require(pages.size, name, f"shape {pages.shape}", "at least one of each")
    rows = math.prod(pages.shape[:-2])
    require(rows < INT32_MAX, name, f"{rows} rows in all", f"fewer than {INT32_MAX}")
    spec = sharding.spec_of(pages)
    whole = all(sharding.shards(pages, axes) == 1 for axes in (*spec[:-2], spec[-1]))
    expected = "only the heads to be split; for a pool on each device, use jax.shard_map"
    require(whole, name, f"the sharding {spec}", expected)
    return pages


def _query_and_pages(
    query: Any, keys: Any, values: Any, layer: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    query = arguments.array("query", query)
    keys, values = _pages("key_pages", keys, layer), _pages("value_pages", values, layer)
    *layers, pages, size, key_heads, depth = keys.shape
    arguments.shape("query", query, tokens=None, heads=None, head_size=depth)
    heads = query.shape[1]
    divides = heads and heads % key_heads == 0
    require(divides, "key_pages", f"{key_heads} heads", f"a divisor of query's {heads}")
    stack = {"layers": layers[0]} if layers else {}
    arguments.shape(
        "value_pages", values, **stack, pages=pages, page_size=size, heads=key_heads, width=None
    )
    checks.whole_sequences("query", query)
    return query, keys, values


def _paging(
    pages: jax.Array, rows: int, page_table: Any, cu_seqlens_q: Any, kv_lengths: Any
) -> tuple[Indices, Paging]:
    """The offsets, and lengths that are clipped to the table if they are traced."""
    require(rows <= MAX_ROWS, "cu_seqlens_q", f"{rows} tokens", f"at most {MAX_ROWS}")
    offsets = checks.offsets("cu_seqlens_q", cu_seqlens_q, rows)
    sequences = offsets.size - 1
    table = arguments.whole_indices("page_table", page_table, sequences=sequences, most_pages=None)
    require(table.size, "page_table", f"shape {table.shape}", "at least one sequence and page")
    counts = arguments.whole_indices("kv_lengths", kv_lengths, sequences=sequences)
    most = min(table.shape[1] * pages.shape[-3], MAX_ROWS)
    expected = f"lengths from 0 to {most}, which a row of page_table covers"
    counts = arguments.expect("kv_lengths", counts, (counts >= 0) & (counts <= most), expected)
    return offsets, Paging(table, counts.clip(0, most), pages.shape[-3])


def _exist(paging: Paging, pages: int, offsets: Indices, first: Indices) -> Indices:
    """False for a missing page of the keys from `first` on, in a sequence that has rows."""
    table, size = paging.table, paging.page_size
    place = arguments.namespace(table, first).arange(table.shape[1], dtype=jnp.int32)[None]
    stop = (paging.key_counts + size - 1) // size * (checks.lengths(offsets) > 0).astype(jnp.int32)
    unused = (place < first[:, None] // size) | (place >= stop[:, None])
    return unused | ((table >= 0) & (table < pages))


def _scale(name: str, value: Any, key_heads: int) -> jax.Array | None:
    if value is None:
        return None
    scale = arguments.factors(name, value)
    fits = scale.shape in ((), (key_heads,))
    require(fits, name, f"shape {scale.shape}", f"a scalar or [key heads={key_heads}]")
    return scale if scale.ndim else jnp.broadcast_to(scale, (key_heads,))
