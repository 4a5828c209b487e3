"""Tests that build programs for TPUs and GPUs, with neither chip there."""

from pathlib import Path

import pytest

from benchmarks import compilers


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.optimized)
            chip = item.callspec.params.get("chip") if hasattr(item, "callspec") else None
            is_for_tpu = item.path.stem.endswith("_tpu") or chip in compilers.TPUS
            if not is_for_tpu:  # those are quick enough to need no sample
                item.add_marker(pytest.mark.stand_in("compiler"))
