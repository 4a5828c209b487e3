"""CANN's `sparse_mode` with its mask, prefix and token counts, as fields of a `Problem`."""

from typing import Any, NamedTuple

import jax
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
        if atten_mask is None and sparse_mode > 1:
            cures = f"{_mask_for(sparse_mode)}; or else sparse_mode=0, in which rows see every key"
            raise missing("atten_mask", cures)
        if atten_mask is not None and sparse_mode in (0, 4):
            got = f"{pre} with next_tokens {following}"
            require(pre + following >= 0, "pre_tokens", got, "a sum of at least 0")
        number = None if atten_mask is None else sparse_mode
        return cls(number, bounded_reach(pre), bounded_reach(following))


def _mask_for(number: int) -> str:
    maker = {5: "a dense mask", 6: "prefix_mask()"}.get(number, "triangle_mask()")
    return f"{maker} in sparse mode {number}"


def visibility(
    mode: Mode, atten_mask: Any, prefix: Any, sequences: Sequences, query: Any, key: Any
) -> dict[str, Any]:
    if mode.number is None:
        return {}
    fields = _ranges(mode, prefix, sequences)
    mask = arguments.raw_array("atten_mask", atten_mask)
    typed = mask.dtype in (np.bool_, np.uint8) or isinstance(atten_mask, list | tuple)
    require(typed, "atten_mask", f"dtype {mask.dtype}", "bool or uint8, with 1 where hidden")
    if mode.number in (0, 1, 5):
        mask, tokens = arguments.booleans("atten_mask", atten_mask), (len(query), len(key))
        return fields | _dense(mask, sequences, query.shape[1], tokens) | {"mask_hides": True}
    shape = PREFIX_SHAPE if mode.number == 6 else TRIANGLE_SHAPE
    expected = (
        f"{shape} from {_mask_for(mode.number)}, whose values are never read; "
        "a mask of your own takes mode 0, 1 or 5"
    )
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
    mask: jax.Array, sequences: Sequences, heads: int, tokens: tuple[int, int]
) -> dict[str, Any]:
    got, leading = f"shape {mask.shape}", ((1, 1), (sequences.count, 1), (sequences.count, heads))
    longest = totals = ""
    if sequences.known:
        longest, totals = (f" = {list(map(int, x))}" for x in (sequences.longest, sequences.totals))
    expected = (
        f"[sum Sq, sum Skv]{totals} or {list(tokens)}, indexed by packed row; or "
        f"[maxSq, maxSkv]{longest}, indexed by position inside each sequence, which may be larger "
        f"if it has the leading axes {' or '.join(map(str, dict.fromkeys(leading)))}"
    )
    require(mask.ndim == 2 or mask.shape[:-2] in leading, "atten_mask", got, expected)
    if mask.ndim == 4:
        covered = (sequences.queries <= mask.shape[2]) & (sequences.keys <= mask.shape[3])
        sequences.demand("atten_mask", got, covered, "it to cover every sequence")
        return {"mask": mask}

    # Where the two forms have one shape, they also have one meaning.
    shared = sequences.longest_is(mask.shape)
    packed = True if mask.shape == tokens else sequences.totals_are(mask.shape)
    sequences.demand_of_all("atten_mask", got, shared | packed, expected)
    is_too_large = mask.shape[0] > tokens[0] or mask.shape[1] > tokens[1]
    if is_too_large or (sequences.known and shared):
        return {"mask": mask[None, None]}
    at_corner = None if sequences.known or packed is True else ~packed
    return {"mask": mask, "mask_layout": "packed", "mask_at_corner": at_corner}
