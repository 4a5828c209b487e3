"""The routing and packing helpers on sharded arguments."""

import functools

import jax
import numpy as np
import pytest
from jax import P

import jaxaclnn
from tests.sharding.meshes import collectives, each_kind, grid, place
from tests.support import assert_trees_close, stack

pytestmark = pytest.mark.extended

LENGTHS, OFFSETS = np.int32([2, 0, 3, 1]), np.int32([0, 2, 2, 5])
TOKENS = np.arange(64, dtype="f4").reshape(8, 8)
ROWS, BOTH = P("data"), P("data", "model")
IDS = np.int32([[2, 0], [0, -1], [1, 2], [2, 1]])
CALLS = {  # each function's arrays, their specs, and its static arguments
    "lengths_to_offsets": ([LENGTHS], ROWS, {}),
    "offsets_to_lengths": ([OFFSETS], ROWS, {}),
    "offsets_to_segment_ids": ([OFFSETS], ROWS, {"num_tokens": 6}),
    "offsets_to_positions": ([OFFSETS], ROWS, {"num_tokens": 6}),
    "segment_ids_to_offsets": ([np.int32([0, 0, 2, -1])], ROWS, {"num_sequences": 3}),
    "positions_to_offsets": ([np.int32([0, 1, 0, -1])], ROWS, {"num_sequences": 3}),
    "pack": ([TOKENS.reshape(4, 4, 4), LENGTHS], [P("data", None, "model"), ROWS], {}),
    "unpack": ([TOKENS, OFFSETS], [BOTH, ROWS], {"max_length": 3}),
    "choose_experts": ([TOKENS % 5], BOTH, {"k": 3, "groups": 4, "top_groups": 2}),
    "route": ([IDS, TOKENS[:4, :2]], ROWS, {"num_experts": 3}),
    "gather_rows": ([TOKENS, np.int32([7, 0, 7, -1])], [BOTH, ROWS], {}),
    "combine_slots": ([TOKENS.reshape(4, 2, 8), IDS >= 0], [P("data", None, "model"), ROWS], {}),
    "quantize_int8": ([TOKENS], BOTH, {}),
}


@each_kind
@pytest.mark.parametrize("name", CALLS)
def test_it_takes_sharded_arguments(kind, name):
    arrays, specs, static = CALLS[name]
    function = functools.partial(getattr(jaxaclnn, name), **static)
    placed, want = place(grid(kind), arrays, specs), function(*arrays)
    assert_trees_close(jax.jit(function)(*placed), want)
    assert_trees_close(function(*placed), want)
    with jax.set_mesh(grid(kind)):
        assert_trees_close(function(*placed), want)


@pytest.mark.parametrize("name", CALLS)
def test_vmap_keeps_each_example_on_its_device(name):
    arrays, _, static = CALLS[name]
    function = jax.vmap(functools.partial(getattr(jaxaclnn, name), **static))
    examples = stack([arrays] * 2)
    with jax.set_mesh(grid()):
        got, kinds = collectives(function, *place(grid(), examples, ROWS))
    assert_trees_close(got, function(*examples))
    assert not kinds


@pytest.mark.parametrize("name", ["pack", "unpack", "gather_rows"])
def test_moved_rows_have_gradients(name):
    arrays, specs, static = CALLS[name]

    @jax.jit
    @jax.grad
    def gradient(x, index):
        return (jax.tree.leaves(getattr(jaxaclnn, name)(x, index, **static))[0] ** 2).sum()

    assert_trees_close(gradient(*place(grid(), arrays, specs)), gradient(*arrays))
