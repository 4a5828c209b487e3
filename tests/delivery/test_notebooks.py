"""Each notebook runs to its end, and its own assertions hold."""

import subprocess
import sys

import pytest

from tests.manual import ROOT

pytestmark = [pytest.mark.extended, pytest.mark.costly]


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda x: x.stem)
def test_a_notebook_runs(path):
    subprocess.run([sys.executable, ROOT / "scripts/run-notebooks", path], check=True)
