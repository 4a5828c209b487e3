"""The last commit, installed and run as a user would."""

import subprocess

import pytest

from tests.manual import ROOT

pytestmark = pytest.mark.extended


def test_a_wheel_and_a_git_url_work_with_a_compiler_and_without():
    subprocess.run([ROOT / "scripts/check-install"], check=True)
