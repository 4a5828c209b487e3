"""Kernels on meshes of four TPUs or four GPUs."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AxisType

import jaxaclnn
from benchmarks import compilers

each_chip = pytest.mark.parametrize(
    "chip", [pytest.param("v5e", marks=pytest.mark.sampled), "h100"]
)
HEADS, COLUMNS = P(None, "model"), P(None, None, "model")


def split(chip, kind, shape, dtype, spec):
    mesh = jax.sharding.Mesh(compilers.devices(chip)[:4], ("model",), axis_types=(kind,))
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


@each_chip
def test_explicit_axes_keep_the_kernels_and_need_no_communication(chip):
    compiled = jax.jit(all_three).lower(*operands(chip, AxisType.Explicit)).compile()
    kernels = {name.split("_")[0] for name in compilers.kernels_in(compiled)}
    assert kernels == {"attention", "grouped", "mx"}
    assert not any(
        word in compiled.as_text() for word in ("all-gather", "all-reduce", "all-to-all")
    )


@each_chip
def test_automatic_axes_take_xla_and_say_why(chip):
    arrays = operands(chip, AxisType.Auto)
    choices = jaxaclnn.explain(all_three, *arrays)
    assert len(choices) == 3 and all("shard_map" in choice.reason for choice in choices)
    assert not compilers.kernels_in(jax.jit(all_three).lower(*arrays).compile())


@each_chip
def test_a_mesh_that_shows_only_after_tracing_takes_xla_too(chip, monkeypatch):
    x = operands(chip, AxisType.Auto)[0]
    kind = jaxaclnn.chips.Chip(compilers.devices(chip)[0].device_kind)
    monkeypatch.setattr(
        jaxaclnn.chips, "traced_for", lambda *_: kind
    )  # as the default device would
    step, unplaced = (
        functools.partial(both_passes, jaxaclnn.varlen_attention),
        jnp.zeros(x.shape, x.dtype),
    )
    jax.clear_caches()
    assert jaxaclnn.explain(step, unplaced)[0].backend.startswith("pallas")
    lowered = jax.jit(step, in_shardings=x.sharding).lower(jax.ShapeDtypeStruct(x.shape, x.dtype))
    jax.clear_caches()
    assert not compilers.kernels_in(lowered.compile())


@each_chip
def test_the_ring_has_the_kernels_inside(chip):
    x = split(chip, AxisType.Auto, (8192, 4, 128), jnp.bfloat16, P("model"))
    options = {"dropout_rate": 0.1, "dropout_key": jax.random.key(0), "axis_name": "model"}
    step = functools.partial(both_passes, functools.partial(jaxaclnn.ring_attention, **options))
    ring = jax.shard_map(step, mesh=x.sharding.mesh, in_specs=P("model"), out_specs=P("model"))
    compiled = jax.jit(ring).lower(x).compile()
    assert len(compilers.kernels_in(compiled)) >= 2
    assert "collective-permute" in compiled.as_text() and "all-gather" not in compiled.as_text()
