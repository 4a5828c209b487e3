"""CANN's `sparse_mode` with its mask, prefix and token counts, as fields of a `Problem`."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxaclnn.attention.formula.ranges import bounded_reach
from jaxaclnn.attention.problem import Band
from jaxaclnn.core import arguments
from jaxaclnn.errors import missing, require
from jaxaclnn.vendor.encodings import PREFIX_SHAPE, TRIANGLE_SHAPE
from jaxaclnn.vendor.lengths import Sequences

_TOP_LEFT, _BOTTOM_RIGHT = Band(after=0), Band(after=0, bottom_right=True)


class Mode(NamedTuple):
    """The mode in force, which is None without a mask, and its token counts."""

    number: int | None
    pre: int
    next: int

    @classmethod
    def parse(cls, sparse_mode: int, atten_mask: Any, pre_tokens: Any, next_tokens: Any) -> "Mode":
        pre = arguments.static_int("pre_tokens", pre_tokens)
        following = arguments.static_int("next_tokens", next_tokens)
        if atten_mask is not None and sparse_mode in (0, 4):
            got = f"{pre} with next_tokens {following}"
            require(pre + following >= 0, "pre_tokens", got, "a sum of at least 0")
        number = None if atten_mask is None else sparse_mode
        return cls(number, bounded_reach(pre), bounded_reach(following))


def visibility(
    mode: Mode, atten_mask: Any, prefix: Any, sequences: Sequences, query: Any, key: Any
) -> dict[str, Any]:
    if mode.number is None:
        return {}
    fields = _ranges(mode, prefix, sequences)
    if mode.number in (0, 1, 5):
        return fields | _dense(atten_mask, sequences, query.shape[1], (len(query), len(key)))
    # The compressed masks stand for a pattern, so their values are never read.
    mask = arguments.raw_array("atten_mask", atten_mask)
    typed = mask.dtype in (np.bool_, np.uint8) or isinstance(atten_mask, list | tuple)
    require(typed, "atten_mask", f"dtype {mask.dtype}", "bool or uint8, with 1 where hidden")
    shape, maker = (PREFIX_SHAPE, "prefix") if mode.number == 6 else (TRIANGLE_SHAPE, "triangle")
    expected = f"{shape} in sparse mode {mode.number}, as {maker}_mask() gives"
    require(mask.shape == shape, "atten_mask", f"shape {mask.shape}", expected)
    return fields


def _ranges(mode: Mode, prefix: Any, sequences: Sequences) -> dict[str, Any]:
    number, pre, following = mode
    queries, keys = sequences.queries, sequences.keys
    d, empty = keys - queries, (queries == 0) | (keys == 0)
    window = Band(pre, following, bottom_right=number != 0)

    def demand(name: str, got: object, holds: Any, expected: str) -> None:
        sequences.demand(name, got, holds, f"{expected} in sparse mode {number}")

    if number == 0:
        require(following >= 0, "next_tokens", following, "at least 0 in sparse mode 0")
        demand("pre_tokens", pre, empty | (d + pre >= 0), "Sq <= Skv + pre_tokens")
        return {"band": window}
    if number == 2:
        return {"band": _TOP_LEFT}
    if number == 3:
        demand("sparse_mode", number, d >= 0, "Sq <= Skv")
        return {"band": _BOTTOM_RIGHT}
    if number == 4:
        require(pre >= 0, "pre_tokens", pre, "at least 0 in sparse mode 4")
        demand("next_tokens", following, empty | (d + following >= 0), "next_tokens >= Sq - Skv")
        return {"band": window}
    if number == 1 or (number == 5 and prefix is None):
        return {}
    if number in (5, 6):
        if prefix is None:
            raise missing("prefix", "one length for each sequence in sparse mode 6")
        lengths = arguments.indices("prefix", prefix)
        arguments.shape("prefix", lengths, sequences=sequences.count)
        if number == 6:
            fits = (lengths >= 0) & (lengths >= d) & (lengths <= keys)
            demand("prefix", "a length", fits, "max(Skv - Sq, 0) <= prefix <= Skv")
        return {"band": _BOTTOM_RIGHT, "prefix": lengths}

    xp, slot = arguments.namespace(queries), np.arange(sequences.count, dtype=np.int32)
    if number == 7:
        cut = xp.where(queries > 0, slot, -1).max()
        exempt = empty | (slot != cut)
        demand("sparse_mode", number, empty | (d >= 0), "Sq <= Skv")
        demand("next_tokens", following, exempt | (following <= 0), "next_tokens <= 0")
    else:
        cut = xp.where(queries > 0, slot, sequences.count).min()
        exempt = slot != cut
    demand("pre_tokens", pre, exempt | (keys <= pre), "pre_tokens >= Skv")
    demand("next_tokens", following, exempt | (d + following >= 0), "next_tokens >= Sq - Skv")
    others = _BOTTOM_RIGHT if number == 7 else _TOP_LEFT
    return {"band": others, "cut_band": window, "cut_sequence": jnp.asarray(cut, jnp.int32)}


def _dense(
    atten_mask: Any, sequences: Sequences, heads: int, tokens: tuple[int, int]
) -> dict[str, Any]:
    mask = arguments.booleans("atten_mask", atten_mask)
    leading = ((), (1, 1), (sequences.count, 1), (sequences.count, heads))
    per_sequence = mask.ndim >= 2 and mask.shape[:-2] in leading
    if sequences.known:
        longest = int(sequences.queries.max()), int(sequences.keys.max())
        totals = int(sequences.query_offsets[-1]), int(sequences.key_offsets[-1])
        per_sequence = per_sequence and mask.shape[-2:] == longest
        packed = not per_sequence and mask.shape in (totals, tokens)
        forms = f"{longest} or the packed {totals}"
    else:
        packed, forms = mask.shape == tokens, f"(maxSq, maxSkv) or the packed {tokens}"
    expected = f"{forms}; the first may have the leading axes {' or '.join(map(str, leading[1:]))}"
    require(packed or per_sequence, "atten_mask", f"shape {mask.shape}", expected)
    if not packed:
        covered = (sequences.queries <= mask.shape[-2]) & (sequences.keys <= mask.shape[-1])
        sequences.demand("atten_mask", f"shape {mask.shape}", covered, "it to cover every sequence")
        mask = mask if mask.ndim == 4 else mask[None, None]
    return {"mask": mask, "mask_layout": "packed" if packed else "padded", "mask_hides": True}
