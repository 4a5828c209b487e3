"""What the MX matmul's compile tests share."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax import ShapeDtypeStruct as Shape
from jax.experimental import checkify

from benchmarks import mx_matmul_kernels
from jaxaclnn import MXArray, aclnn, mx_linear, mx_matmul_add
from tests.compiled import programs
from tests.mx.oracle import E4M3, E5M2

PRODUCTION = 4100, 2048, 7168  # k is no multiple of 64, nor of 8
ODD_SIZES = [(1, 1, 1), (70, 5, 7), (1001, 1003, 259)]


def shapes(k, m, n, types=(E4M3, E5M2)):
    operands = (
        MXArray(Shape((k, columns), dtype), Shape((-(-k // 32), columns), "u1"))
        for columns, dtype in zip((m, n), types, strict=True)
    )
    return Shape((m, n), "f4"), *operands


def vendor_call(acc, lhs, rhs):
    scales = aclnn.paired_scales(lhs), aclnn.paired_scales(rhs)
    return aclnn.quant_batch_matmul_inplace_add(lhs.elements, rhs.elements, *scales, acc)


def assert_has_kernel(chip, function, *arrays, kernel="mx_matmul", **jit_options):
    program = programs.build_for(chip, function, *arrays, **jit_options)
    assert kernel in programs.kernels_in(program)
    return program


def copies(compiled, m, n):
    """Whether the program copies an accumulator, in either of the shapes that it takes."""
    return bool(re.search(rf"f32\[({m}|{m // 2},2),{n}\]\S* copy\(", compiled.as_text()))


def assert_in_place(chip, function, acc, *arrays, kernel="mx_matmul"):
    program = assert_has_kernel(chip, function, acc, *arrays, kernel=kernel, donate_argnums=0)
    if programs.compiles_for(chip):
        assert program.memory_analysis().alias_size_in_bytes >= 4 * acc.size
        assert not copies(program, *acc.shape)
    else:
        assert "output_operand_alias" in program.as_text()
    return program


def assert_micro_batches_sum_in_place(chip, kernel="mx_matmul"):
    def accumulate(total, weight, micro_batches):
        ref = jax.new_ref(total)

        def loss(weight, x):
            return jnp.square(mx_linear(x, weight, grad_into=ref)).sum()

        jax.lax.map(lambda x: jax.grad(loss)(weight, x)[0, 0], micro_batches)
        return jax.freeze(ref)

    total, weight = Shape((2048, 7168), "f4"), Shape((2048, 7168), jnp.bfloat16)
    batches = Shape((4, 200, 2048), jnp.bfloat16)
    assert_in_place(chip, accumulate, total, weight, batches, kernel=kernel)


def assert_transformed_call_has_kernel(chip, platform, transformation):
    """The promises that an interpreter cannot show, or shows only for itself."""
    arrays = shapes(600, 256, 4096)
    if transformation == "x64":
        with jax.enable_x64(True):
            assert_has_kernel(chip, mx_matmul_add, *arrays)
    elif transformation == "grad":
        gradient = jax.grad(lambda *arrays: jnp.square(mx_matmul_add(*arrays)).sum())
        assert_has_kernel(chip, gradient, *arrays)
    elif transformation == "checkify":
        assert_has_kernel(chip, checkify.checkify(mx_matmul_add), *arrays)
    elif transformation == "export":
        unchecked = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
        export = jax.export.export(
            jax.jit(mx_matmul_add), platforms=[platform], disabled_checks=unchecked
        )
        with programs.tracing_for(chip):
            exported = export(*arrays)
        assert_has_kernel(chip, exported.call, *arrays)
    else:
        mesh = programs.mesh_of(chip, ranks=4)
        split = jax.NamedSharding(mesh, P("ranks"))
        batch = jax.tree.map(lambda x: Shape((8, *x.shape), x.dtype, sharding=split), arrays)
        mapped = jax.shard_map(
            jax.vmap(mx_matmul_add), mesh=mesh, in_specs=P("ranks"), out_specs=P("ranks")
        )
        program = programs.build_traced(chip, jax.jit(mapped).trace(*batch))
        assert "mx_matmul" in programs.kernels_in(program) and not programs.gathers(program)


def assert_benchmark_compiles(chip, platform):
    """Every peer, and the last tiles of the sweep, as the timed benchmark calls them."""
    entrants = mx_matmul_kernels.entrants(platform, 1024, 1024)
    assert_has_kernel(chip, *entrants[platform.sweep[-1]])
    for name in ("dot", *platform.peer_settings):
        assert re.search(r"[ .]while\(", programs.build_for(chip, *entrants[name]).as_text())


each_transformation = pytest.mark.parametrize(
    "transformation", ["x64", "grad", "checkify", "export", "shard_map_of_vmap"]
)
