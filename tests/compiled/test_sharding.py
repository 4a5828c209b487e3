"""Kernels on meshes of four TPUs or four GPUs."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AxisType

import jaxaclnn
from benchmarks import moe_transformer as model
from jaxaclnn.dispatch import chips
from tests.compiled import programs
from tests.sharding.meshes import SUMS, communication
from tests.sharding.transformer import SIZES, assert_gathers_only_router_scores

each_chip = pytest.mark.parametrize("chip", ["v5e", "h100"])
on_a_tpu = pytest.mark.parametrize("chip", ["v5e"])
HEADS, COLUMNS = P(None, "model"), P(None, None, "model")


def split(chip, kind, shape, dtype, spec):
    mesh = programs.mesh_of(chip, kind, model=4)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))


def both_passes(attend, x):
    out, pull_back = jax.vjp(lambda x: attend(x, x, x, jnp.array([0, 100, 500]), is_causal=True), x)
    return pull_back(out)


def all_three(x, weights, rhs):
    rows = jnp.ones((256, 256), jnp.int8)
    lhs = jaxaclnn.MXArray(rows.astype(jnp.float8_e4m3fn), jnp.ones((8, 256), jnp.uint8))
    return (
        both_passes(jaxaclnn.varlen_attention, x),
        jaxaclnn.grouped_matmul(rows, weights, [100, 156]),
        jaxaclnn.mx_matmul_add(jnp.ones((256, 1024)), lhs, rhs),
    )


def operands(chip, kind):
    array = functools.partial(split, chip, kind)
    return (
        array((512, 4, 128), jnp.bfloat16, HEADS),
        jaxaclnn.Int4Weights(
            array((2, 256, 512), "i4", COLUMNS), array((2, 1, 4096), "f4", COLUMNS)
        ),
        jaxaclnn.MXArray(
            array((256, 1024), jnp.float8_e4m3fn, HEADS), array((8, 1024), "u1", HEADS)
        ),
    )


@pytest.mark.parametrize(
    ("chip", "kind"),
    [
        ("v5e", AxisType.Explicit),
        ("h100", AxisType.Explicit),
        pytest.param("h100", AxisType.Auto, marks=pytest.mark.sampled),
    ],
)
def test_split_heads_and_columns_keep_the_kernels_and_need_no_communication(chip, kind):
    program = programs.build_traced(chip, jax.jit(all_three).trace(*operands(chip, kind)))
    kernels = {name.split("_")[0] for name in programs.kernels_in(program)}
    assert kernels == {"attention", "grouped", "mx"}
    assert not re.search("all[-_](gather|reduce|to)", program.as_text())


@pytest.mark.parametrize(
    ("chip", "second", "how"),
    [
        ("v5e", "model", "named"),
        ("v5e", "model", "explicit"),
        ("v5e", "expert", "named"),
        ("v5e", "expert", "explicit"),
        pytest.param("h100", "model", "automatic", marks=pytest.mark.sampled),
        ("h100", "model", "explicit"),
        ("h100", "expert", "named"),
        ("h100", "expert", "explicit"),
    ],
)
def test_a_transformer_keeps_its_kernels_and_gathers_no_activation(chip, second, how):
    kind, axes = AxisType.Explicit if how == "explicit" else AxisType.Auto, model.AXES[second]
    mesh = programs.mesh_of(chip, kind, data=2, **{second: 2})
    sizes = model.Sizes(depth=128)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        operators = model.library(axes if how == "named" else None)
        program = programs.build_traced(chip, model.traced(operators, sizes, mesh))
    assert sum(name.startswith("attention") for name in programs.kernels_in(program)) >= 2
    if programs.compiles_for(chip):
        assert_gathers_only_router_scores(program, sizes)
        exchange = {"collective-permute"} if axes.experts else set()
        assert set(communication(program)) - {"all-gather", *SUMS} == exchange


@on_a_tpu
@pytest.mark.parametrize("named", [False, True])
def test_on_a_tpus_automatic_axes_a_transformer_asks_xla_nothing(chip, named):
    operators = model.library(model.AXES["model"] if named else None)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        traced = model.traced(operators, SIZES, programs.mesh_of(chip, data=2, model=2))
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert set(re.findall(r"custom_call @(\w+)", text)) == ({"tpu_custom_call"} if named else set())


@pytest.mark.parametrize(
    ("chip", "how"),
    [("v5e", "explicit"), ("v5e", "named"), ("h100", "explicit"), ("h100", "automatic")],
)
def test_quantized_experts_and_mx_linear_on_split_tokens_keep_their_kernels(chip, how):
    array = functools.partial(
        split, chip, AxisType.Explicit if how == "explicit" else AxisType.Auto
    )
    named = {"tokens": "model"} if how == "named" else None

    def both(x, ids, weights, up, down, matrix):
        out = jaxaclnn.expert_layer(x, ids, weights, (up, up), down, split=named)
        return jax.vjp(functools.partial(jaxaclnn.mx_linear, split=named), x, matrix)[1](out)

    rows = P("model")
    packed = jaxaclnn.Int4Weights(array((4, 512, 64), "i4", P()), array((4, 1, 512), "f4", P()))
    tokens = [array((1024, n), x, rows) for n, x in ((512, "bfloat16"), (2, "i4"), (2, "f4"))]
    matrix = array((512, 512), "f4", P())
    program = programs.build_traced(chip, jax.jit(both).trace(*tokens, packed, packed, matrix))
    fused = {"quantize", "swiglu"} if (chip, how) == ("h100", "explicit") else set()
    assert {x.split("_")[0] for x in programs.kernels_in(program)} == {"grouped", "mx", *fused}
    if programs.compiles_for(chip):
        assert set(communication(program)) <= SUMS


@on_a_tpu
def test_automatic_axes_of_a_tpu_take_xla_and_say_why(chip):
    arrays = operands(chip, AxisType.Auto)
    choices = jaxaclnn.explain(all_three, *arrays)
    assert len(choices) == 3 and all("shard_map" in choice.reason for choice in choices)
    assert not programs.kernels_in(programs.build_traced(chip, jax.jit(all_three).trace(*arrays)))


@each_chip
def test_a_mesh_that_shows_only_after_tracing_takes_xla_too(chip, monkeypatch):
    x = operands(chip, AxisType.Auto)[0]
    kind = chips.Chip(programs.kind_of(chip))
    monkeypatch.setattr(chips, "traced_for", lambda *_: kind)  # as the default device would
    step, unplaced = (
        functools.partial(both_passes, jaxaclnn.varlen_attention),
        jnp.zeros(x.shape, x.dtype),
    )
    jax.clear_caches()
    assert jaxaclnn.explain(step, unplaced)[0].backend.startswith("pallas")
    traced = jax.jit(step, in_shardings=x.sharding).trace(jax.ShapeDtypeStruct(x.shape, x.dtype))
    program = programs.build_traced(chip, traced)
    jax.clear_caches()
    assert not programs.kernels_in(program)


@each_chip
def test_the_ring_has_the_kernels_inside(chip):
    x = split(chip, AxisType.Auto, (8192, 4, 128), jnp.bfloat16, P("model"))
    options = {"dropout_rate": 0.1, "dropout_key": jax.random.key(0), "axis_name": "model"}
    step = functools.partial(both_passes, functools.partial(jaxaclnn.ring_attention, **options))
    ring = jax.shard_map(step, mesh=x.sharding.mesh, in_specs=P("model"), out_specs=P("model"))
    program = programs.build_traced(chip, jax.jit(ring).trace(x))
    assert len(programs.kernels_in(program)) >= 2
    assert re.search("collective[-_]permute", program.as_text()) and not programs.gathers(program)
