"""Ctrl-C, sent at the moments that are worst for a `KeyboardInterrupt`."""

import os
import runpy
import signal
import subprocess
import sys
import types
from unittest import mock

import pytest

from jaxaclnn import _interrupts
from jaxaclnn.demo import __main__ as command_line
from jaxaclnn.demo import run
from jaxaclnn.dispatch.trials import verdicts
from jaxaclnn.ffi import cache

pytestmark = pytest.mark.extended

# Python drops whatever a finalizer raises, as it does for jax's garbage collection callback.
SITE = """
import signal, sys

signal.signal(signal.SIGINT, signal.{handler})

class Interrupt:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

def watch(event, arguments):
    if event in ("import", "open") and str(arguments[0]).endswith({moment!r}):
        Interrupt()

sys.addaudithook(watch)
"""


def interrupted(folder, moment, *arguments, handler="default_int_handler"):
    (folder / "sitecustomize.py").write_text(SITE.format(moment=moment, handler=handler))
    environment = os.environ | {"PYTHONPATH": str(folder)}
    line = [sys.executable, *arguments]
    finished = subprocess.run(line, capture_output=True, text=True, env=environment)
    return finished.returncode, finished.stderr


@pytest.mark.parametrize(
    ("moment", "launch"),
    [
        ("jax", ["-m", "jaxaclnn.demo"]),
        ("jax", ["-X", "utf8", "-umjaxaclnn.demo"]),
        ("tokenizers", ["-m", "jaxaclnn.demo"]),
        ("00002.safetensors", ["-m", "jaxaclnn.demo"]),
    ],
)
def test_it_ends_with_130_and_no_traceback(folder, moment, launch):
    options = "--model", str(folder), "--prompt", "cat", "--new-tokens", "1"
    assert interrupted(folder, moment, *launch, *options) == (130, "")


def test_a_keyboard_interrupt_skips_pythons_own_exit(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["demo"])
    monkeypatch.setattr(run, "run", mock.Mock(side_effect=KeyboardInterrupt))
    monkeypatch.setattr(os, "_exit", ended := mock.Mock())
    runpy.run_path(command_line.__file__, run_name="__main__")
    ended.assert_called_once_with(130)


def test_a_background_job_goes_on(tmp_path):
    outcome = interrupted(tmp_path, "jax", "-m", "jaxaclnn.demo", "--help", handler="SIG_IGN")
    assert outcome == (0, "")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-m", "jaxaclnn.demo"], ["-m", "other", "jaxaclnn.demo"]),
        (["-m"], ["-m", "jaxaclnn.selfcheck"]),
        (["jaxaclnn.demo"], ["jaxaclnn.demo"]),
        ([], []),
    ],
)
def test_other_programs_keep_their_handler(arguments, words, monkeypatch):
    monkeypatch.setattr(sys, "argv", arguments)
    monkeypatch.setattr(sys, "orig_argv", ["python", *words])
    assert not _interrupts._demo_is_starting()


@pytest.mark.parametrize("where", ["trial", "build"])
def test_a_trial_or_a_build_is_taken_back_first(where, tmp_path, monkeypatch):
    def interrupt(*_):
        assert left()
        _interrupts._end(signal.SIGINT, sys._getframe())

    def hold(trial, registry, at_risk):
        with at_risk():
            interrupt()

    def left():
        return [path for path in tmp_path.iterdir() if path.suffix != ".lock"]

    monkeypatch.setenv("JAXACLNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "_exit", lambda status: pytest.fail("it ended at once"))
    monkeypatch.setattr(verdicts.steps, "hold", hold)
    monkeypatch.setattr(verdicts, "_write", lambda path, *_: path.touch())
    monkeypatch.setattr(cache.build, "build", interrupt)
    with pytest.raises(KeyboardInterrupt):
        if where == "trial":
            verdicts._settled(tmp_path / "kernel.json", None, None, again=True)
        else:
            cache._add(types.SimpleNamespace(name="kernel"), "kernel")
    assert not left()
