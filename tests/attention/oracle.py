"""Attention and its gradients in NumPy float64, one sequence and head at a time."""

import functools
from types import SimpleNamespace

import numpy as np

from tests.support import beside_plain, f64


def offsets(lengths):
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def draw(rng, q_lengths, kv_lengths=None, *, heads=(4, 2), widths=(8, 6), rows=None, dtype="f4"):
    """Random query, key, value and cotangent, with NaN in the rows of padding."""
    used = sum(q_lengths), sum(q_lengths if kv_lengths is None else kv_lengths)
    rows = rows or used

    def one(side, width):
        x = rng.standard_normal((rows[side], heads[side], width))
        x[used[side] :] = np.nan
        return x.astype(dtype)

    return one(0, widths[0]), one(1, widths[0]), one(1, widths[1]), one(0, widths[1])


def attend(q, *call, **options):
    """The exact results. The output and the gradients carry the plain formula's yardstick."""
    exact = _formula(q, *call, **options)
    dtype = np.float32 if q.dtype == np.float64 else q.dtype
    plain = functools.cache(lambda: _formula(q, *call, **options, low=dtype))
    for name, times in (("out", 2), ("dq", 3), ("dk", 3), ("dv", 3)):
        rounded = functools.partial(lambda name: getattr(plain(), name), name)
        own = beside_plain(
            getattr(exact, name), rounded, dtype, times=times, terms=exact.terms.get(name)
        )
        setattr(exact, name, own)
    return exact


def _formula(q, k, v, dy, cu_q, cu_kv, block, *, scale, cap=None, sinks=None, d_lse=None, low=None):
    """`block(b, n, i, j, d)` gives one head's (visible, added score, dropout factor).

    `low` is a type in which to keep every intermediate array, as the plain formula would.
    """
    q, k, v, dy = map(f64, (q, k, v, dy))
    keep = f64 if low is None else lambda x: f64(x.astype(low))
    heads, share = q.shape[1], q.shape[1] // k.shape[1]
    r = SimpleNamespace(out=np.zeros(dy.shape), d_scores={}, d_sinks=np.zeros(heads))
    r.dq, r.dk, r.dv = (np.zeros(x.shape) for x in (q, k, v))
    r.terms = {"dq": np.zeros(q.shape), "dk": np.zeros(k.shape)}  # what is left with no signs
    r.max, r.sum = np.full(q.shape[:2], -np.inf), np.zeros(q.shape[:2])
    for b, n in np.ndindex(len(cu_q) - 1, heads):
        rows, keys = (slice(cu_q[b], cu_q[b + 1]), n), (slice(cu_kv[b], cu_kv[b + 1]), n // share)
        i, j = np.ogrid[: len(q[rows]), : len(k[keys])]
        visible, added, factor = block(b, n, i, j, j.size - i.size)
        s = keep(scale * keep(q[rows] @ k[keys].T))
        slope = scale if cap is None else scale / np.cosh(s / cap) ** 2
        s = np.where(visible, (s if cap is None else cap * np.tanh(s / cap)) + added, -np.inf)
        s = np.hstack([s, np.full((i.size, 1), -np.inf if sinks is None else sinks[n])])
        r.max[rows] = s.max(1)
        e = np.exp(s - np.where(np.isinf(r.max[rows]), 0, r.max[rows])[:, None])
        r.sum[rows] = e.sum(1)
        p = keep(e / np.maximum(e.sum(1, keepdims=True), 1))
        r.out[rows] = keep((p[:, :-1] * factor) @ v[keys])
        dp = np.hstack([keep(dy[rows] @ v[keys].T) * factor, np.zeros((i.size, 1))])
        lse_term = 0 if d_lse is None else d_lse[rows][:, None]
        ds = keep(p * (dp - (p * dp).sum(1, keepdims=True) + lse_term))
        r.d_scores[b, n] = ds[:, :-1]
        r.d_sinks[n] += ds[:, -1].sum()
        r.dq[rows] = (ds[:, :-1] * slope) @ k[keys]
        r.dk[keys] += (ds[:, :-1] * slope).T @ q[rows]
        unsigned = np.abs((p * dp)[:, :-1] * slope)
        r.terms["dq"][rows] = unsigned @ np.abs(k[keys])
        r.terms["dk"][keys] += unsigned.T @ np.abs(q[rows])
        r.dv[keys] += (p[:, :-1] * factor).T @ dy[rows]
    with np.errstate(divide="ignore"):
        r.lse = r.max + np.log(r.sum)
    r.dq, r.dk, r.dv = map(keep, (r.dq, r.dk, r.dv))
    return r


def native(q, k, v, dy, cu_q, cu_kv=None, *, d_lse=None, kept=None, **options):
    """`attend` with the options of `varlen_attention`; `kept[b, n]` holds the dropout bits."""
    get = options.get

    def entries(table, b, n, i, j):
        index = (np.minimum(x, size - 1) for x, size in zip((b, n, i, j), table.shape, strict=True))
        return np.asarray(table)[tuple(index)]

    def block(b, n, i, j, d):
        ahead = j - i - (d if get("align") == "bottom_right" else 0)
        visible, added = np.ones(ahead.shape, bool), np.zeros(ahead.shape)
        if get("is_causal"):
            prefix = 0 if get("prefix_lengths") is None else get("prefix_lengths")[b]
            visible &= (ahead <= 0) | (j < prefix)
        if get("local_window_size") is not None:
            left, right = np.broadcast_to(get("local_window_size"), 2)
            visible &= (-left <= ahead) & (ahead <= right)
        if get("key_ranges") is not None:
            start, stop = (np.asarray(x)[cu_q[b] + i] for x in get("key_ranges"))
            visible &= (start <= j) & (j < stop)
        if get("mask") is not None:
            visible &= entries(get("mask"), b, n, i, j) != 0
        if get("bias") is not None:
            added += f64(entries(get("bias"), b, n, i, j))
        if get("alibi_slopes") is not None:
            slopes = np.atleast_2d(get("alibi_slopes"))
            added -= slopes[min(b, len(slopes) - 1), n] * np.abs(ahead)
        return visible, added, 1 if kept is None else kept[b, n] / (1 - get("dropout_rate"))

    return attend(
        *(q, k, v, dy, cu_q, cu_q if cu_kv is None else cu_kv, block),
        scale=get("scale", q.shape[2] ** -0.5),
        cap=get("logit_softcap"),
        sinks=get("sinks"),
        d_lse=d_lse,
    )
