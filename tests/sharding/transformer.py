"""What is asked of the MoE transformer of the manual and of the benchmarks."""

import math
import re

import jax
import numpy as np

from benchmarks import moe_transformer as model
from tests.support import assert_trees_close, f64

SIZES = model.Sizes(length=32, width=32, depth=16, inner=64, vocabulary=64)


def assert_as_plain_jax(got, arrays, dtype):
    """Holds the loss and gradients `got` to those of the plain model on one device."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exact, plain = (jax.jit(model.step(model.PLAIN, x))(*arrays) for x in ("float32", dtype))
    if dtype == "float32":
        return assert_trees_close(got, exact)
    # By norms, since a rounding can send a token to another expert.
    for ours, theirs, want in zip(*map(jax.tree.leaves, (got, plain, exact)), strict=True):
        error, usual, size = (np.linalg.norm(f64(x) - f64(want)) for x in (ours, theirs, 0))
        assert error <= max(3 * usual, 2**-9 * size) < size / 2
    return None


def assert_gathers_only_router_scores(compiled, sizes):
    """`lax.top_k` gathers those, once going forward and once under remat."""
    results = re.findall(r"= (.*?) all-gather(?:-start)?\(", compiled.as_text())
    assert len(results) <= 2
    for shape in re.findall(r"\[([\d,]+)\]", " ".join(results)):
        assert math.prod(map(int, shape.split(","))) <= sizes.batch * sizes.length * sizes.experts
