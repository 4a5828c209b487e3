"""The small problems on which the MX matmul's kernels have their trials."""

import numpy as np

from jaxaclnn.core.numerics import ceil_div
from jaxaclnn.dispatch.trials.samples import Sampler, TileSize, filled, random, resized, shrunk
from jaxaclnn.mx.format import BIAS, BLOCK, NAN_CODE, MXArray
from jaxaclnn.mx.problem import Problem


def _shrink(tile: TileSize, problem: Problem) -> tuple[Problem]:
    acc, lhs, rhs = problem
    k = 2 * tile.depth + (BLOCK + 13 if lhs.shape[0] % tile.depth else 0)
    m, n = shrunk(lhs.shape[1], tile.rows), shrunk(rhs.shape[1], tile.columns)

    def operand(x: MXArray, width: int) -> MXArray:
        return MXArray(resized(x.elements, k, width), resized(x.scales, ceil_div(k, BLOCK), width))

    return (Problem(resized(acc, m, n), operand(lhs, m), operand(rhs, n)),)


def _draw(rng: np.random.Generator, padded: bool, problem: Problem) -> tuple[Problem]:
    """There is no padding but blocks of zeros. With them come an extreme block, and NaN."""

    def operand(x: MXArray, extreme: int) -> MXArray:
        elements = random(rng, x.elements)
        codes = filled(x.scales, rng.integers(BIAS - 3, BIAS + 2, x.scales.shape))
        if padded:
            elements[BLOCK : 2 * BLOCK], codes[1], codes[2] = 0, 0, extreme
            codes[0, 1:2] = NAN_CODE
        return MXArray(elements, codes)

    # The product of the two extremes is an ordinary number.
    lhs, rhs = operand(problem.lhs, 2), operand(problem.rhs, 2 * BIAS - 2)
    return (Problem(random(rng, problem.acc, 8), lhs, rhs),)


FORWARD = Sampler(_shrink, _draw)
