"""A MoE transformer's training step on a mesh, against plain JAX on one device."""

import collections
import re

import jax
import pytest

from benchmarks import moe_transformer as model
from tests.sharding import transformer
from tests.sharding.meshes import AUTO, EXPLICIT, communication, grid

pytestmark = [pytest.mark.extended, pytest.mark.costly]


@pytest.mark.parametrize(
    ("second", "how", "dtype"),
    [
        ("model", "explicit", "bfloat16"),
        ("model", "automatic", "float32"),
        ("expert", "explicit", "float32"),
        ("expert", "named", "bfloat16"),
    ],
)
def test_it_equals_plain_jax_and_communicates_as_hand_written_code_does(second, how, dtype):
    mesh = grid(EXPLICIT if how == "explicit" else AUTO, data=2, **{second: 4})
    axes, arrays = model.AXES[second], model.arrays(transformer.SIZES)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        ours, by_hand = (
            model.traced(operators, transformer.SIZES, mesh, dtype).lower().compile()
            for operators in (
                model.library(axes if how == "named" else None),
                model.hand_written(axes, transformer.SIZES),
            )
        )
    got = ours(*jax.device_put(arrays, model.shardings(mesh)))
    transformer.assert_as_plain_jax(got, arrays, dtype)
    transformer.assert_gathers_only_router_scores(ours, transformer.SIZES)
    assert collections.Counter(communication(ours)) <= collections.Counter(communication(by_hand))
    if jax.default_backend() == "cpu":
        targets = " ".join(re.findall(r"custom_call_target=\"jaxaclnn(.*?)\"", ours.as_text()))
        assert "attention" in targets and "grouped_matmul" in targets
