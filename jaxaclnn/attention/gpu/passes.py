"""What XLA does before and after a GPU's kernels."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxaclnn.attention.formula import softmax
from jaxaclnn.attention.formula.ranges import key_ranges, transposed
from jaxaclnn.attention.formula.scores import LOG2_E, Scoring
from jaxaclnn.attention.gpu.jobs import LARGEST_TILE, SUSPECT, Arrays, Side
from jaxaclnn.attention.kernels import gains, guards, top_scores
from jaxaclnn.attention.kernels.vectors import describe_rows, key_words
from jaxaclnn.attention.problem import Operands, Problem, Ranges, Result, result_type
from jaxaclnn.core.numerics import round_up

# Wider sums of 64 keys' and values' gradients leave no registers for the weights.
WIDEST_JOINT_SUM = 320
# Below this, rounding the log-sum-exp costs a weight much less than narrowing it to 16 bits does.
_LARGE_LOGIT = 512.0


class Kernels(Protocol):
    """A family's three. Each gives arrays of the shapes in `outputs`."""

    def sums_jointly(self, depth: int, width: int) -> bool:
        """Whether one kernel has the registers for the keys' and the values' gradients."""

    def matrix(self, x: jax.Array) -> jax.Array:
        """Padded as they need it."""

    def forward(self, rows: Side, inputs: Arrays, outputs: Arrays) -> Arrays: ...

    def query_gradient(self, rows: Side, inputs: Arrays, outputs: Arrays) -> Arrays: ...

    def key_gradients(self, keys: Side, inputs: Arrays, outputs: Arrays) -> Arrays: ...


# From the tiles, the scoring, the query's heads, and how many of those share a key head.
Family = Callable[[Any, Scoring, int, int], Kernels]


def scoring_of(problem: Problem, operands: Operands, tiles: Any) -> Scoring:
    return Scoring.of(problem, operands, coarse_tanh=True, keeps_zero=not tiles.interpret)


def forward(family: Family, problem: Problem, operands: Operands, tiles: Any) -> Result:
    query, key, value = operands[:3]
    (total, heads, _), width, length = query.shape, value.shape[2], _vector_length(query)
    scoring = scoring_of(problem, operands, tiles)
    kernels = family(tiles, scoring, heads, heads // key.shape[1])
    ranges = key_ranges(problem, length)
    inputs = _present(
        query=kernels.matrix(query),
        key=kernels.matrix(key),
        value=kernels.matrix(value),
        spoiled=jnp.where(guards.sees_bad_key(operands, ranges).T, jnp.nan, jnp.float32(0)),
        # The mask selects, so only the values ever meet a zero weight.
        **_suspect(guards.bad_keys(operands).any(1), "value"),
        sink=softmax.sinks_of_rows(problem, operands, length),
        **_score_vectors(problem, operands, ranges),
    )
    statistic = jax.ShapeDtypeStruct((heads, length), jnp.float32)
    shape = *inputs["query"].shape[:2], inputs["value"].shape[2]
    out = jax.ShapeDtypeStruct(shape, result_type(problem, operands))
    outputs = {"out": out, "top": statistic, "row_sum": statistic}
    results = kernels.forward(Side(total, ranges), inputs, outputs)
    statistics = (results[name].T[:total] for name in ("top", "row_sum"))
    return top_scores.result(scoring, results["out"][:total, :, :width], *statistics)


def backward(
    family: Family,
    problem: Problem,
    operands: Operands,
    result: Result,
    d_out: jax.Array,
    d_lse: jax.Array,
    wanted: Collection[str],
    tiles: Any,
) -> Operands:
    query, key, value = operands[:3]
    ranges = key_ranges(problem, _vector_length(query))
    row_ranges = transposed(ranges, _vector_length(key))
    terms = guards.row_terms(result, d_out, d_lse)
    scoring, delta = scoring_of(problem, operands, tiles), terms.delta
    kernels = family(tiles, scoring, query.shape[1], query.shape[1] // key.shape[1])
    base, lse = _base_and_lse(scoring, result, terms)
    by_row = by_key = None
    if d_out.dtype == jnp.float16:
        row_gain, key_gain = gains.for_float16(problem, value, d_out, delta)
        d_out = (d_out.astype(jnp.float32) * row_gain[..., None]).astype(d_out.dtype)
        delta *= row_gain
        by_row, by_key = _vector(row_gain, 1), _vector(key_gain, 1)
    matrices = {"query": query, "key": key, "value": value, "d_out": d_out}
    suspect_rows, suspect_keys = guards.suspects(problem, operands, terms.bad, ranges, row_ranges)
    inputs = _present(
        **{name: kernels.matrix(x) for name, x in matrices.items()},
        **_suspect(suspect_rows, "query", "d_out"),
        **_suspect(suspect_keys, "key", "value"),
        base=_vector(base),
        lse=_vector(lse),
        offset=_vector(delta * -problem.keep_probability),
        **_score_vectors(problem, operands, ranges),
    )
    based = (base != 0).any(1, keepdims=True)
    rows = Side(len(query), ranges, based[:, 0])
    keys = Side(len(key), row_ranges, guards.any_within(based, row_ranges)[:, 0])
    dtype = result_type(problem, operands)
    outputs = _gradients_of(["query"], inputs, dtype)
    if "slopes" in wanted:
        outputs["slopes"] = jax.ShapeDtypeStruct(inputs["lse"].shape, jnp.float32)
    grads = dict(kernels.query_gradient(rows, _present(**inputs, gain=by_row), outputs))
    inputs |= _present(start=row_ranges.start[None], stop=row_ranges.stop[None], gain=by_key)
    joint = kernels.sums_jointly(inputs["key"].shape[2], inputs["value"].shape[2])
    for names in [("key", "value")] if joint else [("key",), ("value",)]:
        grads |= kernels.key_gradients(keys, inputs, _gradients_of(names, inputs, dtype))
    trimmed = Operands(*(grads[n][: len(x), :, : x.shape[2]] for n, x in [*matrices.items()][:3]))
    if "slopes" not in wanted:
        return trimmed
    shares = grads["slopes"].T[: len(query)]
    d_slopes = guards.finish_slope_gradient(problem, operands, shares, terms.bad, ranges)
    return trimmed._replace(slopes=d_slopes)


def _base_and_lse(
    scoring: Scoring, result: Result, terms: guards.RowTerms
) -> tuple[jax.Array, jax.Array]:
    """Each row's top score if that is large, and the rest of its log-sum-exp, in bits."""
    top, row_sum = top_scores.of(scoring, result)
    is_large = ~terms.idle & (jnp.abs(result.row_max) >= _LARGE_LOGIT)
    rest = (jnp.where(is_large, 0, result.row_max) + jnp.log(row_sum)) * LOG2_E
    # NaN here becomes the weights of just the pairs that a bad row sees.
    lse = jnp.where(terms.bad, jnp.nan, jnp.where(terms.idle, jnp.inf, rest))
    return jnp.where(is_large, top, 0), lse


def _score_vectors(problem: Problem, operands: Operands, ranges: Ranges) -> dict[str, Any]:
    words = key_words(problem, _vector_length(operands.key))
    rows = describe_rows(problem, operands, ranges)
    return {**rows._asdict(), "key_word": None if words is None else words[None]}


def _suspect(entries: jax.Array, *matrices: str) -> dict[str, jax.Array]:
    """For each of the `matrices`, whether each tile holds one of these `entries`."""
    padded = jnp.pad(entries, (0, _vector_length(entries) - len(entries)))
    tiles = padded.reshape(-1, LARGEST_TILE).any(1)
    return dict.fromkeys((SUSPECT + name for name in matrices), tiles.astype(jnp.int32))


def _vector_length(x: jax.Array) -> int:
    """Room for whole tiles, and for a step that starts at the last entry."""
    return round_up(len(x), LARGEST_TILE) + LARGEST_TILE


def _vector(x: jax.Array, fill: float = 0) -> jax.Array:
    return jnp.pad(x.T, ((0, 0), (0, _vector_length(x) - len(x))), constant_values=fill)


def _present(**arrays: Any) -> dict[str, Any]:
    return {name: x for name, x in arrays.items() if x is not None}


def _gradients_of(names: Collection[str], inputs: Arrays, dtype: DTypeLike) -> dict[str, Any]:
    return {name: jax.ShapeDtypeStruct(inputs[name].shape, dtype) for name in names}
