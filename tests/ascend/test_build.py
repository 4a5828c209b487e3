"""Building the handlers."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.extended


def build(**settings):
    command = [sys.executable, "-m", "jaxaclnn.ascend"]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)


def test_the_command_builds_a_library_that_links_nothing_of_cann(ascend_cache):
    command = ["nm", "-Du", build(JAXACLNN_CACHE_DIR=str(ascend_cache)).stdout.strip()]
    needed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "dlopen" in needed and " acl" not in needed


def test_the_command_says_what_is_missing(tmp_path):
    done = build(JAXACLNN_CACHE_DIR=str(tmp_path), CXX="no-such-compiler")
    assert done.returncode == 1 and "there is no C++ compiler 'no-such-compiler'" in done.stderr
