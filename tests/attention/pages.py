"""Paged calls whose unused rows hold NaN and unused entries junk, beside their packed form."""

from typing import Any, NamedTuple

import numpy as np

from tests.attention import oracle

JUNK = [-(2**31), -1, 10**6, 2**31 - 1]


class Case(NamedTuple):
    call: tuple  # the positional arguments of `paged_attention`
    packed: Any  # those of `oracle.native`

    def wanted(self, key_scale=1, value_scale=1, **options):
        q, k, v, *rest = self.packed
        k, v = (
            x.astype("f8") * np.reshape(s, (-1, 1)) for x, s in ((k, key_scale), (v, value_scale))
        )
        options = {"is_causal": True, "align": "bottom_right", **options}
        return oracle.native(q, k, v, *rest, **options)


def draw(rng, q_lengths, kv_lengths, page_size, *, rows, most, dtype="f4", cache=None, **sizes):
    """`rows` of query, and a table of `most` pages a sequence into a pool that could hold them."""
    totals = rows, sum(kv_lengths)
    q, k, v, dy = oracle.draw(rng, q_lengths, kv_lengths, rows=totals, dtype=dtype, **sizes)
    k, v = (x.astype(cache or dtype) for x in (k, v))
    table = rng.permutation(len(kv_lengths) * most).reshape(-1, most)
    pools = [np.full((table.size, page_size, *x.shape[1:]), np.nan, x.dtype) for x in (k, v)]
    cu_q, cu_kv = oracle.offsets(q_lengths), oracle.offsets(kv_lengths)
    for b, length in enumerate(kv_lengths):
        page, row = np.divmod(np.arange(length), page_size)
        for pool, x in zip(pools, (k, v), strict=True):
            pool[table[b, page], row] = x[cu_kv[b] : cu_kv[b + 1]]
        unused = table[b, -(-length // page_size) :]
        unused[:] = rng.choice(JUNK, len(unused))
    call = q, *pools, table.astype("i4"), cu_q, np.int32(kv_lengths)
    return Case(call, (q, k, v, dy, cu_q, cu_kv))
