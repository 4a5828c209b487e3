"""With the TPU's interpreter for a chip, a model gives XLA's results whatever a kernel does."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from jaxaclnn import explain
from tests.dispatch import planted

pytestmark = [pytest.mark.stand_in("interpreter"), pytest.mark.sampled]
REPORT = r".*`python -m jaxaclnn.selfcheck`"


@pytest.mark.parametrize(
    ("fault", "which", "cause"),
    [
        ("compiler_error", "forward", "it does not compile: .*no_such_kernel"),
        ("wrong_last_row", "forward", r"result.out has 0 at \[434, 0, \d\] of \[435, 1, 8\]"),
        ("wrong_gradient", "backward", "result.key has"),
    ],
)
def test_a_faulty_pass_takes_xla(fault, which, cause, no_verdicts, monkeypatch):
    planted.install(monkeypatch, **{which: getattr(planted, fault)})
    verdict = f"its trial for attention's {which} pass failed: {cause}"
    with pytest.warns(RuntimeWarning) as heard:
        assert planted.distance_from_xla() < 1e-5
        forward, backward = explain(planted.model(), planted.WEIGHTS, planted.X)
    (warning,) = heard
    assert re.search(f"'stand_in' kernel on cpu, because {verdict}{REPORT}", str(warning.message))
    failed, other = (forward, backward) if which == "forward" else (backward, forward)
    assert failed.backend == "xla" and re.search(f"not stand_in: {verdict}", failed.reason)
    if which == "forward":
        assert other.backend == "xla" and "the forward pass does not run on it" in other.reason
    else:
        assert other.backend == "stand_in" and "passed its trial" in other.reason


def test_by_name_the_fault_shows(no_verdicts, monkeypatch):
    planted.install(monkeypatch, backward=planted.wrong_gradient)
    assert planted.distance_from_xla("stand_in") > 1e-3
    assert not no_verdicts.exists()


def test_a_crash_costs_one_run(tmp_path):
    def run():
        return subprocess.run(
            [sys.executable, "-m", "tests.dispatch.planted"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"JAXACLNN_CACHE_DIR": str(tmp_path)},
            capture_output=True,
            text=True,
            timeout=300,
        )

    assert run().returncode == -signal.SIGABRT
    second = run()
    assert second.returncode == 0 and float(second.stdout) < 1e-5, second.stderr
    assert len(re.findall(f"an earlier process ended or hung{REPORT}", second.stderr)) == 1
