"""Both passes of attention, split over a mesh by heads and by the rows of a padded batch."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn import dispatch
from jaxaclnn.attention import backends
from jaxaclnn.attention.problem import Operands, Problem, Result, result_shapes
from jaxaclnn.core import sharding
from jaxaclnn.core.passes import map_under_vmap
from jaxaclnn.dispatch.layouts import Shard
from jaxaclnn.dispatch.partitioning import over_devices

_BY_ROW = "batch heads"  # of [tokens, heads, ...] arrays, and of tables with those two axes


@dataclass(frozen=True)
class OverDevices:
    """`vjp.Passes` that plan and run each device's share as a call of its own."""

    request: dispatch.Request
    plan: Callable[..., dispatch.Plan]  # of the first pass

    def forward(self, problem: Problem, operands: Operands) -> Result:
        def on_shard(shard: Shard, problem: Problem, arrays: Operands) -> Result:
            problem, arrays, _ = _own_call(shard, problem, arrays, operands.key.shape[1])
            plan = self.plan(self.request, problem, arrays)
            return map_under_vmap(plan.run, problem, arrays)

        result = self._run(on_shard, problem, operands, result_shapes(operands), _BY_ROW)
        return jax.tree.map(lambda x: sharding.like(operands.query, x), result)

    def backward(
        self,
        problem: Problem,
        operands: Operands,
        result: Result,
        d_out: jax.Array,
        d_lse: jax.Array,
        wanted: Collection[str],
    ) -> Operands:
        names = {"query", "key", "value", *wanted} - {"sinks"}
        key_heads = operands.key.shape[1]

        def on_shard(shard: Shard, problem: Problem, arrays: Operands, rows: Any) -> Operands:
            problem, arrays, copied = _own_call(shard, problem, arrays, key_heads)
            passes = backends.Planned(self.plan(self.request, problem, arrays))
            backward = functools.partial(passes.backward, wanted=wanted)
            grads = map_under_vmap(backward, problem, arrays, *rows)
            if copied is not None:
                key, value = (_into_all_heads(x, copied, key_heads) for x in grads[1:3])
                grads = grads._replace(key=key, value=value)
            return Operands(**{name: getattr(grads, name) for name in names})

        shapes = Operands(**{name: getattr(operands, name) for name in names})
        dimensions = _operand_dimensions(operands)
        return self._run(on_shard, problem, operands, shapes, dimensions, (result, d_out, d_lse))

    def _run(
        self,
        function: Any,
        problem: Problem,
        operands: Operands,
        result: Any,
        result_dimensions: Any,
        rows: Any = None,
    ) -> Any:
        units = {"batch": problem.query_offsets.size - 1} if problem.is_padded_batch else {}
        # CANN's flat tables interleave sequences and heads, so with them the heads are gathered.
        if problem.keep_bits is None and (operands.bias is None or operands.bias.ndim == 4):
            units["heads"] = operands.query.shape[1]
        arrays = {"problem": problem, "arrays": operands} | ({} if rows is None else {"rows": rows})
        dimensions = {
            "problem": _problem_dimensions(problem),
            "arrays": _operand_dimensions(operands),
            "rows": _BY_ROW,
        }
        split = self.request.split
        return over_devices(function, arrays, dimensions, result, result_dimensions, units, split)


def _operand_dimensions(operands: Operands) -> Any:
    rows: Any = _BY_ROW
    return Operands._make((rows, rows, rows, _table(operands.bias), rows, "heads"))


def _problem_dimensions(problem: Problem) -> Problem:
    by_batch: dict[str, Any] = dict.fromkeys(("lengths", "segments"), "batch")
    whole = jax.tree.map(lambda _: "", problem)
    return dataclasses.replace(whole, mask=_table(problem.mask), **by_batch)


def _table(table: jax.Array | None) -> Any:
    return _BY_ROW if table is not None and table.ndim == 4 else ""


def _own_call(
    shard: Shard, problem: Problem, operands: Operands, key_heads: int
) -> tuple[Problem, Operands, jax.Array | None]:
    """One device's call, and the key heads that it picked, if it was handed them all."""
    sequences = (problem.query_offsets.size - 1) // shard.count("batch")
    heads, copied = operands.query.shape[1], None
    first_head = shard.index("heads") * heads
    problem = dataclasses.replace(
        problem,
        query_offsets=problem.query_offsets[: sequences + 1],
        key_offsets=problem.key_offsets[: sequences + 1],
    )
    if problem.head_offset is not None:
        problem = dataclasses.replace(
            problem,
            head_offset=problem.head_offset + first_head,
            sequence_offset=shard.index("batch") * sequences,
        )
    if key_heads % shard.count("heads"):
        group = heads * shard.count("heads") // key_heads
        copied = (first_head + jnp.arange(0, heads, math.gcd(heads, group), jnp.int32)) // group
        operands = operands._replace(key=operands.key[:, copied], value=operands.value[:, copied])
    return problem, operands, copied


def _into_all_heads(gradient: jax.Array, copied: jax.Array, key_heads: int) -> jax.Array:
    """The transpose of picking heads, with no scatter, which a GPU would sum in any order."""
    picked = copied[:, None] == jnp.arange(key_heads, dtype=jnp.int32)[None]
    return jnp.where(picked[None, :, :, None], gradient[:, :, None], 0).sum(1)
