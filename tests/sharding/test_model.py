"""A MoE transformer's training step on a mesh, against plain JAX on one device."""

import collections
import re

import jax
import pytest

from benchmarks import moe_transformer as model
from jaxaclnn.core import compat
from tests.sharding import transformer
from tests.sharding.meshes import AUTO, EXPLICIT, communication, grid

pytestmark = pytest.mark.extended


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


@pytest.mark.skipif(not compat.HAS_KERNELS, reason="this jax has no TPU kernels")
@pytest.mark.parametrize("named", [False, True])
def test_on_a_tpus_automatic_axes_it_asks_xla_nothing_and_a_name_keeps_the_kernels(named):
    """Lowered only; tests/compiled hands it to the TPU's compiler."""
    chip = jax.sharding.AbstractDevice("TPU v5 lite", 1, "tpu")
    mesh = jax.sharding.AbstractMesh((2, 2), ("data", "model"), (AUTO, AUTO), abstract_device=chip)
    operators = model.library(model.AXES["model"] if named else None)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        traced = model.traced(operators, transformer.SIZES, mesh)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert set(re.findall(r"custom_call @(\w+)", text)) == ({"tpu_custom_call"} if named else set())
