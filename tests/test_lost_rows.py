"""`checkify` reports each row that a bad size, id or index loses, and no padding."""

import jax
import numpy as np
import pytest
from jax import P
from jax.experimental import checkify

import jaxaclnn
from tests.support import mesh

X, W, UP = np.ones((4, 2), "f4"), np.ones((2, 2, 2), "f4"), np.ones((2, 2, 4), "f4")
WEIGHTS = np.ones((4, 1), "f4")


def combine(sizes, index):
    return jaxaclnn.grouped_matmul_finalize_routing(X, W, sizes, index, num_rows=2)


def layer(ids, x=X, up=UP, down=W):
    return jaxaclnn.expert_layer(x, ids[:, None], WEIGHTS, up, down)


def with_split_experts(ids):
    experts = jax.NamedSharding(jax.make_mesh((2,), ("experts",)), P("experts"))
    return layer(ids, X, *jax.device_put((UP, W), experts))


def disaggregated(ids):
    """The second half of `ids` is on the FFN rank, which ignores it."""

    @jax.shard_map(mesh=mesh(ranks=2), in_specs=P("ranks"), out_specs=P("ranks"))
    def on_rank(x, ids, weights):
        options = {"axis_name": "ranks", "num_experts": 2, "num_attention_ranks": 1}
        return jaxaclnn.disaggregated_expert_layer(x, ids, weights, UP, W, **options)

    return on_rank(X, ids[:, None], WEIGHTS)


IDS = "expert_ids", [0, 1, -1, -7], [0, 5, 1, 1]
CASES = {
    "sizes": (lambda x: jaxaclnn.grouped_matmul(X, W, x), "group_sizes", [-1, 4], [3, 2]),
    "huge_sizes": (lambda x: combine(x, [0] * 4), "group_sizes", [1, 3], [2**31 - 1] * 2),
    "combine": (lambda x: combine([1, 2], x), "row_index", [0, -5, 1, 7], [0, 7, 1, 1]),
    "gather": (lambda x: jaxaclnn.gather_rows(X, x), "row_index", [3, -1], [4, 0]),
    "route": (lambda x: jaxaclnn.route(x[:, None], num_experts=2), *IDS),
    "layer": (layer, *IDS),
    "split_experts": (with_split_experts, *IDS),
    "disaggregated": (disaggregated, "expert_ids", [0, -1, 9, 9], [0, 2, 1, 1]),
}


@pytest.mark.parametrize("case", CASES)
def test_checkify_tells_a_lost_row_from_padding(case):
    function, name, good, bad = CASES[case]
    checked = jax.jit(checkify.checkify(function))
    none, error = (jax.device_get(checked(np.int32(x))[0]).get() for x in (good, bad))
    assert none is None and f"{name}: expected" in error
