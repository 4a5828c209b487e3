"""What a paged call adds to attention's description, and where a sequence's keys lie.

`Operands.key` and `Operands.value` are the pool's rows, page after page. `Problem.key_offsets` are
running totals of the lengths; they may wrap, so only their differences mean anything.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxaclnn.attention.problem import PLAIN, Operands, Problem, Result
from jaxaclnn.core.transforms import STATIC


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Paging:
    """No length is beyond the table. The table's entries may be anything."""

    table: jax.Array  # int32 [B, most pages]
    key_counts: jax.Array  # int32 [B]
    page_size: int = field(metadata=STATIC)
    key_scale: jax.Array | None = None  # float32 [Nkv]
    value_scale: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Write:
    pages: jax.Array  # [pages, page size, Nkv, D], or a stack; XLA would copy a reshaped one
    rows: jax.Array  # [T, Nkv, D], of the same type
    slots: jax.Array  # int32 [T]: each row's place in the pool; one outside it is dropped


FIELDS = (
    PLAIN
    | {"band", "window", "softcap", "slopes", "alibi_shift", "sinks"}
    | {"table", "key_counts", "page_size", "key_scale", "value_scale"}
)
WRITE_FIELDS = frozenset({"pages", "rows", "slots"})


class Forward(Protocol):
    def __call__(
        self, problem: Problem, operands: Operands, paging: Paging, tiles: Any
    ) -> Result: ...


class Writer(Protocol):
    def __call__(self, write: Write, tiles: Any) -> jax.Array: ...


def slots_of(paging: Paging, pool_rows: int, sequence: jax.Array, j: jax.Array) -> jax.Array:
    """Where key `j` of `sequence` lies in the pool, or `pool_rows` if it lies nowhere."""
    place, row = jnp.divmod(j, paging.page_size)
    page = paging.table.at[sequence, place].get(mode="clip", wrap_negative_indices=False)
    exists = (j >= 0) & (j < paging.key_counts[sequence])
    exists &= (page >= 0) & (page < pool_rows // paging.page_size)
    return jnp.where(exists, page * paging.page_size + row, pool_rows)
