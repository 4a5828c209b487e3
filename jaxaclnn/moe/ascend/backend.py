"""Which calls CANN's grouped matmul takes."""

import jax.numpy as jnp

from jaxaclnn.ascend import plugin
from jaxaclnn.ascend.limits import outside
from jaxaclnn.dispatch import Backend, TileSize
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.moe.ascend import passes
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import FORWARD_FIELDS, Forward, Problem
from jaxaclnn.vendor import limits

_PAGE_K, _PAGE_N = 2048, 7168


def _refusal(chip: Chip, problem: Problem) -> str | None:
    """What CANN's own checks reject."""
    weights = problem.weights
    if not isinstance(weights, Packed) or weights.element != "int4":
        return "CANN's operator takes int4 weights only"
    if problem.x.dtype != jnp.int8:
        return f"CANN's operator takes int8 activations only, not {problem.x.dtype}"
    if weights.offset is not None:
        return "CANN's operator takes no weight offset"
    _, k, n = weights.shape
    if k % 64 or not 128 < k <= 18432:
        return f"CANN's operator takes k from 192 to 18432 in steps of 64, not {k}"
    if n % 8 or n <= 64:
        return f"CANN's operator takes n from 72 in steps of 8, not {n}"
    return _outside_the_page(problem, _PAGE_K, _PAGE_N)


def _default_refusal(chip: Chip, problem: Problem) -> str | None:
    """Unasked, only the one k and n that CANN documents go to it."""
    documented = _outside_the_page(problem, *problem.weights.shape[1:])
    return documented or plugin.refusal(plugin.GROUPED_MATMUL)


def _outside_the_page(problem: Problem, k: int, n: int) -> str | None:
    assert isinstance(problem.weights, Packed)
    m, groups = len(problem.x), problem.weights.groups
    return outside(limits.grouped_matmul, m, (problem.experts, k, n), groups, 0, m)


FORWARD = Backend[Forward](
    "ascend",
    lambda: passes.forward,
    FORWARD_FIELDS,
    plugin.HARDWARE,
    refusal=_refusal,
    default_refusal=_default_refusal,
    tile_size=lambda _: TileSize(16, _PAGE_N, _PAGE_K),  # so that a sample keeps those sizes
    rounding=1e-3,  # CANN's partial products are float16
)
