"""The benchmarks for real chips, run through once in the interpreters."""

import importlib

import pytest

from benchmarks import grouped_matmul_calls, timing


@pytest.mark.interpreted
@pytest.mark.parametrize(("platform", "targets"), [("tpu", 1)])
def test_every_entrant_runs_and_every_target_is_reported(platform, targets, monkeypatch, capsys):
    monkeypatch.setattr(grouped_matmul_calls, "QUEUED_CALLS", 1)
    monkeypatch.setattr(timing, "race", lambda timers: {name: timers[name]() for name in timers})
    tiny = grouped_matmul_calls.Sizes(k=128, n=128, experts=2, prefill_rows=16, decode_rows=8)
    importlib.import_module(f"benchmarks.grouped_matmul_{platform}").main(tiny, interpret=True)
    assert capsys.readouterr().out.count("target") == targets
