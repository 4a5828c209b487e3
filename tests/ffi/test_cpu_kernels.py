"""When the CPU kernels cannot or must not be used, a call takes XLA and `explain` says why."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxaclnn
from jaxaclnn import explain, precompile
from jaxaclnn.dispatch import chips
from jaxaclnn.ffi import register
from jaxaclnn.ffi.cpu import kernels, variants
from tests.support import assert_close, refused

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="another device is the default"
)

X = np.arange(16, dtype="f4").reshape(4, 4) / 8
CALLS = {
    "attention": lambda x, **options: jaxaclnn.varlen_attention(
        *[x[:, None]] * 3, [0, 4], **options
    ),
    "grouped_matmul": lambda x, **options: jaxaclnn.grouped_matmul(x, x[None], [4], **options),
}


@pytest.fixture
def cached(monkeypatch, tmp_path):
    """A process that has not loaded the kernels yet, and the libraries in a cache of its own."""
    assert not any(precompile.load().values())
    paths = {x.name: Path(shutil.copy(x.loaded().path, tmp_path)) for x in precompile.KERNELS}
    monkeypatch.setenv("JAXACLNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(kernels, "_outcome", functools.cache(kernels._outcome.__wrapped__))
    monkeypatch.setattr(register, "register", lambda *_: None)  # XLA has these very handlers
    jax.clear_caches()
    yield paths
    jax.clear_caches()


def assert_takes_xla(reason, names=CALLS):
    for call in map(CALLS.get, names):
        (choice,) = explain(call, X)
        assert choice.backend == "xla" and re.search(f"(?s)not cpu: .*{reason}", choice.reason)
        assert_close(call(X), call(X, implementation="reference"))
        with pytest.raises(NotImplementedError, match=f"(?s)cannot run on 'cpu': .*{reason}"):
            call(X, implementation="cpu")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"CXX": "no-such-compiler", "JAXACLNN_CACHE_DIR": "empty"}, r"no C\+\+ compiler"),
        ({"CXX": "false"}, "false .* failed"),
        ({"JAXACLNN_CACHE_DIR": "file/inside"}, "a folder that can be written"),
        ({"JAXACLNN_CPU_VARIANT": "sse"}, "JAXACLNN_CPU_VARIANT is 'sse', and this processor runs"),
    ],
    ids=["no compiler", "a failing compiler", "no writable folder", "an unknown variant"],
)
def test_a_library_that_cannot_be_built(cached, settings, reason, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert_takes_xla(reason)
    monkeypatch.setattr(sys, "argv", ["precompile"])
    assert precompile.main() == 1
    assert re.search(f"(?s)attention: .*{reason}", capsys.readouterr().err)


def test_a_damaged_cache(cached):
    for path in cached.values():
        os.truncate(path, path.stat().st_size // 2)  # loading it would be a bus error
    assert_takes_xla("is damaged")


def test_a_processor_without_the_instructions(cached, monkeypatch):
    monkeypatch.setattr(chips, "cpu_features", lambda: frozenset({"sse2", "avx", "asimd"}))
    assert_takes_xla("AVX2 or NEON with dot products")


@pytest.mark.parametrize("name", CALLS)
def test_a_library_that_computes_wrongly_is_not_trusted(cached, no_verdicts, name, monkeypatch):
    honest = kernels._call
    off = lambda *x: jax.tree.map(lambda y: (y * 1.01).astype(y.dtype), honest(*x))  # noqa: E731
    monkeypatch.setattr(kernels, "_call", off)
    with pytest.warns(RuntimeWarning, match="the 'cpu' kernel .* failed: result.* where XLA has"):
        assert_close(CALLS[name](X), CALLS[name](X, implementation="reference"))


@pytest.mark.parametrize(
    ("features", "wanted"),
    [
        ("avx2 fma f16c", "avx2"),
        ("avx2 fma f16c avx512f avx512bw avx512dq avx512vl", "avx2"),
        ("avx2 fma f16c avx512f avx512bw avx512dq avx512vl avx512_vnni", "avx512"),
        ("avx2 fma f16c avx512f avx512bw avx512dq avx512vl avx512_vnni avx512_bf16", "avx512_bf16"),
        ("asimd asimddp", "neon"),
        ("neon feat_dotprod", "neon"),
    ],
)
def test_a_processor_gets_its_fastest_variant(features, wanted, monkeypatch):
    monkeypatch.delenv("JAXACLNN_CPU_VARIANT", raising=False)
    monkeypatch.setattr(chips, "cpu_features", lambda: frozenset(features.split()))
    assert variants.chosen().name == wanted
    if wanted != "neon":
        monkeypatch.setenv("JAXACLNN_CPU_VARIANT", "avx2")
        assert variants.chosen().name == "avx2"


@pytest.mark.parametrize("setting", ["cpu", " pallas_gpu, cpu,"])
def test_a_disabled_back_end_is_not_picked_or_built(cached, setting, monkeypatch):
    monkeypatch.setenv("JAXACLNN_DISABLE", setting)
    for call in CALLS.values():
        (choice,) = explain(call, X)
        assert (choice.backend, choice.reason) == ("xla", "not cpu: JAXACLNN_DISABLE lists it")
        assert (
            "jaxaclnn_cpu" not in jax.jit(jax.grad(lambda x, f=call: f(x).sum())).lower(X).as_text()
        )
    assert kernels._outcome.cache_info().currsize == 0


def test_a_disabled_back_end_can_still_be_named(monkeypatch):
    monkeypatch.setenv("JAXACLNN_DISABLE", "cpu")
    assert explain(CALLS["attention"], X, implementation="cpu")[0].backend == "cpu"


@pytest.mark.parametrize("setting", ["cpus", "xla"])
def test_a_mistake_in_what_is_disabled_is_an_error(setting, monkeypatch):
    monkeypatch.setenv("JAXACLNN_DISABLE", setting)
    with refused("JAXACLNN_DISABLE"):
        CALLS["attention"](X)


@pytest.mark.parametrize("implementation", [None, "cpu"])
@pytest.mark.parametrize("name", CALLS)
def test_an_exported_program_holds_no_handler(name, implementation):
    step = jax.jit(jax.grad(lambda x: (CALLS[name](x, implementation=implementation) ** 2).sum()))
    assert f"jaxaclnn_cpu_{name}" in step.lower(X).as_text()
    exported = jax.export.export(step)(X)
    assert "jaxaclnn_cpu" not in exported.mlir_module()
    assert_close(exported.call(X), step(X))


def test_the_command_prints_the_libraries():
    command = [sys.executable, "-m", "jaxaclnn.precompile"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert printed.splitlines() == [str(x.loaded().path) for x in precompile.KERNELS]
