"""From top-k choices to sorted rows."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxaclnn import gather_rows, route
from tests.support import assert_close, refused


@given(arrays(np.int64, (9, 3), elements=st.integers(-2, 5)))
def test_rows_are_sorted_by_expert_and_then_token(ids):
    weights = np.arange(1, 28, dtype="f4").reshape(9, 3)
    choices = sorted((e, t, weights[t, c]) for (t, c), e in np.ndenumerate(ids) if 0 <= e < 4)
    padding = 27 - len(choices)
    routing = route(ids, weights, num_experts=4)
    assert routing.group_sizes.tolist() == [(ids == e).sum() for e in range(4)]
    assert routing.row_index.tolist() == [t for _, t, _ in choices] + [-1] * padding
    assert routing.routing_weights.tolist() == [w for *_, w in choices] + [0] * padding


def test_the_weights_keep_their_gradient():
    def total(weights):
        return route([[1, 0], [-1, 0]], weights, num_experts=2).routing_weights @ jnp.arange(1.0, 5)

    assert_close(jax.grad(total)(np.ones((2, 2), "f4")), [[3, 1], [0, 2]])


def test_gathering_sums_gradients_and_ignores_padding(rng):
    x, d_rows = rng.random((3, 2, 2), "f4"), rng.random((5, 2, 2), "f4")
    d_rows[[1, 4]] = np.nan
    rows, pull_back = jax.vjp(lambda x: gather_rows(x, [2, -1, 0, 2, 3]), x)
    assert_close(rows, [x[2], 0 * x[0], x[0], x[2], 0 * x[0]])
    assert_close(pull_back(d_rows)[0], [d_rows[2], 0 * x[0], d_rows[0] + d_rows[3]])


def test_refusals():
    with refused("expert_ids"):
        route([0, 1], num_experts=2)
    with refused("routing_weights"):
        route([[0, 1]], [[1.0]], num_experts=2)
    with refused("num_experts"):
        route([[0, 1]], num_experts=0)
    with refused("x"):
        gather_rows(np.int64([2**32]), [0])
    with refused("row_index"):
        gather_rows(np.ones(2), [[0]])
