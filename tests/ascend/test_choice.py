"""When a call goes to CANN, and what it costs where there is none."""

import functools
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape

import jaxaclnn
from jaxaclnn import aclnn, ascend, explain
from jaxaclnn.ascend import build, plugin
from tests.ascend.harness import ascend_device, forget
from tests.ascend.programs import PROGRAMS, attention, grouped_matmul, mx_matmul
from tests.support import assert_same_bits, assert_trees_close

pytestmark = pytest.mark.extended

ACC = PROGRAMS["mx_matmul"][1]
TARGETS = {
    "attention": {plugin.ATTENTION, plugin.ATTENTION_GRAD},
    "grouped_matmul": {plugin.GROUPED_MATMUL},
    "mx_matmul": {plugin.MX_MATMUL},
}


def targets_in(text):
    return {target for target in plugin.OPERATORS if f"custom_call @{target}(" in text}


@pytest.fixture
def untouched(monkeypatch):
    """Fails the test if anything is built or loaded."""

    def touched(*args, **kwargs):
        pytest.fail("the Ascend back end was set up")

    forget()
    monkeypatch.setenv("JAXACLNN_DISABLE", "cpu")  # those kernels are built and called alike
    for module, name in ((build, "library"), (subprocess, "run"), (plugin, "_register")):
        monkeypatch.setattr(module, name, touched)


@pytest.mark.parametrize("name", PROGRAMS)
class TestWithoutADevice:
    def test_the_default_holds_no_trace_of_it(self, name, untouched):
        function, x = PROGRAMS[name]
        traced = jax.jit(functools.partial(function, implementation=None)).trace(x)
        assert "ffi_call" not in str(traced.jaxpr) and "ascend" not in str(traced.jaxpr).lower()

    def test_naming_it_lowers_and_exports_for_ascend_only(self, name, untouched):
        function, x = PROGRAMS[name]
        traced = jax.jit(function).trace(x)
        assert "ascend" in str(traced.jaxpr).lower()
        for spelling in ("ascend", "ASCEND"):
            text = traced.lower(lowering_platforms=(spelling,)).as_text()
            assert targets_in(text) == TARGETS[name]
        options = {"platforms": ["ascend"], "disabled_checks": ascend.export_checks()}
        stored = jax.export.export(jax.jit(function), **options)(x).serialize()
        assert targets_in(jax.export.deserialize(stored).mlir_module()) == TARGETS[name]
        with pytest.raises(NotImplementedError, match=r"compiled for cpu, .* Ascend PJRT plugin"):
            traced.lower(lowering_platforms=("cpu",))


def test_without_jit_it_raises_too(untouched):
    with jax.disable_jit(), pytest.raises(NotImplementedError, match="Ascend PJRT plugin"):
        mx_matmul(ACC)


def test_a_device_is_not_enough_if_the_program_is_for_another(cann, ascend_cache, passed_trials):
    with ascend_device(cann, ascend_cache, lowers_for="cpu", world="both"):
        default = jax.jit(functools.partial(mx_matmul, implementation=None)).trace(ACC)
        assert not targets_in(default.lower().as_text())
        for spelling in ("ascend", "ASCEND"):
            assert targets_in(default.lower(lowering_platforms=(spelling,)).as_text())
        with pytest.raises(NotImplementedError, match=r"(?m)is being compiled for cpu$"):
            mx_matmul(ACC)


def test_an_export_for_two_platforms_runs_on_either(cann, ascend_cache):
    options = {"platforms": ["cpu", "ascend"], "disabled_checks": ascend.export_checks()}
    with ascend_device(cann, ascend_cache):
        exported = jax.export.export(jax.jit(lambda acc: mx_matmul(acc, None)), **options)(ACC)
    assert targets_in(exported.mlir_module()) and (exported.call(ACC) == 71).all()


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_default_is_cann_within_its_limits(standin, name):
    function, x = PROGRAMS[name]
    if name == "grouped_matmul":
        function, x = functools.partial(grouped_matmul, n=7168), np.ones((4, 2048), "i1")
    assert [choice.backend for choice in explain(function, x, None)] == ["ascend"]
    got = jax.block_until_ready(jax.jit(function, static_argnums=1)(x, None))
    assert {line.split()[0] for line in standin.calls()} == set(
        map(plugin.OPERATORS.get, TARGETS[name])
    )
    if name == "attention":
        assert_trees_close(got, jax.jit(attention, static_argnums=1)(x, "reference"))
    else:
        assert got[0].tolist() == [{"grouped_matmul": 2048, "mx_matmul": 71}[name]] * got.shape[1]


def test_the_first_probe_may_come_in_the_middle_of_a_shard_map(cann, ascend_cache, no_verdicts):
    forget()
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    split = jax.shard_map(
        lambda acc: mx_matmul(acc, None), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    with ascend_device(cann, ascend_cache, world="first probe"):
        lowered = jax.jit(split).lower(np.ones((6, 3), "f4"))
        assert targets_in(lowered.as_text())
        assert (np.asarray(lowered.compile()(np.ones((6, 3), "f4"))) == 71).all()


def attend(tokens=8, heads=2, depth=8, width=8, sequences=2, implementation=None, **options):
    q, v = Shape((tokens, heads, depth), "f4"), Shape((tokens, heads, width), "f4")
    call = (q, q, v, Shape((sequences + 1,), "i4"))
    return explain(jaxaclnn.varlen_attention, *call, implementation=implementation, **options)


def attend_as_cann(implementation=None, **options):
    q, ends = Shape((8, 2, 8), "f4"), Shape((2,), "i4")
    options |= {"actual_seq_qlen": ends, "actual_seq_kvlen": ends, "implementation": implementation}
    return explain(aclnn.flash_attention_varlen_score_v2, q, q, q, **options)


def multiply(m=8, e=2, k=2048, n=7168, groups=1, offset=False, kind=4, implementation=None):
    scale = Shape((e, groups, n), "f4")
    weights = {
        4: jaxaclnn.Int4Weights(Shape((e, k, -(-n // 8)), "i4"), scale, scale if offset else None),
        8: jaxaclnn.Int8Weights(Shape((e, k, n), "i1"), scale),
    }[kind]
    call = (Shape((m, k), "i1"), weights, Shape((e,), "i4"))
    return explain(jaxaclnn.grouped_matmul, *call, implementation=implementation)


PREFIXED = {"is_causal": True, "prefix_lengths": Shape((1025,), "i4")}
OWN_MASKS = {"atten_mask": Shape((2, 1, 5, 5), bool), "drop_mask": Shape((99,), "u1")}


@pytest.mark.parametrize(
    ("call", "change", "reason"),
    [
        (attend, {"tokens": 2**20 + 1}, "T = 1048577"),
        (attend, {"heads": 257}, "N = 257"),
        (attend, {"depth": 769}, "D = 769"),
        (attend, {"sequences": 2049}, "B = 2049"),
        (attend, {"sequences": 1025, **PREFIXED}, "B = 1025"),
        (attend, {"width": 9}, "no wider"),
        (attend, {"logit_softcap": 1.0}, "soft cap"),
        (attend, {"dropout_rate": 0.1, "dropout_key": Shape((2,), "u4")}, "dropout bits"),
        (attend, {"bias": Shape((1, 1, 8, 8), "f4")}, "compressed table"),
        (attend, {"mask": Shape((2, 1, 1, 8), bool)}, "broadcasts"),
        (attend_as_cann, {"real_shift": Shape((16,), "f4")}, "compressed table"),
        (attend_as_cann, OWN_MASKS, "all sequences and heads share"),
        (multiply, {"m": 131_073}, "m = 131073"),
        (multiply, {"e": 257}, "e = 257"),
        (multiply, {"k": 128}, "not 128"),
        (multiply, {"k": 2080}, "not 2080"),
        (multiply, {"k": 18496}, "not 18496"),
        (multiply, {"n": 64}, "not 64"),
        (multiply, {"n": 7169}, "not 7169"),
        (multiply, {"groups": 2}, "G = 2"),
        (multiply, {"offset": True}, "offset"),
        (multiply, {"kind": 8}, "int4"),
    ],
)
def test_what_cann_cannot_take_goes_to_xla_or_is_refused(standin, call, change, reason):
    with pytest.raises(NotImplementedError, match=f"cannot run on 'ascend': .*{reason}"):
        call(**change, implementation="ascend")
    (choice,) = call(**change)
    assert choice.backend == "xla" and reason in choice.reason


def test_sizes_that_cann_accepts_but_does_not_document_must_be_asked_for(standin):
    assert multiply(k=1024, implementation="ascend")[0].backend == "ascend"
    (choice,) = multiply(k=1024)
    assert choice.backend == "xla" and "k = 1024" in choice.reason


def test_the_callers_activations_survive(standin):
    x = jnp.array(PROGRAMS["grouped_matmul"][1])
    first, again = (grouped_matmul(x) for _ in range(2))
    assert_same_bits((again, x), (first, PROGRAMS["grouped_matmul"][1]))
