"""The small problems on which the grouped matmul's kernels have their trials."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxaclnn.core.numerics import ceil_div
from jaxaclnn.dispatch.trials.samples import (
    Sampler,
    TileSize,
    filled,
    offsets_from,
    random,
    resized,
    rounding_of,
    shrunk,
    uniform,
)
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Combine, Problem, RowSum
from jaxaclnn.moe.xla.tiles import GroupedMatmulTiles

XLA_TILES = GroupedMatmulTiles((64,), combine_rows=256)
# Few rows have code of their own for each count. One more expert has the rest: several tiles.
_FEW_ROWS = (1, 0, 2, 3, 4, 5, 6, 13)
_EXPERTS = len(_FEW_ROWS) + 1
_PADDING = 5
_SPREADS = {"int4": 4, "int8": 64, "e2m1": 3, "e4m3": 32}  # of the elements that are drawn


def shrunk_depth(weights: Packed, tile: int) -> int:
    """A k of whole scale groups, and of a short last one if there is that."""
    unit = tile if weights.groups == 1 else math.lcm(tile, weights.group_size)
    return shrunk(weights.shape[-2], unit)


def resized_weights(weights: Packed, experts: int, k: int, n: int) -> Packed:
    """With scale groups of the same size."""
    groups = 1 if weights.groups == 1 else ceil_div(k, weights.group_size)
    return dataclasses.replace(
        resized(weights, experts, groups, n),
        elements=resized(
            weights.elements, experts, k, ceil_div(n, 8) if weights.has_nibbles else n
        ),
        factor=resized(weights.factor, experts, 1, n),
    )


def draw_weights(rng: np.random.Generator, weights: Packed) -> Packed:
    """Of about 1 / sqrt(k), as a model's are."""
    size, spread = weights.shape[-2] ** -0.5, _SPREADS[weights.element]
    scale, factor = weights.scale, weights.factor
    if weights.has_integers:
        scale = random(rng, scale, size / spread)
    else:  # some of their types have no sign, or little range
        scale = filled(
            scale, (0.5 + uniform(rng, scale)) * (size / spread if factor is None else 1)
        )
        factor = filled(factor, (0.5 + uniform(rng, factor)) * size / spread)
    elements = random(rng, weights.elements)
    if weights.element == "e4m3":
        elements &= 0xF7  # no NaN, and nothing above 256
    return Packed(weights.element, elements, scale, random(rng, weights.offset, size / 4), factor)


def _shrink(tile: TileSize, problem: Problem) -> tuple[Problem] | None:
    if not problem.rows:
        return None
    weights, m = problem.weights, 2 * tile.rows + sum(_FEW_ROWS) + _PADDING + 2
    k, n = shrunk(problem.x.shape[1], tile.depth), shrunk(problem.columns, tile.columns)
    held = _EXPERTS if problem.first_expert is None else 2 * _EXPERTS
    if isinstance(weights, Packed) and problem.transposed:
        n = shrunk_depth(weights, tile.columns)
        weights = resized_weights(weights, held, n, k)
    elif isinstance(weights, Packed):
        k = shrunk_depth(weights, tile.depth)
        weights = resized_weights(weights, held, k, n)
    else:
        weights = resized(weights, held, *((n, k) if problem.transposed else (k, n)))
    small = dataclasses.replace(
        problem,
        x=resized(problem.x, m, k),
        weights=weights,
        offsets=resized(problem.offsets, _EXPERTS + 1),
        x_scale=resized(problem.x_scale, m),
        combine=problem.combine and _shrink_combine(problem.combine, m),
        bias=resized(problem.bias, _EXPERTS, n),
    )
    return (small,)


def _shrink_combine(combine: Combine, m: int) -> Combine:
    return dataclasses.replace(resized(combine, m), num_rows=m // 3)


def _draw(rng: np.random.Generator, padded: bool, problem: Problem) -> tuple[Problem]:
    m, weights = len(problem.x), problem.weights
    unused = _padding(m, padded)
    if isinstance(weights, Packed):
        weights = draw_weights(rng, weights)
    else:
        weights = random(rng, weights, 1 / 16)
    drawn = dataclasses.replace(
        problem,
        x=random(rng, problem.x, unused=unused),
        weights=weights,
        offsets=offsets_from([*_FEW_ROWS, m - sum(_FEW_ROWS) - unused.sum()]),
        x_scale=_factors(rng, problem.x_scale, unused),
        combine=problem.combine and _draw_combine(rng, problem.combine, unused),
        bias=random(rng, problem.bias, 8),
        first_expert=filled(problem.first_expert, np.int32(_EXPERTS)),
    )
    return (drawn,)


def _padding(m: int, padded: bool) -> np.ndarray:
    return np.arange(m) >= m - _PADDING * padded


def _factors(rng: np.random.Generator, like: Any, unused: np.ndarray) -> Any:
    """None is small enough to hide its row's error."""
    return filled(like, np.where(unused, np.nan, 0.5 + rng.random(len(unused))))


def _draw_combine(rng: np.random.Generator, combine: Combine, unused: np.ndarray) -> Combine:
    """Some rows are dropped, and some tokens get none."""
    index = rng.integers(-3, combine.num_rows + 3, len(unused))
    index[-1] = combine.num_rows - 1
    index = filled(combine.row_index, np.where(unused, -1, index))
    return Combine(index, _factors(rng, combine.weights, unused), combine.num_rows)


def _rounding(problem: Problem) -> float:
    weights: Any = problem.weights
    allowed = [problem.rounded_to, weights.dtype if problem.rounds_x else None]
    if isinstance(weights, Packed) and problem.x.dtype == jnp.bfloat16:
        allowed.append(jnp.bfloat16)
    return max((rounding_of(dtype) for dtype in allowed if dtype is not None), default=0)


def _shrink_gradient(tile: TileSize, problem: Problem, d_rows: Any) -> tuple[Any, ...] | None:
    call = _shrink(tile, problem)
    return call and (*call, resized(d_rows, len(call[0].x), call[0].columns))


def _draw_gradient(
    rng: np.random.Generator, padded: bool, problem: Problem, d_rows: Any
) -> tuple[Any, ...]:
    return *_draw(rng, padded, problem), random(rng, d_rows, unused=_padding(len(d_rows), padded))


def _shrink_sum(tile: TileSize, call: RowSum) -> tuple[RowSum]:
    m, n = 2 * tile.rows + _PADDING, shrunk(call.rows.shape[1], tile.columns)
    return (RowSum(resized(call.rows, m, n), _shrink_combine(call.combine, m)),)


def _draw_sum(rng: np.random.Generator, padded: bool, call: RowSum) -> tuple[RowSum]:
    unused = _padding(len(call.rows), padded)
    rows = random(rng, call.rows, unused=unused)
    return (RowSum(rows, _draw_combine(rng, call.combine, unused)),)


FORWARD = Sampler(_shrink, _draw, XLA_TILES, _rounding)
WEIGHT_GRADIENT = Sampler(
    _shrink_gradient,
    _draw_gradient,
    XLA_TILES,
    lambda problem, _: rounding_of(problem.weights.dtype),
    times=3,
)
ROW_SUMS = Sampler(_shrink_sum, _draw_sum, XLA_TILES, lambda call: rounding_of(call.rows.dtype))
