"""The benchmark for real chips, with an interpreted kernel and a plain dot in the peer's place."""

import functools

import pytest

from benchmarks import mx_matmul_kernels as benchmark
from benchmarks import timing
from jaxaclnn import TpuMXTiles


@pytest.mark.interpreted
def test_every_entrant_is_timed_and_reported(monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "CALLS", 2)
    monkeypatch.setattr(timing, "race", functools.partial(timing.race, rounds=1))
    tiles = TpuMXTiles(128, 128, 256, interpret=True)
    platform = benchmark.GPU._replace(
        backend="pallas_tpu_interpret",
        sweep=[tiles],
        peer=lambda _, acc, a, b: benchmark.bare_dot(acc, a.T, b),
    )
    benchmark.main(platform, k=64, m=128)
    report = capsys.readouterr().out
    assert report.count("TFLOP/s") == 5 and "target >= 1" in report and str(tiles) in report
