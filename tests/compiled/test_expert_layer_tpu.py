"""The expert layers for a TPU, with the grouped matmul's kernels inside."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax import ShapeDtypeStruct as Shape

from benchmarks import compilers
from jaxaclnn import Int4Weights, disaggregated_expert_layer, expert_layer
from tests.compiled import programs

RANKS, TOKENS, TOP, WIDTH, INNER = 4, 128, 8, 2048, 1024


def disaggregated_layer(chip, attention=2, held=32, shared=0, **options):
    mesh = programs.mesh_of(chip, ranks=RANKS)

    def on_each_rank(dtype, rows, *rest):
        sharding = jax.NamedSharding(mesh, P("ranks"))
        return Shape((RANKS * rows, *rest), dtype, sharding=sharding)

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
    program = programs.build_traced(chip, layer.trace(experts(shared) if shared else None, *arrays))
    assert programs.kernels_in(program) == {"grouped_matmul"}
    return program


@pytest.mark.parametrize("chip", compilers.TPUS)
def test_training_bfloat16_experts(chip):
    def total(x, ids, *rest):
        return expert_layer(x, ids, *rest, implementation="pallas_tpu").sum()

    sizes = (8192, WIDTH), (64, WIDTH, 2 * INNER), (64, INNER, WIDTH)
    x, up, down = (Shape(size, jnp.bfloat16) for size in sizes)
    arrays = x, Shape((8192, TOP), "i4"), Shape((8192, TOP), "f4"), up, down
    program = programs.build_for(chip, jax.value_and_grad(total, (0, 2, 3, 4)), *arrays)
    assert programs.kernels_in(program) == {"grouped_matmul", "grouped_matmul_weight_gradient"}
    if not programs.compiles_for(chip):
        assert program.as_text().count('name = "jaxaclnn_grouped_matmul_weight_gradient"') == 2
        assert program.as_text().count('name = "jaxaclnn_grouped_matmul"') >= 4


@programs.needs_libtpu
@pytest.mark.parametrize("chip", compilers.TPUS)
def test_tokens_travel_as_int8_by_permutes_and_no_weights_are_copied(chip):
    held = 128  # so that a copy of either matrix would outweigh all the rows
    compiled = disaggregated_layer(chip, held=held)
    program = compiled.as_text()
    assert re.search(rf"s8\[[\d,]+,{WIDTH}\].* collective-permute-start\(", program)
    assert not re.search(r" all-(gather|to-all)(-start)?\(", program)
    assert compiled.memory_analysis().temp_size_in_bytes < held * WIDTH * INNER // 2


def test_shared_experts_and_two_hops():
    disaggregated_layer("v5e", attention=1, shared=1, hops=2)


@programs.needs_libtpu
def test_the_compiler_runs_one_micro_batchs_experts_while_anothers_rows_travel():
    entry = disaggregated_layer("v5e", micro_batches=2).as_text().split("\nENTRY ")[1]
    travelling, beside_experts = 0, []
    for line in entry.splitlines():  # in the order that they run
        if re.search(rf"\[[\d,]+,{WIDTH}\]", line):
            travelling += " collective-permute-start(" in line
            travelling -= " collective-permute-done(" in line
        if " conditional(" in line:
            beside_experts.append(travelling)
    assert len(beside_experts) == 2 and any(beside_experts)
