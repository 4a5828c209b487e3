"""CANN's `real_shift`: ALiBi slopes, the compressed table, or a packed bias."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn.aclnn.sparse_modes import Mode
from jaxaclnn.attention import checks
from jaxaclnn.attention.problem import Layout
from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import INT32_MAX, Indices
from jaxaclnn.errors import require
from jaxaclnn.vendor.encodings import TABLE_ROWS
from jaxaclnn.vendor.lengths import Sequences


def slopes(real_shift: Any, sequences: Sequences, heads: int) -> jax.Array:
    values = arguments.array("real_shift", real_shift, (jnp.float32,))
    return checks.slopes("real_shift", values, sequences.count, heads)


def start_shift(q_start_idx: Any, kv_start_idx: Any, mode: Mode, sequences: Sequences) -> Indices:
    """What each sequence adds to i - j in the ALiBi distance."""
    shift = _start("q_start_idx", q_start_idx) - _start("kv_start_idx", kv_start_idx)
    served = np.ones(sequences.count, np.int32)
    if mode.number == 8:
        served[1:] = 0
        aligned = sequences.keys - sequences.queries == shift * served
        expected = "Skv - Sq = q_start_idx - kv_start_idx in sequence 0 and Sq = Skv in the others"
        sequences.demand("q_start_idx", "slopes in sparse mode 8", aligned, expected)
    return shift * served


def bias(
    real_shift: Any, mode: Mode, sequences: Sequences, query: jax.Array, key: jax.Array
) -> tuple[jax.Array, Layout]:
    values, heads = arguments.array("real_shift", real_shift, (query.dtype,)), query.shape[1]
    forms = f"the compressed table [B or 1, {heads}, {TABLE_ROWS}, maxSkv] or a packed 1-D bias"
    require(values.ndim in (1, 4), "real_shift", f"shape {values.shape}", forms)
    if values.ndim == 1:
        return values, _packed_layout(values.size, sequences, heads, len(key))

    longest = int(sequences.keys.max()) if sequences.known else None
    batch = (sequences.count, 1)
    arguments.shape("real_shift", values, sequences=batch, heads=heads, rows=TABLE_ROWS, W=longest)
    got, keys = "a compressed table", sequences.keys
    square = (sequences.queries == keys) & (keys <= values.shape[3])
    sequences.demand("real_shift", got, square, "Sq = Skv <= W")
    banded = mode.number in (0, 4) and mode.next == 0
    causal = (
        "a causal call with an atten_mask: sparse mode 2 or 3, "
        "or 0 or 4 with next_tokens 0 and pre_tokens of at least the longest length"
    )
    require(banded or mode.number in (2, 3), "real_shift", got, causal)
    if banded:
        sequences.demand("real_shift", got, keys <= mode.pre, causal)
    return values, "diagonal"


def _packed_layout(size: int, sequences: Sequences, heads: int, keys: int) -> Layout:
    got = f"{size} entries"
    require(size <= INT32_MAX, "real_shift", got, "fewer than 2^31")
    if sequences.known:
        per_key, ragged = heads * int(sequences.key_offsets[-1]), heads * sequences.pairs()
        expected = f"N * sum(Skv) = {per_key} or N * sum(Sq * Skv) = {ragged}"
        require(size in (per_key, ragged, heads * keys), "real_shift", got, expected)
        return "ragged" if size == ragged != per_key else "per_key"
    if size == heads * keys:
        return "per_key"
    enough = sequences.pairs_at_most(size // heads)
    sequences.demand("real_shift", got, enough, "N * Tkv or N * sum(Sq * Skv) entries")
    return "ragged"


def _start(name: str, value: Any) -> Indices:
    if value is None:
        return np.int32(0)
    entries = arguments.indices(name, value)
    require(entries.ndim <= 1, name, f"shape {entries.shape}", "a list, of which entry 0 is read")
    first = entries.ravel()[0] if entries.size else np.int32(0)
    return arguments.expect(name, first, (first > -(2**30)) & (first < 2**30), "under 2^30 in size")
