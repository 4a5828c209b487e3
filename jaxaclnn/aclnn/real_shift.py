"""CANN's `real_shift`: ALiBi slopes, the compressed table, or a packed bias."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn.aclnn.sparse_modes import Mode
from jaxaclnn.attention import checks
from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import INT32_MAX, Indices
from jaxaclnn.errors import require
from jaxaclnn.vendor.advice import advice
from jaxaclnn.vendor.encodings import TABLE_ROWS
from jaxaclnn.vendor.lengths import Sequences

_FORMS = (
    "a table comes from compressed_bias; any other bias is 1-D, each sequence's [N, Sq, Skv] or "
    "[N, Skv] end to end with no padding; and slopes take pse_type 2 or 3"
)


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
) -> tuple[jax.Array, dict[str, Any]]:
    """The values, and the fields of a `Problem` that say how they are laid out."""
    batch, heads = (sequences.count, 1), query.shape[1]
    with advice(_FORMS):
        values = arguments.array("real_shift", real_shift, (query.dtype,))
        if values.ndim != 1:
            arguments.shape("real_shift", values, B=batch, N=heads, rows=TABLE_ROWS, W=None)
    if values.ndim == 1:
        return values, _flat_form(values.size, sequences, heads, len(key))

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
    return values, {"bias_layout": "diagonal"}


def _flat_form(size: int, sequences: Sequences, heads: int, keys: int) -> dict[str, Any]:
    got, each = f"{size} entries", size // heads
    require(size <= INT32_MAX, "real_shift", got, "fewer than 2^31")
    by_key = by_pair = ""
    if sequences.known:
        by_key, by_pair = (f" = {heads * int(x)}" for x in (sequences.totals[1], sequences.pairs()))
    expected = (
        f"each sequence's [N, Skv] or [N, Sq, Skv], end to end: "
        f"N * sum(Skv){by_key} or N * sum(Sq * Skv){by_pair}"
    )
    require(size % heads == 0, "real_shift", got, expected)
    full = sequences.pairs_are(each)
    # Spare keys may have entries too, but that is the last form to be tried.
    per_key = (sequences.totals[1] == each) | (~full & (each == keys))
    sequences.demand_of_all("real_shift", got, per_key | full, expected)
    if sequences.known:
        return {"bias_layout": "per_key" if per_key else "ragged"}
    return {"bias_layout": "ragged", "bias_per_key": per_key if each <= keys else None}


def _start(name: str, value: Any) -> Indices:
    if value is None:
        return np.int32(0)
    entries = arguments.indices(name, value)
    require(entries.ndim <= 1, name, f"shape {entries.shape}", "a list, of which entry 0 is read")
    first = entries.ravel()[0] if entries.size else np.int32(0)
    return arguments.expect(name, first, (first > -(2**30)) & (first < 2**30), "under 2^30 in size")
