"""What is missing or goes wrong is named, and nothing leaks."""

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

from jaxaclnn import ascend, explain
from jaxaclnn.ascend import build, plugin
from tests import compat
from tests.ascend.harness import COMPILER, LIBRARIES, Standin, ascend_device, build_standin, forget
from tests.ascend.programs import PROGRAMS, errors_of_each_step, grouped_matmul, mx_matmul
from tests.support import assert_trees_close

pytestmark = pytest.mark.extended

ROOT = Path(__file__).parents[2]
ACC = PROGRAMS["mx_matmul"][1]
MX = "aclnnQuantBatchMatmulInplaceAdd"


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("attention", ["FlashAttentionVarLenScoreV2", "FlashAttentionUnpaddingScoreGradV2"]),
        ("grouped_matmul", ["GroupedMatmulFinalizeRouting"]),
        ("mx_matmul", ["QuantBatchMatmulInplaceAdd"]),
    ],
)
def test_a_failure_at_any_step_arrives_with_its_code_and_text(standin, name, operators):
    errors = errors_of_each_step(standin, name)
    assert all("planted fault in" in error for error in errors)
    wanted = [
        "aclCreateTensor failed: planted fault in aclCreateTensor",
        "aclrtMalloc of 4096 bytes failed with status 207001: planted fault in aclrtMalloc",
        "aclrtSynchronizeStream failed with status 361001",
        *(f"aclnn{x}GetWorkspaceSize failed with status 561002" for x in operators),
        *(f"aclnn{x} failed with status 561000" for x in operators),
    ]
    assert [text for text in wanted if text not in "\n".join(errors)] == []


@pytest.fixture
def broken(cann, ascend_cache, request):
    """An Ascend device that has not been looked at yet, and a way to change its settings."""
    forget()
    with ascend_device(cann, ascend_cache, world=request.node.nodeid) as patch:
        yield patch
    forget()


def assert_unavailable(reason):
    """`None` falls back on XLA, and a named back end raises; both say why."""
    (choice,) = explain(mx_matmul, ACC, None)
    assert choice.backend == "xla" and re.search(reason, choice.reason), choice
    with pytest.raises(NotImplementedError, match=f"{MX} cannot run on 'ascend': .*{reason}"):
        mx_matmul(ACC)


def test_a_missing_library(broken, tmp_path):
    broken.delenv("JAXACLNN_CANN_LIBRARY_DIR")
    broken.setenv("ASCEND_TOOLKIT_HOME", str(tmp_path))
    assert_unavailable(f"no CANN library was loaded from {tmp_path}/lib64; .*libascendcl.so")
    assert (mx_matmul(ACC, None) == 71).all()


def test_a_missing_symbol_costs_only_its_operator(broken, cann, tmp_path):
    code = (cann / LIBRARIES[0]).read_bytes()
    (tmp_path / "libopapi_nn.so").write_bytes(code.replace(MX.encode(), MX.upper().encode()))
    broken.setenv("JAXACLNN_CANN_LIBRARY_DIR", str(tmp_path))
    assert_unavailable(f"the symbol {MX}GetWorkspaceSize is in no CANN library")
    assert [name for name, reason in ascend.obstacles().items() if reason] == [MX]


def test_a_custom_build_takes_precedence(broken, cann, tmp_path):
    for name in ("libopapi.so", "libcust_opapi.so"):
        shutil.copy(cann / LIBRARIES[0], tmp_path / name)
    broken.setenv("JAXACLNN_CANN_LIBRARY_DIR", str(tmp_path))
    assert (mx_matmul(ACC) == 71).all()
    assert Standin(tmp_path / "libcust_opapi.so").calls() == [MX]
    assert Standin(tmp_path / "libopapi.so").calls() == []


@pytest.mark.parametrize("variable", ["ASCEND_CUSTOM_OPP_PATH", "ASCEND_OPP_PATH"])
def test_packages_of_custom_operators_come_first_in_their_order(broken, cann, tmp_path, variable):
    packages = [tmp_path / "vendors" / name for name in ("absent", "second", "first")]
    libraries = [package / "op_api/lib/libcust_opapi.so" for package in packages[1:]]
    for library in libraries:
        library.parent.mkdir(parents=True)
        shutil.copy(cann / LIBRARIES[0], library)
    (tmp_path / "vendors/config.ini").write_bytes(b"load_priority=absent,second,first\r\n")
    listed = ":".join(map(str, packages))
    broken.setenv(variable, listed if "CUSTOM" in variable else str(tmp_path))
    assert (mx_matmul(ACC) == 71).all()
    assert [Standin(library).calls() for library in libraries] == [[MX], []]


@pytest.mark.parametrize(
    ("target", "function", "x"),
    [
        pytest.param(plugin.ATTENTION, *PROGRAMS["attention"], marks=pytest.mark.slow),
        pytest.param(plugin.ATTENTION_GRAD, *PROGRAMS["attention"], marks=pytest.mark.slow),
        (
            plugin.GROUPED_MATMUL,
            functools.partial(grouped_matmul, n=7168),
            np.ones((4, 2048), "i1"),
        ),
        (plugin.MX_MATMUL, mx_matmul, ACC),
    ],
    ids=list(plugin.OPERATORS),
)
def test_a_chip_that_has_the_symbol_but_cannot_run_it(standin, no_verdicts, target, function, x):
    """As the Ascend 950 is for int4 weights, and several products are for attention."""
    operator, run = plugin.OPERATORS[target], jax.jit(function, static_argnums=1)
    standin.lack(operator)
    refused = f"it does not run: .*{operator}GetWorkspaceSize failed with status 561003"
    with pytest.warns(RuntimeWarning, match=f"'ascend' kernel .* failed: {refused}"):
        got = jax.device_get(run(x, None))
    assert_trees_close(got, run(x, "reference"))


def test_huaweis_plugin_is_recognised_and_the_probe_decides(cann, monkeypatch, ascend_cache):
    """It compiles a custom call to nothing."""
    compat.add_platform(monkeypatch, "npu", jax.devices("cpu")[0].client, "npu")
    monkeypatch.setenv("JAXACLNN_CANN_LIBRARY_DIR", str(cann))
    monkeypatch.setenv("JAXACLNN_CACHE_DIR", str(ascend_cache))
    monkeypatch.setattr(jax.ffi, "ffi_call", lambda *_, **__: lambda x, **__: [0 * x])
    forget()
    reasons = ascend.obstacles()
    forget()
    assert all("did not run a custom call" in reason for reason in reasons.values())


def test_a_missing_compiler(broken, tmp_path):
    broken.setenv("JAXACLNN_CACHE_DIR", str(tmp_path))
    broken.setenv("CXX", "no-such-compiler")
    assert_unavailable("there is no C.. compiler 'no-such-compiler'")


def test_a_damaged_library(broken, tmp_path):
    (tmp_path / build.library().name).write_text("not a library")
    broken.setenv("JAXACLNN_CACHE_DIR", str(tmp_path))
    assert_unavailable("the cached library .* is damaged")


def without_targets(patch):
    """Calls go to names that nobody registered."""
    ffi_call = jax.ffi.ffi_call
    patch.setattr(jax.ffi, "ffi_call", lambda name, *x, **y: ffi_call(name + "_queued", *x, **y))


def test_a_registration_that_did_nothing_fails_the_probe(broken):
    without_targets(broken)
    assert_unavailable("the probe failed: .*jaxaclnn_probe_queued")


def test_a_plugin_that_takes_no_handlers_must_have_them_compiled_in(broken):
    """The public plugin's hook has the wrong arity."""
    assert plugin.refusal(plugin.MX_MATMUL) is None
    register = plugin._register.__wrapped__
    compat.offer_handlers_to(broken, "ASCEND", lambda name, function: None)
    broken.setattr(plugin, "_register", lambda path, platform: register(path, "ASCEND"))
    forget()
    assert plugin.refusal(plugin.MX_MATMUL) is None
    forget()
    without_targets(broken)
    assert_unavailable("the plugin refuses outside handlers .TypeError.*, and the probe failed")


def test_a_real_plugin_is_offered_the_handlers_that_take_a_stream(broken):
    offered = {}
    hook = lambda name, capsule, *_: offered.update({name: capsule})  # noqa: E731
    compat.offer_handlers_to(broken, "ASCEND", hook)
    plugin._register.__wrapped__(str(build.library()), "ASCEND")
    assert set(offered) == {*plugin.OPERATORS, "jaxaclnn_probe"}
    jax.ffi.register_ffi_target("wants_a_stream", offered["jaxaclnn_probe"])
    call = jax.ffi.ffi_call("wants_a_stream", jax.ShapeDtypeStruct(ACC.shape, ACC.dtype))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"(?i)stream"):
        jax.device_get(jax.jit(lambda x: call(x, name=MX))(ACC))


def test_under_address_sanitizer(ascend_cache):
    def runtime(name):
        command = [*COMPILER, f"-print-file-name={name}"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    flags = ["-fsanitize=address", "-O0"]
    # Flags after the compiler's own, so that -O0 wins: the build is most of this test.
    compiler = ascend_cache / "sanitized-c++"
    compiler.write_text(
        f'#!/bin/sh\nLD_PRELOAD= exec {" ".join(COMPILER)} "$@" {" ".join(flags)}\n'
    )
    compiler.chmod(0o755)
    settings = {"CXX": str(compiler), "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0"}
    settings["LD_PRELOAD"] = f"{runtime('libasan.so')} {runtime('libstdc++.so')}"
    folders = build_standin(ascend_cache, *flags), ascend_cache / "sanitized"
    command = [sys.executable, "-m", "tests.ascend.programs", *folders]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True
    )
    assert re.findall(r"(\w+) [1-9]", done.stdout) == list(PROGRAMS), done.stderr
    # Only the overrun that is planted after them is reported, which shows that any would be.
    assert re.search(r"AddressSanitizer: heap-buffer-overflow(?s:.*)Probe", done.stderr)
