"""The benchmark for a real TPU, run through once in the interpreter."""

import pytest

from benchmarks import grouped_matmul_calls, timing


@pytest.mark.interpreted
def test_the_tpu_benchmark_runs_every_entrant(monkeypatch, capsys):
    from benchmarks import grouped_matmul_tpu

    monkeypatch.setattr(grouped_matmul_calls, "QUEUED_CALLS", 1)
    monkeypatch.setattr(timing, "race", lambda timers: {name: timers[name]() for name in timers})
    tiny = grouped_matmul_calls.Sizes(k=128, n=128, experts=2, prefill_rows=16, decode_rows=8)
    grouped_matmul_tpu.main(tiny, interpret=True)
    assert capsys.readouterr().out.count("target") == 1
