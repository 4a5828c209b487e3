"""Tests that run the TPU's and the GPU's real compilers, with neither chip there."""

from pathlib import Path

import pytest

import benchmarks.compilers  # noqa: F401 (it sets libtpu's variables before a back end starts)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.stand_in("compiler"))
