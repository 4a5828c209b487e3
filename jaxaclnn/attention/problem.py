"""The checked description of an attention call, which every back end takes."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxaclnn.core.transforms import STATIC
from jaxaclnn.dispatch.backends import called

# How a table of values for (row, key) pairs is laid out; `tables.locate` has the arithmetic.
Layout = Literal["padded", "packed", "per_key", "ragged", "diagonal"]


@dataclass(frozen=True)
class Band:
    """Row i sees keys i + d - before to i + d + after, both included; None is unbounded.

    d is the sequence's key count less its query count if `bottom_right`, and otherwise 0.
    """

    before: int | None = None
    after: int | None = None
    bottom_right: bool = False


class Origins(NamedTuple):
    """Where a stretch of each sequence's rows and keys lies in the whole sequence. All [B]."""

    row: jax.Array
    key: jax.Array
    surplus: jax.Array  # the whole sequence's key count less its query count


class Ranges(NamedTuple):
    """Entry i sees the other side's entries from `start[i]` up to, not including, `stop[i]`."""

    start: jax.Array
    stop: jax.Array


class Lengths(NamedTuple):
    """How many of each sequence's rows and keys are in use; the rest is padding. Both [B]."""

    queries: jax.Array
    keys: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """Everything about a call that has no gradient.

    The offsets never decrease and stay within their arrays, whatever the caller passed.
    """

    query_offsets: jax.Array  # [B + 1]
    key_offsets: jax.Array  # [B + 1]
    scale: float = field(metadata=STATIC)
    band: Band = field(default=Band(), metadata=STATIC)
    window: jax.Array | None = None  # int32 [2]: a traced `before` and `after`, on top of the band
    lengths: Lengths | None = None
    # Both [Tq], counted inside the sequence. Neither falls within one.
    key_ranges: Ranges | None = field(default=None, metadata=called("key ranges"))
    segments: Ranges | None = None  # likewise, each row's own segment; empty on padding
    # One sequence whose queries were cut across devices has a band of its own.
    cut_band: Band | None = field(default=None, metadata=STATIC)
    cut_sequence: jax.Array | None = None
    prefix: jax.Array | None = None  # [B]: these first keys are visible to every row
    mask: jax.Array | None = field(default=None, metadata=called("dense mask"))
    mask_layout: Layout = field(default="padded", metadata=STATIC)
    # Traced lengths choose the form: if this scalar is true, a "packed" mask is read as "padded".
    mask_at_corner: jax.Array | None = None
    mask_hides: bool = field(default=False, metadata=STATIC)  # what a nonzero entry does
    softcap: float | None = field(default=None, metadata=STATIC)
    bias_layout: Layout = field(default="padded", metadata=STATIC)
    bias_per_key: jax.Array | None = None  # likewise, a "ragged" bias as "per_key"
    bias_scale: float = field(default=1.0, metadata=STATIC)
    alibi_shift: jax.Array | None = None  # [B]: the distance is |i + shift - j|
    alibi_root: bool = field(default=False, metadata=STATIC)
    keep_probability: float = field(default=1.0, metadata=STATIC)
    dropout_seed: jax.Array | None = None  # uint32 [2]
    shared_dropout: bool = field(default=False, metadata=STATIC)  # by all sequences and heads
    head_offset: jax.Array | None = None
    sequence_offset: jax.Array | None = None  # the number of this shard's first sequence
    # uint8: one bit a pair, in the "ragged" layout
    keep_bits: jax.Array | None = field(default=None, metadata=called("drop mask"))
    # Bands and dropout count positions from the whole sequence's start; the other fields do not.
    origins: Origins | None = None
    # Whether `row_max` and `row_sum` get merged, or go to the caller, before the backward pass.
    shares_statistics: bool = field(default=False, metadata=STATIC)
    # Whether the output and the gradients get summed with other calls', and so stay in float32.
    is_partial: bool = field(default=False, metadata=STATIC)
    # All sequences have as many rows and keys as the first, so that a mesh can split them evenly.
    is_padded_batch: bool = field(default=False, metadata=STATIC)


class Operands(NamedTuple):
    """Everything about a call that has a gradient."""

    query: jax.Array  # [Tq, N, D]
    key: jax.Array  # [Tkv, Nkv, D]
    value: jax.Array  # [Tkv, Nkv, Dv]
    bias: jax.Array | None = None
    slopes: jax.Array | None = None  # float32 [B or 1, N]
    sinks: jax.Array | None = None  # float32 [N]


class Result(NamedTuple):
    """A forward pass. A row with nothing in its softmax has zeros, -inf and 0."""

    out: jax.Array  # [Tq, N, Dv]
    row_max: jax.Array  # float32 [Tq, N]
    row_sum: jax.Array  # float32 [Tq, N]: of exp(score - row_max), before dropout


def result_type(problem: Problem, operands: Operands) -> DTypeLike:
    """Of the output, and of the gradients of query, key and value."""
    return jnp.float32 if problem.is_partial else operands.query.dtype


def result_shapes(operands: Operands, dtype: DTypeLike | None = None) -> Result:
    """A `ShapeDtypeStruct` for each part of the forward pass's result."""
    rows = jax.ShapeDtypeStruct(operands.query.shape[:2], jnp.float32)
    shape = *rows.shape, operands.value.shape[2]
    out = jax.ShapeDtypeStruct(shape, operands.query.dtype if dtype is None else dtype)
    return Result._make((out, rows, rows))


# The fields of `Problem` and `Operands`, in the groups in which back ends honour them.
PLAIN = frozenset(
    {"query", "key", "value", "query_offsets", "key_offsets", "scale"}
    | {"shares_statistics", "is_padded_batch"}
)
RANGES = frozenset(
    {"band", "window", "lengths", "key_ranges", "segments", "cut_band", "cut_sequence", "prefix"}
)
ALIBI = frozenset({"slopes", "alibi_shift", "alibi_root"})
KEYED_DROPOUT = frozenset(
    {"keep_probability", "dropout_seed", "shared_dropout", "head_offset", "sequence_offset"}
)
TABLES = frozenset(
    {"mask", "mask_layout", "mask_hides", "bias", "bias_layout", "bias_scale", "keep_bits"}
    | {"mask_at_corner", "bias_per_key"}
)
RING = frozenset({"origins", "is_partial"})
ALL_BUT_TABLES = PLAIN | RANGES | ALIBI | KEYED_DROPOUT | RING | {"softcap", "sinks"}


class Forward(Protocol):
    def __call__(self, problem: Problem, operands: Operands, tiles: Any) -> Result: ...


class Backward(Protocol):
    """The gradients of query, key, value and the `wanted` operands, but for the sinks'."""

    def __call__(
        self,
        problem: Problem,
        operands: Operands,
        result: Result,
        d_out: jax.Array,
        d_lse: jax.Array,
        wanted: Collection[str],
        tiles: Any,
    ) -> Operands: ...


class Pairs(NamedTuple):
    """A block of (row, key) pairs, as int32 arrays that broadcast to [N, rows, keys]."""

    sequence: jax.Array
    head: jax.Array
    i: jax.Array  # the row's position inside its sequence
    j: jax.Array  # the key's position inside that same sequence


class Extent(NamedTuple):
    """Where sequences lie in the packed arrays."""

    first_query: jax.Array
    queries: jax.Array
    first_key: jax.Array
    keys: jax.Array


def extent(problem: Problem, sequence: jax.Array) -> Extent:
    """The place and size of each `sequence`."""
    first_query, first_key = problem.query_offsets[sequence], problem.key_offsets[sequence]
    queries = problem.query_offsets[sequence + 1] - first_query
    return Extent(first_query, queries, first_key, problem.key_offsets[sequence + 1] - first_key)
