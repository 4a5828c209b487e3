"""Warns of arguments that CANN accepts and then ignores. Ported calls pass them, so none fails."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from jaxaclnn.aclnn.sparse_modes import Mode
from jaxaclnn.core import arguments
from jaxaclnn.vendor.lengths import Sequences


def warn(name: str, reason: str, depth: int) -> None:
    """`depth` counts the calls from the public function to here."""
    # One more frame is that function's decorator.
    warnings.warn(f"{name} is ignored, as in CANN: {reason}", stacklevel=depth + 3)


def in_attention(
    given: Mapping[str, Any], mode: Mode, sequences: Sequences, tokens: tuple[int, int]
) -> Iterator[tuple[str, str]]:
    """Those that might have changed the result, each with the reason."""
    if given["padding_mask"] is not None:
        yield "padding_mask", "the lengths and atten_mask alone hide keys"
    if mode.number not in (5, 6) and _may_be_nonzero("prefix", given["prefix"]):
        yield "prefix", "it takes sparse mode 5 or 6, with an atten_mask"
    for name in ("q_start_idx", "kv_start_idx"):
        if given["pse_type"] < 2 and _may_be_nonzero(name, given[name]):
            yield name, "it shifts only the distance of pse_type 2 and 3, and no mask or bias"
        elif _may_be_nonzero(name, given[name], first=1):
            yield f"{name}[1:]", "entry 0 alone is read"
    if mode.number not in (0, 4, 7, 8):
        queries, keys = map(int, sequences.longest) if sequences.known else tokens
        # How far from the diagonal a key can lie that the mode shows.
        before = max(queries, keys) if mode.number in (3, 5, 6) else queries
        after = keys if mode.number in (None, 1) else 1
        for name, count, reach in (("pre", mode.pre, before), ("next", mode.next, after)):
            if count < reach - 1:
                yield f"{name}_tokens", "a band takes an atten_mask, in sparse mode 0, 4, 7 or 8"


def _may_be_nonzero(name: str, value: Any, first: int = 0) -> bool:
    if value is None:
        return False
    entries = arguments.indices(name, value)
    known = arguments.known(entries)
    return entries.size > first and (known is None or bool(known.ravel()[first:].any()))
