"""What a later process, or one that runs beside it, learns of a trial."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from jaxaclnn.core import compat
from jaxaclnn.dispatch.trials import verdicts
from jaxaclnn.mx import backends
from jaxaclnn.selfcheck import trials as selfcheck
from jaxaclnn.selfcheck.__main__ import main
from tests.dispatch import toy, trials

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="another device is the default"
)


@pytest.fixture
def held(no_verdicts, monkeypatch):
    toy.install(monkeypatch)
    return trials.watch(monkeypatch)


def chosen_anew(patch):
    trials.forget(patch)
    return toy.chosen().backend


def test_a_verdict_is_kept_by_driver_jax_and_source(held, monkeypatch, tmp_path):
    (package := tmp_path / "package").mkdir()
    monkeypatch.setattr(verdicts, "PACKAGE", package)
    monkeypatch.setattr(verdicts, "_version", verdicts._version.__wrapped__)
    changes = [
        lambda: None,
        lambda: toy.install(monkeypatch, software=lambda: "a newer driver"),
        lambda: monkeypatch.setattr(compat, "VERSIONS", "jax 1.0"),
        lambda: (package / "kernel.py").write_text("mended = True"),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert [chosen_anew(monkeypatch) for _ in range(2)] == ["toy"] * 2
        assert len(held) == count


@pytest.mark.parametrize("damage", [b"", b"\0\xff", b"[]", b"{}", b'{"failure": nu'])
def test_a_damaged_verdict_is_none(damage, held, no_verdicts, monkeypatch):
    toy.chosen()
    (path,) = no_verdicts.rglob("*.json")
    path.write_bytes(damage)
    assert verdicts.stored({"the MX matmul": backends.FORWARD}) == []
    assert chosen_anew(monkeypatch) == "toy" and len(held) == 2
    assert json.loads(path.read_text())["failure"] is None


def test_with_no_folder_a_trial_is_held_once_a_process(held, no_verdicts, monkeypatch):
    no_verdicts.touch()  # in the folder's way, even for root
    assert [toy.chosen().backend for _ in range(2)] == ["toy"] * 2 and len(held) == 1
    assert chosen_anew(monkeypatch) == "toy" and len(held) == 2


def test_the_self_check_replaces_verdicts(no_verdicts, monkeypatch, capsys):
    """Of a variant that none of its own cases has."""
    error = [1]
    toy.install(monkeypatch, lambda _, out: out + error[0])
    monkeypatch.setitem(selfcheck.REGISTRIES, "the MX matmul", backends.FORWARD)
    with pytest.warns(RuntimeWarning):
        assert toy.chosen(dtype=jnp.float8_e5m2).backend == "xla"
    for error[0], status, result in (1, 1, "FAILED: result has"), (0, 0, "passed"):
        trials.forget(monkeypatch)
        assert main(["--only", "toy"]) == status
        (row,) = (line for line in capsys.readouterr().out.splitlines() if "toy" in line)
        assert "lhs.elements float8_e5m2" in row and f"| {result}" in row
    trials.forget(monkeypatch)
    assert toy.chosen(dtype=jnp.float8_e5m2).backend == "toy"


@pytest.fixture
def start(no_verdicts):
    """Starts the toy's program, with this test's folder."""
    with contextlib.ExitStack() as processes:

        def start(where="main"):
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.dispatch.toy", where],
                cwd=Path(__file__).parents[2],
                env=os.environ | {"JAXACLNN_CACHE_DIR": str(no_verdicts.parent)},
                **dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
                text=True,
            )
            processes.enter_context(process)
            processes.callback(process.kill)
            assert process.stdout.readline() == "ready\n"
            return process

        yield start


def at_work(process):
    assert process.stdout.readline() == "at work\n"
    return process


@pytest.mark.extended
def test_processes_that_start_together_share_one_trial(start):
    first = at_work(start())
    second = start()
    time.sleep(1)  # for it to find the first one's mark
    assert second.poll() is None
    assert [x.communicate("\n", 60)[0] for x in (first, second)] == ["toy\n"] * 2


@pytest.mark.extended
def test_a_process_that_had_to_be_killed_has_failed(start, held):
    process = at_work(start())
    process.kill()
    process.wait()
    assert len(verdicts.stored({"the MX matmul": backends.FORWARD})) == 1
    with pytest.warns(RuntimeWarning, match="an earlier process ended or hung"):
        assert toy.chosen().backend == "xla" and not held


@pytest.mark.extended
@pytest.mark.parametrize("where", ["main", "thread"])
def test_ctrl_c_is_no_verdict(where, start, held):
    process = at_work(start(where))
    process.send_signal(signal.SIGINT)
    # Python may crash on exit if any daemon thread is inside a trace, but only after `atexit`.
    assert process.wait(60) == -signal.SIGINT or where == "thread"
    assert toy.chosen().backend == "toy" and len(held) == 1
