"""The keyword options of attention's public functions, as their typed overloads take them."""

from typing import Literal, TypedDict

import jax

from jaxaclnn.attention.backends import Implementation
from jaxaclnn.attention.description import WindowSize
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.dispatch.layouts import Split


class _Common(TypedDict, total=False):
    scale: float | None
    is_causal: bool
    local_window_size: WindowSize
    implementation: Implementation


class _Scores(_Common, total=False):
    alibi_slopes: ArrayInput | None
    logit_softcap: float | None
    sinks: ArrayInput | None


class PackedOptions(_Scores, total=False):
    align: Literal["top_left", "bottom_right"] | None
    prefix_lengths: ArrayInput | None
    dropout_rate: float
    dropout_key: jax.Array | None
    head_offset: ArrayInput


class VarlenOptions(PackedOptions, total=False):
    key_ranges: tuple[ArrayInput, ArrayInput] | None
    mask: ArrayInput | None
    bias: ArrayInput | None
    split: Split | None


class PagedOptions(_Scores, total=False):
    key_scale: ArrayInput | None
    value_scale: ArrayInput | None
    layer: ArrayInput | None
    split: Split | None


class PaddedOptions(_Common, total=False):
    query_seq_lengths: ArrayInput | None
    key_value_seq_lengths: ArrayInput | None
    segment_ids: ArrayInput | None
    split: Split | None
