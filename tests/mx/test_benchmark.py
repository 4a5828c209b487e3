"""The benchmark for real chips, with an interpreted kernel and a plain dot in the peer's place."""

import re

import pytest

from benchmarks import mx_matmul_kernels as benchmark
from benchmarks import timing
from jaxaclnn import TpuMXTiles


@pytest.mark.stand_in("interpreter")
def test_every_entrant_is_timed_and_reported(monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "CALLS", 2)
    tiles = TpuMXTiles(128, 128, 256, interpret=True)
    times = {None: 3, "pallas_tpu_interpret": 4, "dot": 2, "xla": 12, "zeros": 5, tiles: 8}
    times |= dict(zip(benchmark.GPU.peer_settings, (7, 6, 9), strict=True))

    def race(timers):
        assert all(run() > 0 for run in timers.values())
        return {name: times[name] for name in timers}

    monkeypatch.setattr(timing, "race", race)
    platform = benchmark.GPU._replace(
        backend="pallas_tpu_interpret",
        sweep=[tiles],
        peer=lambda _, acc, a, b: benchmark.bare_dot(acc, a.T, b),
    )
    benchmark.main(platform, k=64, m=128)
    report = capsys.readouterr().out
    assert re.findall(r"([\d.]+)x ", report) == ["0.67", "4.00", "0.50", "1.50", "0.80", "0.50"]
    assert re.findall(r"target .*", report) == ["target >= 1: MISSED"]
