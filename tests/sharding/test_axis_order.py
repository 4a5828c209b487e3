"""Whatever sends rows by `ppermute`, over two axes of a mesh."""

import jax
import numpy as np
import pytest
from jax import P

from jaxaclnn import attention_to_ffn, expert_layer, ring_attention, varlen_attention
from tests.sharding.meshes import grid, place
from tests.support import assert_close, mesh, refused


def ring(x, axes):
    return ring_attention(x, x, x, [0, 16], is_causal=True, axis_name=axes)


def exchange(x, axes):
    return attention_to_ffn(x[:, 0], np.zeros((4, 1), "i4"), axis_name=axes, num_experts=4)


def over(axes, function, x):
    specs = {"in_specs": P(axes), "out_specs": P(axes)}
    return jax.jit(jax.shard_map(lambda x: function(x, axes), mesh=mesh(a=2, b=2), **specs))(x)


def test_axes_in_the_meshs_order_give_one_devices_result(rng):
    x = rng.standard_normal((16, 1, 8), "f4")
    assert_close(over(("a", "b"), ring, x), varlen_attention(x, x, x, [0, 16], is_causal=True))


@pytest.mark.parametrize("function", [ring, exchange])
def test_another_order_is_refused(function):
    with refused("axis_name"):
        over(("b", "a"), function, np.ones((16, 1, 8), "f4"))


def test_so_is_an_expert_layer_that_is_split_in_another_order():
    rows = np.ones((4, 8), "f4"), np.zeros((4, 1), "i4"), np.ones((4, 1), "f4")
    arrays = *rows, np.ones((4, 8, 16), "f4"), np.ones((4, 8, 8), "f4")
    with pytest.raises(ValueError, match="the axes in the mesh's order"):
        jax.jit(expert_layer)(*place(grid(a=2, b=2), arrays, P(("b", "a"))))
