"""Grouped matmuls at production shapes, as functions with the shapes of their arguments."""

import jax
import pytest
from jax import P
from jax import ShapeDtypeStruct as Shape
from jax.experimental import checkify

from jaxaclnn import (
    Int4Weights,
    Int8Weights,
    aclnn,
    grouped_matmul,
    grouped_matmul_finalize_routing,
)
from tests.compiled import programs

TOP = 8


def _weights(e, k, n, size, offset, bits):
    scale = Shape((e, k // (size or k), n), "f4")
    if bits == 8:
        return Int8Weights(Shape((e, k, n), "i1"), scale, scale if offset else None)
    return Int4Weights(Shape((e, k, -(-n // 8)), "i4"), scale, scale if offset else None)


def call(kind, m, e=32, k=2048, n=7168, size=None, offset=False, bits=4, implementation=None):
    """`kind` is "plain", "combined" or "vendor"; `size` is that of a scale group."""

    def function(x, weights, sizes, index, factors, bias):
        if kind == "plain":
            return grouped_matmul(x, weights, sizes, x_scale=factors, implementation=implementation)
        if kind == "combined":
            options = {"x_scale": factors, "routing_weights": factors, "num_rows": -(-m // TOP)}
            return grouped_matmul_finalize_routing(
                x, weights, sizes, index, implementation=implementation, **options
            )
        options = {"scale": weights.scale, "offset": weights.offset, "bias": bias}
        options |= {"group_list": sizes, "row_index": index, "output_bs": -(-m // TOP)}
        return aclnn.grouped_matmul_finalize_routing(
            x, weights.packed, logit=factors, implementation=implementation, **options
        )

    rows = Shape((e,), "i4"), Shape((m,), "i4"), Shape((m,), "f4"), Shape((e, n), "f4")
    return function, Shape((m, k), "i1"), _weights(e, k, n, size, offset, bits), *rows


def assert_has_kernels(chip, names, function, *shapes):
    program = programs.build_for(chip, function, *shapes)
    assert programs.kernels_in(program) == names
    return program


def assert_transformed_call_has_kernels(chip, names, transformation):
    """The promises that an interpreter cannot show, or shows only for itself."""
    function, *shapes = call("vendor", 64, e=4, k=256, n=1024)
    batch = jax.tree.map(lambda x: Shape((4, *x.shape), x.dtype), shapes)
    mesh = programs.mesh_of(chip, ranks=4)
    if transformation == "x64":
        with jax.enable_x64(True):
            assert_has_kernels(chip, names, function, *shapes)
    elif transformation == "checkify":
        assert_has_kernels(chip, names, checkify.checkify(function), *shapes)
    elif transformation == "export":
        platform = programs.platform_of(chip)
        unchecked = jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")
        with programs.tracing_for(chip):
            exported = jax.export.export(
                jax.jit(function), platforms=[platform], disabled_checks=[unchecked]
            )(*shapes)
        assert_has_kernels(chip, names, exported.call, *shapes)
    else:
        split = jax.NamedSharding(mesh, P("ranks"))
        batch = jax.tree.map(lambda x: Shape(x.shape, x.dtype, sharding=split), batch)
        mapped = jax.shard_map(
            jax.vmap(function), mesh=mesh, in_specs=P("ranks"), out_specs=P("ranks")
        )
        program = programs.build_traced(chip, jax.jit(mapped).trace(*batch))
        assert programs.kernels_in(program) == names and not programs.gathers(program)


each_transformation = pytest.mark.parametrize(
    "transformation", ["x64", "checkify", "export", "shard_map_of_vmap"]
)
