"""What CI runs of the slow back ends."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxaclnn.core import compat
from jaxaclnn.dispatch import chips

OPERATORS = ("attention", "moe", "mx")
# Prints each test that is left to run, with the promises that it checks.
REPORTER = """
import sys, pytest

class Reporter:
    def pytest_collection_finish(self, session):
        for item in session.items:
            marks = item.iter_markers("sampled")
            promises = [n for mark in marks for n in mark.kwargs.get("promises", ())]
            print("test", item.nodeid, *promises, sep="\\t")

sys.exit(pytest.main(sys.argv[1:], [Reporter()]))
"""

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(not chips.traced_for().is_cpu, reason="samples are for stand-ins"),
]


def sample(seed):
    command = [sys.executable, "-c", REPORTER, "--collect-only", "-q", "-m", "stand_in"]
    command += [f"--seed={seed}", *(f"tests/{name}" for name in OPERATORS)]
    alone = {name: x for name, x in os.environ.items() if not name.startswith("PYTEST_")}
    root = Path(__file__).parents[1]
    printed = subprocess.run(
        command, cwd=root, env=alone, capture_output=True, text=True, check=True
    ).stdout
    assert f"--seed={seed}" in printed
    rows = (line.split("\t") for line in printed.splitlines() if line.startswith("test\t"))
    return {name: set(map(int, promises)) for _, name, *promises in rows}


def test_each_back_end_gets_every_promise_and_the_rest_rotates():
    backends = ["ascend", *["pallas_tpu", "pallas_gpu", "pallas_ampere"] * compat.HAS_INTERPRETERS]
    samples = sample("one"), sample("other")
    assert samples[0].keys() != samples[1].keys()
    for tests, operator, backend in itertools.product(samples, OPERATORS, backends):
        own = [x for name, x in tests.items() if f"/{operator}/" in name and backend in name]
        assert set().union(*own) == set(range(1, 8)), (operator, backend)
