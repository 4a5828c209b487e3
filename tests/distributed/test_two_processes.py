"""The checks of `worker.py`, in two real processes on loopback."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.distributed import worker

pytestmark = pytest.mark.extended

PATIENCE_SECONDS = 300


def start(port, process_id, log):
    # gRPC would send even loopback traffic to a proxy that the environment names.
    environment = {key: x for key, x in os.environ.items() if not key.lower().endswith("_proxy")}
    command = [sys.executable, "-m", "tests.distributed.worker", str(port), str(process_id)]
    with log.open("w") as out:
        root = Path(__file__).parents[2]
        return subprocess.Popen(command, stdout=out, stderr=out, cwd=root, env=environment)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """The exit status and the output of each process."""
    with socket.socket() as probe:
        probe.bind((worker.LOOPBACK, 0))
        port = probe.getsockname()[1]
    folder = tmp_path_factory.mktemp("workers")
    logs = [folder / f"{number}.log" for number in range(worker.PROCESSES)]
    processes = [start(port, number, log) for number, log in enumerate(logs)]
    deadline = time.monotonic() + PATIENCE_SECONDS
    try:
        while time.monotonic() < deadline:
            statuses = [process.poll() for process in processes]
            if None not in statuses or any(statuses):  # after a failure, the other would only wait
                break
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
    return [(process.wait(), log.read_text()) for process, log in zip(processes, logs, strict=True)]


@pytest.mark.parametrize("name", [check.__name__ for check in worker.CHECKS])
def test_both_processes_pass(outcomes, name):
    outputs = [output for _, output in outcomes]
    assert all(f"passed {name}\n" in output for output in outputs), "\n".join(outputs)


def test_both_processes_end_cleanly(outcomes):
    assert [status for status, _ in outcomes] == [0] * worker.PROCESSES, outcomes
