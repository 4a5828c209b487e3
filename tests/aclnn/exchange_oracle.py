"""CANN's exchange as a NumPy loop, and ours on arrays with a leading rank axis."""

import numpy as np

from jaxaclnn import aclnn
from tests.support import on_ranks


def exchange(world, shape, **options):
    """Takes x [W, Y, H], ids [W, 4, Y], counts [W, 1], and perhaps a table and a window."""
    options |= {"token_info_table_shape": shape[:3], "token_data_shape": shape}

    def one_rank(x, ids, count, table=None, window=None):
        given = {"attn_rank_table": table, "window": window}
        return aclnn.ffn_to_attention(
            x, *ids, count, group="ranks", world_size=world, **given, **options
        )

    return on_ranks(one_rank, world)


def owners(ids, counts, shape, table=None, attention=None):
    """{(rank, micro-batch, token, slot): (sender, row)}, and what each sender drops."""
    world, _, rows = ids.shape
    workers = (attention or world) if table is None else table.shape[1]
    written, dropped = {}, np.maximum(counts[:, 0].astype(np.int64) - rows, 0)
    for sender in range(world):
        for row in range(min(counts[sender, 0], rows)):
            rank, *place = ids[sender, :, row]
            if table is not None and 0 <= rank < workers:
                rank = table[sender, rank]
            inside = all(
                0 <= i < n for i, n in zip((rank, *place), (workers, *shape), strict=False)
            )
            if inside and sender >= (attention or 0):
                written[rank, *place] = sender, row
            else:
                dropped[sender] += 1
    return written, dropped.astype(np.int32)


def loop(x, ids, counts, shape, table=None, window=None, attention=None):
    zeros = np.zeros((len(x), *shape), x.dtype), np.zeros((len(x), *shape[:3]), np.int32)
    data, flags = map(np.copy, window or zeros)
    written, dropped = owners(ids, counts, shape, table, attention)
    for target, source in written.items():
        data[target][: x.shape[2]], flags[target] = x[source], 1
    return data, flags, dropped
