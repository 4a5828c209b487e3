"""Gradients summed over micro-batches."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxaclnn import models
from jaxaclnn.demo import batches, tiny, train

pytestmark = pytest.mark.extended


def test_the_mxfp8_sum_is_near_the_float32_gradient_of_one_large_batch(rng):
    # With every expert chosen, rounding cannot change the routing.
    small = {"windows": (0,), "hidden_size": 32, "experts": 2}
    params = tiny.model(dataclasses.replace(tiny.CONFIG, **small))
    sequences = [rng.integers(0, 256, n).tolist() for n in (7, 9, 4, 12)]
    halves = batches.stack([batches.pack(sequences[i : i + 2], 16, 2) for i in (0, 2)])
    loss, got = jax.jit(train.gradients)(params, halves)

    def mean_loss(params):
        return -models.log_probs(params, *batches.pack(sequences, 32, 4)).sum() / 28

    exact_loss, want = jax.jit(jax.value_and_grad(mean_loss))(params)
    assert abs(loss - exact_loss) < 0.05
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert 0 < np.linalg.norm(a - b) < 0.2 * np.linalg.norm(b)
