"""The disaggregated layer through the TPU's compiler, with the W4A8 kernel inside."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import P

from benchmarks import compilers
from jaxaclnn import Int4Weights, disaggregated_expert_layer

RANKS, TOKENS, TOP, WIDTH, INNER = 4, 128, 8, 2048, 1024


def compiled_layer(chip, attention=2, held=32, shared=0, **options):
    mesh = jax.sharding.Mesh(compilers.devices(chip)[:RANKS], ("ranks",))

    def on_each_rank(dtype, rows, *rest):
        sharding = jax.NamedSharding(mesh, P("ranks"))
        return jax.ShapeDtypeStruct((RANKS * rows, *rest), dtype, sharding=sharding)

    def experts(count):
        return tuple(
            Int4Weights(on_each_rank("i4", count, k, n // 8), on_each_rank("f4", count, 1, n))
            for k, n in ((WIDTH, 2 * INNER), (INNER, WIDTH))
        )

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("ranks"), out_specs=P("ranks"))
    def layer(shared_experts, *arrays):
        split = {"num_experts": held * (RANKS - attention), "num_attention_ranks": attention}
        return disaggregated_expert_layer(
            *arrays, axis_name="ranks", shared_experts=shared_experts, **split, **options
        )

    choices = (on_each_rank(dtype, TOKENS, TOP) for dtype in ("i4", "f4"))
    arrays = on_each_rank(jnp.bfloat16, TOKENS, WIDTH), *choices, *experts(held)
    compiled = layer.lower(experts(shared) if shared else None, *arrays).compile()
    assert compilers.kernels_in(compiled) == {"grouped_matmul"}
    return compiled


@pytest.mark.parametrize(
    "chip", [pytest.param("v5e", marks=pytest.mark.sampled), "v5p", "v6e", "7x"]
)
def test_tokens_travel_as_int8_by_permutes_and_no_weights_are_copied(chip):
    held = 128  # so that a copy of either matrix would outweigh all the rows
    compiled = compiled_layer(chip, held=held)
    program = compiled.as_text()
    assert re.search(rf"s8\[[\d,]+,{WIDTH}\].* collective-permute-start\(", program)
    assert not re.search(r" all-(gather|to-all)(-start)?\(", program)
    assert compiled.memory_analysis().temp_size_in_bytes < held * WIDTH * INNER // 2


def test_shared_experts_and_two_hops():
    compiled_layer("v5e", attention=1, shared=1, hops=2)


def test_the_compiler_runs_one_micro_batchs_experts_while_anothers_rows_travel():
    entry = compiled_layer("v5e", micro_batches=2).as_text().split("\nENTRY ")[1]
    travelling, beside_experts = 0, []
    for line in entry.splitlines():  # in the order that they run
        if re.search(rf"\[[\d,]+,{WIDTH}\]", line):
            travelling += " collective-permute-start(" in line
            travelling -= " collective-permute-done(" in line
        if " conditional(" in line:
            beside_experts.append(travelling)
    assert len(beside_experts) == 2 and any(beside_experts)
