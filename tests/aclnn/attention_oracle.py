"""CANN's attention in NumPy float64: each of its forms written out from its definition."""

import numpy as np

from tests.attention.oracle import attend
from tests.support import f64

FLT_MAX = float(np.finfo(np.float32).max)


def vendor(q, k, v, dy, *, actual_seq_qlen, actual_seq_kvlen, **options):
    """As `attend`, plus `softmax_max`, `softmax_sum` and `d_shift` in CANN's layouts."""
    get, heads = options.get, q.shape[1]
    cu_q, cu_kv = (
        np.maximum.accumulate([0, *ends]) for ends in (actual_seq_qlen, actual_seq_kvlen)
    )
    sq, skv = np.diff(cu_q), np.diff(cu_kv)
    earlier = np.cumsum([0, *(sq * skv)])
    mask, shift, scale = get("atten_mask"), get("real_shift"), get("scale_value", 1)
    mode, pse = None if mask is None else get("sparse_mode", 0), get("pse_type", 1)
    pre, following = get("pre_tokens", 2**31), get("next_tokens", 2**31)
    reads = {}

    def hidden(b, n, i, j):
        if mask.shape == (sq.max(), skv.max()):
            return mask[i, j] != 0
        if mask.ndim == 2:
            return mask[cu_q[b] + i, cu_kv[b] + j] != 0
        return mask[b % mask.shape[0], n % mask.shape[1], i, j] != 0

    def visible(b, n, i, j, d):
        def band(corner):
            return (-pre <= j - i - corner) & (j - i - corner <= following)

        def prefixed():
            return (j <= i + d) | (j < get("prefix")[b])

        used = np.flatnonzero(sq)
        return {
            None: lambda: True,
            0: lambda: ~hidden(b, n, i, j) & band(0),
            1: lambda: ~hidden(b, n, i, j),
            2: lambda: j <= i,
            3: lambda: j <= i + d,
            4: lambda: band(d),
            5: lambda: ~hidden(b, n, i, j) & (get("prefix") is None or prefixed()),
            6: prefixed,
            7: lambda: band(d) if b in used[-1:] else j <= i + d,
            8: lambda: band(d) if b in used[:1] else j <= i,
        }[mode]()

    def shift_entries(b, n, i, j, pair):
        """The flat index into real_shift for each pair, and the factor that it gets."""
        if pse >= 2:
            start = get("q_start_idx", [0])[0] - get("kv_start_idx", [0])[0]
            distance = np.abs(i - j + (0 if mode == 8 and b > 0 else start))
            return (b * heads + n) % shift.size, -(distance if pse == 2 else np.sqrt(distance))
        if shift.ndim == 4:
            r = i - (shift.shape[3] - 1024)
            place = (b % len(shift), n, np.maximum(r, 0), np.where(r >= 0, j, j - r))
            index = np.ravel_multi_index(place, shift.shape, mode="clip")
        else:
            full = shift.size == heads * earlier[-1] != heads * cu_kv[-1]
            index = pair if full else heads * cu_kv[b] + n * skv[b] + j
        return index, scale if pse == 1 else 1

    def block(b, n, i, j, d):
        pair = heads * earlier[b] + n * sq[b] * skv[b] + i * skv[b] + j
        added, factor = 0, 1
        if shift is not None:
            index, weight = reads[b, n] = shift_entries(b, n, i, j, pair)
            added = f64(shift).ravel()[index] * weight
        if get("drop_mask") is not None:
            factor = (get("drop_mask")[pair // 8] >> pair % 8) % 2 / get("keep_prob", 1)
        return visible(b, n, i, j, d), added, factor

    r = attend(q, k, v, dy, cu_q, cu_kv, block, scale=scale)
    r.d_shift = np.zeros(0 if shift is None else shift.shape)
    for at, (index, weight) in reads.items():
        np.add.at(r.d_shift.ravel(), *np.broadcast_arrays(index, r.d_scores[at] * weight))
    r.softmax_max, r.softmax_sum = np.zeros((2, *q.shape[:2], 8))
    for stored, plain, mark in ((r.softmax_max, r.max, -FLT_MAX), (r.softmax_sum, r.sum, FLT_MAX)):
        for b in np.flatnonzero(skv):
            rows = slice(cu_q[b], cu_q[b + 1])
            marked = np.where(r.sum[rows] == 0, mark, plain[rows])
            stored[rows] = marked.T.reshape(-1, heads, 1)
    return r
