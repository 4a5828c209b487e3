"""What attention's operator page forbids besides sizes, which `strict=True` refuses."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn.aclnn.sparse_modes import Mode
from jaxaclnn.attention.formula import tables
from jaxaclnn.attention.formula.ranges import key_range, positions
from jaxaclnn.attention.problem import Operands, Pairs, Problem, extent
from jaxaclnn.core import arguments
from jaxaclnn.errors import require
from jaxaclnn.vendor.encodings import TABLE_ROWS
from jaxaclnn.vendor.lengths import Sequences
from jaxaclnn.vendor.limits import STRICT


def check(
    problem: Problem, operands: Operands, atten_mask: Any, mode: Mode, sequences: Sequences
) -> None:
    def demand(name: str, got: str, holds: Any, expected: str) -> None:
        sequences.demand(name, got, holds, f"{expected} on Ascend{STRICT}")

    queries, keys = sequences.queries, sequences.keys
    if operands.slopes is not None and mode.number != 8:  # which has a condition of its own
        demand("real_shift", "slopes", queries == keys, "Sq = Skv")
    if (bias := operands.bias) is not None:
        got = f"shape {bias.shape}"
        require(bias.ndim == 4, "real_shift", got, f"the compressed table on Ascend{STRICT}")
        demand("real_shift", "a compressed table", queries > TABLE_ROWS, f"Sq > {TABLE_ROWS}")
        demand("real_shift", got, sequences.longest[1] == bias.shape[3], "W = maxSkv")
    if mode.number == 6:
        seen = (queries <= keys) | (keys == 0) | (problem.prefix != 0)
        demand("prefix", "0", seen, "a visible key in every row")
    if problem.mask is None:
        return
    if problem.mask.ndim == 4:
        exact = sequences.longest_is(problem.mask.shape[2:])
        demand("atten_mask", f"shape {problem.mask.shape}", exact, "[..., maxSq, maxSkv]")
    # The caller's own array, which stays known under `jit` if it is a constant.
    mask = arguments.raw_array("atten_mask", atten_mask).reshape(problem.mask.shape)
    with jax.ensure_compile_time_eval():
        sees, agrees = _by_sequence(dataclasses.replace(problem, mask=mask), len(operands.query))
    sees, agrees = (x if (known := arguments.known(x)) is None else known for x in (sees, agrees))
    demand("atten_mask", "a row that hides every key", sees, "a visible key in every row")
    if mode.number == 0:
        demand("atten_mask", "a 0 outside the band", agrees, "it to hide what the band hides")


@jax.jit(static_argnums=1)
def _by_sequence(problem: Problem, tokens: int) -> tuple[jax.Array, jax.Array]:
    """Whether the mask shows every row a key in its range, and whether it shows none outside."""
    assert problem.mask is not None
    shown = jnp.cumsum(~problem.mask.astype(bool), -1, jnp.int32)
    shown = jnp.pad(shown, [(0, 0)] * (shown.ndim - 1) + [(1, 0)])
    head = jnp.arange(shown.shape[1] if shown.ndim == 4 else 1, dtype=jnp.int32)[:, None, None]
    sequence, i = (x[None, :, None] for x in positions(problem.query_offsets, tokens))
    sizes = extent(problem, sequence)

    def count(*edges: jax.Array) -> jax.Array:
        pairs = (Pairs(sequence, head, i, j) for j in edges)
        first, last = (tables.read(problem, problem.mask_layout, shown, x) for x in pairs)
        return last - first

    def in_every_row(holds: jax.Array) -> jax.Array:
        holds = (holds | (i >= sizes.queries) | (sizes.keys == 0)).all((0, 2))
        return jnp.ones(problem.query_offsets.size - 1, bool).at[sequence.ravel()].min(holds)

    inside = count(*key_range(problem, sequence, i))
    return in_every_row(inside > 0), in_every_row(inside == count(0 * i, sizes.keys))
