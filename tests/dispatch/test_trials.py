"""When a trial is held, and what counts as failing it."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape
from jax.experimental import checkify

import jaxaclnn
from jaxaclnn import explain
from jaxaclnn.core import compat
from jaxaclnn.dispatch import chips
from jaxaclnn.dispatch.trials import trial, yardstick
from tests.dispatch import toy, trials
from tests.support import mesh

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="another device is the default"
)
ZEROS = np.zeros((3, 3), "f4")


@pytest.fixture
def held(no_verdicts, monkeypatch):
    return trials.watch(monkeypatch)


def inside(context):
    def run(function):
        with context():
            return function(jax.device_put(ZEROS))

    return run


def on_a_mesh(function):
    with jax.set_mesh(mesh(x=2)):
        return jax.jit(jax.shard_map(function, in_specs=jax.P(), out_specs=jax.P()))(ZEROS)


CALLERS = {
    "jit": lambda f: jax.jit(f)(ZEROS),
    "vmap of remat": lambda f: jax.vmap(jax.checkpoint(f))(ZEROS[None]),
    "a set mesh": on_a_mesh,
    "checkify": lambda f: checkify.checkify(f)(ZEROS)[1],
    "disable_jit": inside(jax.disable_jit),
    "debug_nans": inside(lambda: jax.debug_nans(True)),
    "x64": inside(lambda: jax.enable_x64(True)),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_a_trial_is_held_in_the_middle_of_any_trace(caller, held, monkeypatch):
    toy.install(monkeypatch, lambda _, out: out + 1)
    with pytest.warns(RuntimeWarning, match="failed: result has"):
        assert (CALLERS[caller](toy.call) == 40).all()
    assert [one.x64 for one, _ in held] == [caller == "x64"]


@pytest.mark.parametrize(
    ("setting", "value"), [("jax_debug_nans", True), ("jax_transfer_guard", "disallow")]
)
def test_a_setting_of_the_whole_process_fails_no_kernel(setting, value, held, monkeypatch):
    toy.install(monkeypatch)
    before = jax.config.values[setting]
    jax.config.update(setting, value)
    try:
        assert toy.chosen().backend == "toy"
    finally:
        jax.config.update(setting, before)


def test_equal_layers_and_other_lengths_share_a_trial(held):
    def model(x, offsets):
        for _ in range(24):
            jax.clear_caches()  # or JAX would not even trace the layer again
            x = jaxaclnn.varlen_attention(x, x, x, offsets, is_causal=True)
        return x

    for tokens, sequences in (100, 2), (7777, 9):
        (choice,) = explain(model, Shape((tokens, 2, 8), "f4"), Shape((sequences,), "i4"))
        assert choice.reason == "the kernel for cpu, which passed its trial"
    assert len(held) == 1
    for other in Shape((100, 2, 16), "f4"), Shape((100, 2, 8), "f2"):
        explain(jaxaclnn.varlen_attention, *[other] * 3, [0, 9], is_causal=True)
    explain(jaxaclnn.varlen_attention, *[other] * 3, [0, 9])
    assert len(held) == 4


def test_a_verdict_leaves_nothing_in_the_program(held):
    def text(implementation):
        attend = lambda x: jaxaclnn.varlen_attention(x, x, x, [0, 3], implementation=implementation)  # noqa: E731
        return jax.jit(attend).lower(ZEROS[:, None]).as_text()

    assert text(None) == text("cpu") and len(held) == 1


def test_a_named_back_end_an_absent_chip_and_an_empty_call_have_none(held, monkeypatch):
    toy.install(monkeypatch, lambda _, out: out + 1)
    assert (toy.call(implementation="toy") == 41).all()
    assert toy.chosen(k=0).reason == "not toy: the call is empty"
    toy.install(monkeypatch, platforms=("tpu",))
    assert "with no trial" in toy.chosen().reason
    assert not held


@pytest.mark.skipif(not compat.HAS_KERNELS, reason="this jax has no kernels")
def test_a_kernel_that_no_compiler_has_met_is_the_default_only_on_its_chip(monkeypatch):
    x, weights = Shape((8, 128), jnp.bfloat16), Shape((1, 128, 128), jnp.bfloat16)
    with chips.assumed(chips.V5E):
        (choice,) = explain(jaxaclnn.grouped_matmul, x, weights, [8])
    assert choice.backend == "xla" and "its trial needs the chip" in choice.reason


def test_a_fault_at_the_calls_own_sizes(held, monkeypatch):
    def alter(problem, out):
        if problem.lhs.shape[0] > 1000:
            raise RuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem")
        return out

    toy.install(monkeypatch, alter, compiles_each_shape=True)
    assert toy.chosen().backend == "toy"
    with pytest.warns(RuntimeWarning, match="own sizes failed: it does not compile: .*vmem"):
        assert (toy.call(k=1001) == 1001).all()
    outcomes = [(one.only_compiles, not x.failure, x.stands) for one, x in held]
    assert outcomes == [(False, True, True), (True, True, True), (True, False, True)]


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1024 bytes."),
        RuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.\nvmem: 0B"),
    ],
    ids=["host", "gpu", "tpu"],
)
def test_running_out_of_memory_is_no_verdict(error, held, monkeypatch):
    errors = [error]

    def alter(problem, out):
        if errors:
            raise errors.pop()
        return out

    toy.install(monkeypatch, alter)
    with pytest.warns(RuntimeWarning, match="could not be held in this process"):
        assert [toy.chosen().backend for _ in range(2)] == ["xla"] * 2
    trials.forget(monkeypatch)
    assert toy.chosen().backend == "toy" and len(held) == 2


def test_a_kernel_that_hangs_fails(held, monkeypatch):
    released = threading.Event()

    def stuck(x):
        released.wait(60)
        return x

    toy.install(monkeypatch, lambda _, out: jax.pure_callback(stuck, out, out))
    monkeypatch.setattr(trial, "RUN_SECONDS", 0.3)
    try:
        with pytest.warns(RuntimeWarning, match="does not run: .*not finished after 0.3 s"):
            assert toy.chosen().backend == "xla"
    finally:
        released.set()
    trials.forget(monkeypatch)
    with pytest.warns(RuntimeWarning, match="not finished"):
        assert (toy.call() == 40).all() and len(held) == 1


@pytest.mark.parametrize(
    ("got", "plain", "passes"),
    [
        ([100, 1.19, np.nan, -np.inf], None, True),  # two roundings of the largest
        ([100, 1.21, np.nan, -np.inf], [100, 1.1, np.nan, -np.inf], False),
        ([100, 1.9, np.nan, -np.inf], [100, 0.5, np.nan, -np.inf], True),  # twice XLA's error
        ([100, 2.1, np.nan, -np.inf], [100, 0.5, np.nan, -np.inf], False),
        ([100, 9, np.nan, -np.inf], [np.inf, 1, np.nan, -np.inf], False),
        ([100, np.nan, np.nan, -np.inf], [100, 1, np.nan, -np.inf], False),
        ([100, 1, 0, -np.inf], [100, 1, np.nan, -np.inf], False),
        ([100, 1, np.nan, np.inf], [100, 1, np.nan, -np.inf], False),
        ([100, 1, np.nan], None, False),
    ],
)
def test_the_yardstick(got, plain, passes):
    exact = np.float32([100, 1, np.nan, -np.inf])
    found = yardstick.difference(np.float32(got), exact, lambda: np.float32(plain), 1e-3, 2)
    assert (found is None) == passes
