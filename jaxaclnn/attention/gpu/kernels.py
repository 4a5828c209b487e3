"""The Hopper back end: what XLA does before and after the kernels."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn.attention import guards, ranged
from jaxaclnn.attention.gpu import backward as backward_kernels
from jaxaclnn.attention.gpu import forward as forward_kernel
from jaxaclnn.attention.gpu import pipeline, schedule
from jaxaclnn.attention.gpu.tiles import TILE, WIDTH_MULTIPLE, GpuAttentionTiles
from jaxaclnn.attention.problem import Operands, Problem, Result
from jaxaclnn.numerics import finite_or, round_up

# Wider sums of the keys' and the values' gradients leave no registers for the weights.
_WIDEST_JOINT_SUM = 320


def forward(problem: Problem, operands: Operands, tiles: GpuAttentionTiles) -> Result:
    query, key, value = operands[:3]
    (total, heads, _), width = query.shape, value.shape[2]
    group, length = heads // key.shape[1], _vector_length(query)
    ranges = ranged.key_ranges(problem, length)
    # The mask selects, so only the values ever meet a zero weight. Each pass over an array costs
    # a tenth of the kernel's time on short sequences, so the query and the result get none.
    inputs = _present(
        query=_matrix(query),
        key=_matrix(key),
        value=_matrix(finite_or(value, 0)),
        spoiled=jnp.where(guards.sees_bad_key(operands, ranges).T, jnp.nan, jnp.float32(0)),
        sink=ranged.sinks_of_rows(problem, operands, length),
        **_score_vectors(problem, operands, ranges),
    )
    statistic = jax.ShapeDtypeStruct((heads, length), jnp.float32)
    out = jax.ShapeDtypeStruct((*inputs["query"].shape[:2], inputs["value"].shape[2]), query.dtype)
    # The interpreter takes two blocks' writes to their own registers for a race.
    step, blocks = tiles.forward_keys, 1 if tiles.interpret else tiles.blocks
    results = pipeline.run(
        forward_kernel.kernel(ranged.Scoring.of(problem, operands), group, step, inputs),
        schedule.plan(ranges, total, step, heads=heads, group=group, blocks=blocks),
        inputs,
        {"out": out, "row_max": statistic, "row_sum": statistic},
        tiles,
    )
    row_max, row_sum = (results[name].T[:total] for name in ("row_max", "row_sum"))
    return Result(results["out"][:total, :, :width], row_max, row_sum)


def backward(
    problem: Problem,
    operands: Operands,
    result: Result,
    d_out: jax.Array,
    d_lse: jax.Array,
    wanted: Collection[str],
    tiles: GpuAttentionTiles,
) -> Operands:
    query, key, value = operands[:3]
    length = _vector_length(query)
    ranges = ranged.key_ranges(problem, length)
    row_ranges = ranged.transposed(ranges, _vector_length(key))
    terms = guards.row_terms(result, d_out, d_lse)
    matrices = {"query": query, "key": key, "value": value, "d_out": d_out}
    inputs = _present(
        **{name: _matrix(finite_or(x, 0)) for name, x in matrices.items()},
        # NaN here becomes the weights of just the pairs that a bad row sees.
        lse=_vector(jnp.where(terms.bad, jnp.nan, terms.lse * ranged.LOG2_E), length),
        offset=_vector(terms.delta * -problem.keep_probability, length),
        **_score_vectors(problem, operands, ranges),
    )
    scoring = ranged.Scoring.of(problem, operands)
    grads = _query_gradient(scoring, inputs, ranges, len(query), "slopes" in wanted, tiles)
    grads |= _key_gradients(scoring, inputs, row_ranges, len(key), tiles)
    trimmed = Operands(*(grads[n][: len(x), :, : x.shape[2]] for n, x in [*matrices.items()][:3]))
    if "slopes" not in wanted:
        return trimmed
    shares = trimmed._replace(slopes=grads["slopes"].T[: len(query)])
    finished = guards.finish_gradients(problem, operands, shares, terms.bad, ranges, row_ranges)
    return trimmed._replace(slopes=finished.slopes)


def _query_gradient(
    scoring: ranged.Scoring,
    inputs: pipeline.Arrays,
    ranges: ranged.Ranges,
    total: int,
    slopes_wanted: bool,
    tiles: GpuAttentionTiles,
) -> dict[str, jax.Array]:
    heads, step = inputs["query"].shape[1], tiles.backward_keys
    group = heads // inputs["key"].shape[1]
    outputs = _present(query=inputs["query"], slopes=inputs["lse"] if slopes_wanted else None)
    kernel = backward_kernels.query_kernel(scoring, group, step, inputs)
    jobs = schedule.plan(ranges, total, step, heads=heads, group=group, blocks=tiles.blocks)
    return dict(pipeline.run(kernel, jobs, inputs, _shapes(outputs), tiles))


def _key_gradients(
    scoring: ranged.Scoring,
    inputs: pipeline.Arrays,
    row_ranges: ranged.Ranges,
    total: int,
    tiles: GpuAttentionTiles,
) -> dict[str, jax.Array]:
    heads, step = inputs["key"].shape[1], tiles.backward_rows
    group = inputs["query"].shape[1] // heads
    inputs = {**inputs, "start": row_ranges.start[None], "stop": row_ranges.stop[None]}
    jobs = schedule.plan(row_ranges, total, step, heads=heads, group=1, blocks=tiles.blocks)
    joint = inputs["key"].shape[2] + inputs["value"].shape[2] <= _WIDEST_JOINT_SUM
    grads: dict[str, jax.Array] = {}
    for names in [("key", "value")] if joint else [("key",), ("value",)]:
        kernel = backward_kernels.key_kernel(scoring, group, step, inputs, names)
        grads |= pipeline.run(kernel, jobs, inputs, _shapes({n: inputs[n] for n in names}), tiles)
    return grads


def _score_vectors(problem: Problem, operands: Operands, ranges: ranged.Ranges) -> dict[str, Any]:
    words = ranged.key_words(problem, _vector_length(operands.key))
    rows = ranged.describe_rows(problem, operands, ranges)
    return {**rows._asdict(), "key_word": None if words is None else words[None]}


def _matrix(x: jax.Array) -> jax.Array:
    """Padded as copies into wgmma's layout need. They read zeros past the last row."""
    rows = max(round_up(len(x), schedule.ALIGNMENT), TILE)
    return jnp.pad(x, ((0, rows - len(x)), (0, 0), (0, -x.shape[2] % WIDTH_MULTIPLE)))


def _vector_length(x: jax.Array) -> int:
    """Room for whole tiles, and for a step that starts at the last entry."""
    return round_up(len(x), TILE) + TILE


def _vector(x: jax.Array, length: int) -> jax.Array:
    return jnp.pad(x.T, ((0, 0), (0, length - len(x))))


def _present(**arrays: Any) -> dict[str, Any]:
    return {name: x for name, x in arrays.items() if x is not None}


def _shapes(arrays: pipeline.Arrays) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}
