"""The guards that keep NaN in its place for the kernels."""

import jax.numpy as jnp
import numpy as np

from jaxaclnn.attention.formula.ranges import key_ranges, transposed
from jaxaclnn.attention.kernels import guards
from jaxaclnn.attention.problem import Band, Operands, Problem


def test_a_bad_key_or_cotangent_reaches_exactly_the_pairs_that_it_is_in():
    cu = jnp.array([0, 2, 6])
    problem, x = Problem(cu, cu, 1.0, Band(1, 0)), jnp.ones((7, 2, 1))
    ranges, key = key_ranges(problem, 7), x[:, :1]
    operands = Operands(x, key.at[1].set(jnp.inf), key.at[3].set(jnp.nan))
    spoiled = guards.sees_bad_key(operands, ranges)
    assert np.argwhere(spoiled.all(1)).ravel().tolist() == [1, 3, 4] and spoiled.sum() == 6

    bad = jnp.zeros((7, 2), bool).at[jnp.array([2, 5, 6]), 1].set(True)
    grads = Operands(x, key, key)
    grads = guards.finish_gradients(problem, operands, grads, bad, ranges, transposed(ranges, 7))
    assert [np.argwhere(np.isnan(x))[:, 0].tolist() for x in grads[:3]] == [
        [2, 5],
        *[[2, 4, 5]] * 2,
    ]
