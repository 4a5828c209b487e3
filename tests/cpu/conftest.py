"""Sends the "cpu" back end's calls to a driver, so that any build meets the operators' oracles."""

import functools
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from jaxaclnn import precompile
from jaxaclnn.ffi.cpu.kernels import Kernels, Loaded
from tests.cpu.driver import BUILDS, Driver
from tests.support import assert_same_bits

# What a kernel must not trust, although our Python code has put all but the last in order.
POSITIONS = ("query_offsets", "key_offsets", "start", "stop", "diagonal", "offsets", "row_index")
POSITIONS += ("page_table", "key_counts", "slots")
_current = types.SimpleNamespace(drivers={}, rng=None)
# XLA runs independent calls side by side, and a driver has one pair of pipes.
_turn = threading.Lock()


def _spoiled(positions, rng):
    wild = rng.choice([-(2**31), -1, 0, 1, 2**31 - 1], positions.shape)
    near = rng.integers(-9, max(int(positions.max(initial=0)), 0) + 9, positions.shape)
    choice = rng.choice(3, positions.shape, p=rng.dirichlet([4, 1, 1]))
    return np.choose(choice, [positions, wild, near]).astype(positions.dtype)


def _run(operator, name, outputs, options, inputs):
    driver, rng = _current.drivers[operator], _current.rng
    inputs = {key: np.asarray(x) for key, x in inputs.items() if x is not None}
    with _turn:
        alone = driver.run(name, inputs, outputs, options, threads=1)
        assert_same_bits(driver.run(name, inputs, outputs, options, rng.integers(2, 9)), alone)
        for _ in range(2):  # any result will do, but for a hang or a stray access
            bad = {key: _spoiled(inputs[key], rng) for key in POSITIONS if key in inputs}
            driver.run(name, inputs | bad, outputs, options, threads=3)
    return alone


def _loaded(kernels):
    def call(name, inputs, outputs, options):
        return jax.pure_callback(
            lambda arrays: _run(kernels.name, name, outputs, options, arrays), outputs, inputs
        )

    return Loaded(None, call)


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Gives each operator's driver for a build's name."""

    @functools.cache
    def built(name):
        build, folder = BUILDS[name][0], tmp_path_factory.mktemp(name)
        with ThreadPoolExecutor() as pool:
            return dict(
                pool.map(lambda x: (x.name, Driver(build.program(x, folder))), precompile.KERNELS)
            )

    return built


@pytest.fixture(
    params=[
        pytest.param(name, marks=[] if in_ci else [pytest.mark.slow])
        for name, (_, in_ci) in BUILDS.items()
    ]
)
def on_driver(request, built, monkeypatch):
    """Each call runs on one thread and on several, to the same bits, and with bad positions."""
    monkeypatch.setattr(Kernels, "refusal", lambda *_: None)
    monkeypatch.setattr(Kernels, "loaded", _loaded)
    _current.drivers, _current.rng = built(request.param), np.random.default_rng(0)
    yield
    for driver in _current.drivers.values():
        driver.close()
