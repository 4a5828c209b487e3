"""The benchmark for a real TPU, run through once in the interpreter."""

import re

import pytest

from benchmarks import grouped_matmul_calls, timing


@pytest.mark.stand_in("interpreter")
def test_the_tpu_benchmark_reports_the_ratios_of_what_it_timed(monkeypatch, capsys):
    from benchmarks import grouped_matmul_tpu

    times = dict(zip(grouped_matmul_tpu.PEER_TILINGS, (9, 6, 8, 7), strict=True))
    times |= {"plain": 8, "combined": 12}

    def race(timers):
        assert all(run() > 0 for run in timers.values())
        return {name: times[name] for name in timers}

    monkeypatch.setattr(grouped_matmul_calls, "QUEUED_CALLS", 1)
    monkeypatch.setattr(timing, "race", race)
    tiny = grouped_matmul_calls.Sizes(k=128, n=128, experts=2, prefill_rows=16, decode_rows=8)
    grouped_matmul_tpu.main(tiny, interpret=True)
    report = capsys.readouterr().out
    assert re.findall(r"([\d.]+)x ", report) == ["0.75", "0.50"] * 2
    assert re.findall(r"target .*", report) == ["target >= 1: MISSED"]
