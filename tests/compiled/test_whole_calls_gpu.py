"""What XLA does around the Hopper kernels, counted in the compiled programs."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax import ShapeDtypeStruct as Shape

from benchmarks import compilers
from benchmarks.static import traffic
from benchmarks.static import whole_call_gpu as calls
from jaxaclnn import expert_layer, gather_rows
from jaxaclnn.selfcheck.cases import cases
from jaxaclnn.selfcheck.races import races
from tests.compat import pretend_cudnn_on_hopper
from tests.compiled import programs

MIB = 2**20


def traffic_of(function, *arrays):
    return traffic.of(compilers.compile_for("h100", function, *arrays))


@pytest.mark.sampled
def test_the_measure_on_programs_whose_traffic_is_known():
    x, index = Shape((1024, 256), "f4"), Shape((256,), "i4")
    assert traffic_of(lambda x: jnp.tanh(x).astype("f2") * 2, x).outside_kernels == 1.5 * MIB
    assert traffic_of(lambda x: x[:512] + 1, x).outside_kernels == MIB
    gathered = traffic_of(lambda x, index: x[index], x, index)
    assert (len(gathered.launches), gathered.waits) == (1, 0)
    assert gathered.outside_kernels == MIB / 2 + 1024
    assert traffic_of(lambda x: lax.while_loop(lambda x: x[0, 0] < 1, jnp.exp, x), x).waits == 1


def assert_within_bounds(chip, name):
    case = calls.CASES[name]
    moved, necessary, result = calls.cost_of(case.call(), chip)
    assert moved.waits == 0 and any(launch.is_kernel for launch in moved.launches)
    if name != "mx_matmul":  # whose product is XLA's
        assert moved.outside_kernels <= (case.most_outside or 0.6) * necessary
    assert case.most_launches is None or len(moved.launches) <= case.most_launches
    assert case.most_scratch is None or moved.scratch_bytes < case.most_scratch * result


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.sampled] * (x == "decode")) for x in calls.CASES],
)
def test_bytes_launches_and_scratch(name):
    assert_within_bounds("h100", name)


def test_bytes_around_the_named_mx_kernel():
    call = calls.mx_matmul()
    named = functools.partial(call.function, implementation="pallas_gpu")
    moved, necessary, _ = calls.cost_of(call._replace(function=named))
    assert moved.waits == 0 and moved.outside_kernels <= 0.6 * necessary


@pytest.mark.parametrize(
    "case",
    [x for x in cases() if "float32" not in x.name and x.name != "exchange"],
    ids=lambda x: x.name,
)
def test_no_call_of_the_self_check_waits_for_the_host(case, rng):
    moved = traffic_of(functools.partial(case.run, "pallas_gpu"), *case.draw(rng))
    assert moved.waits == 0 and any(launch.is_kernel for launch in moved.launches)


@pytest.mark.parametrize("race", races("gpu")[2:-1], ids=lambda x: x.name)
def test_the_self_checks_timed_calls_compile(race):
    moved = traffic_of(functools.partial(race.run, "pallas_gpu"), *jax.eval_shape(race.draw))
    assert any(launch.is_kernel for launch in moved.launches)


@pytest.mark.parametrize("race", races("gpu")[:3], ids=lambda x: x.name)
def test_the_self_checks_calls_of_cudnn_lower(race, monkeypatch):
    pretend_cudnn_on_hopper(monkeypatch)
    lowered = compilers.lower_for("h100", race.peer, *jax.eval_shape(race.draw))
    assert "__cudnn$fmha" in lowered.as_text()


def test_a_layer_in_panels_on_each_of_four_gpus():
    """Its result is updated in place, which Pallas allows only for an array that does not vary."""
    mesh = programs.mesh_of("h100", tokens=4)
    specs = (P("tokens"),) * 3 + (P(),) * 2
    arrays = [
        jax.tree.map(
            lambda x, s=s: Shape(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, s)), part
        )
        for part, s in zip(calls.layer(4096, 8, 2048, 512).arguments, specs, strict=True)
    ]
    split = jax.shard_map(expert_layer, mesh=mesh, in_specs=specs, out_specs=P("tokens"))
    compiled = jax.jit(split).lower(*arrays).compile()
    names = [launch.name for launch in traffic.of(compiled).launches]
    assert names.count("jaxaclnn_grouped_matmul_combine") == 2
    assert "all-gather" not in compiled.as_text()


def test_the_quantized_layer_exported_for_a_gpu_and_a_cpu():
    arrays = calls.layer(8, 4, 512, 512).arguments
    allowed = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    with programs.tracing_for("h100"):
        export = jax.export.export(
            jax.jit(expert_layer), platforms=["cuda", "cpu"], disabled_checks=allowed
        )
        exported = export(*arrays)
    on_gpu = compilers.compile_for("h100", exported.call, *arrays)
    assert {"quantize", "swiglu_quantize"} < compilers.kernels_in(on_gpu)
    ones = jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), arrays)
    assert (exported.call(*ones) == expert_layer(*ones)).all()


def test_float_experts_are_exported_with_their_kernels_only_if_named():
    """So an export that needed no safety check disabled still needs none."""
    arrays = calls.layer(64, 4, 128, 64, lambda *shape: Shape(shape, jnp.bfloat16)).arguments

    def exported(implementation, **options):
        layer = functools.partial(expert_layer, implementation=implementation)
        step = jax.jit(jax.grad(lambda *xs: layer(*xs).sum(), (0, 3, 4)))
        with programs.tracing_for("h100"):
            return jax.export.export(step, platforms=["cuda"], **options)(*arrays).mlir_module()

    assert "mosaic_gpu" not in exported(None)
    allowed = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    assert "mosaic_gpu" in exported("pallas_gpu", disabled_checks=allowed)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_forward_mode_over_a_layers_gradient_lowers(dtype):
    x, *rest = calls.layer(64, 4, 128, 64, lambda *shape: Shape(shape, jnp.dtype(dtype))).arguments

    def product(x, *rest):
        return jax.jvp(jax.grad(lambda x: expert_layer(x, *rest).sum()), [x], [x])[1]

    lowered = compilers.lower_for("h100", product, Shape(x.shape, jnp.dtype(dtype)), *rest)
    assert lowered.out_info.shape == x.shape


@pytest.mark.parametrize(
    ("shape", "most_scratch"), [((2**22,), 128 * MIB), ((2, 128 * 65537), 256 * MIB)]
)
def test_the_gradient_of_gathering_very_narrow_or_wide_rows_takes_xla(shape, most_scratch):
    def gradient(x, index):
        return jax.vjp(lambda x: gather_rows(x, index), x)[1](x)

    moved = traffic_of(gradient, Shape(shape, "f4"), Shape(shape[:1], "i4"))
    assert not any(launch.is_kernel for launch in moved.launches)
    assert moved.scratch_bytes < most_scratch
