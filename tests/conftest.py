import os
import subprocess

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from jaxaclnn.core import compat
from jaxaclnn.dispatch.trials import verdicts
from jaxaclnn.dispatch.trials.trial import Verdict
from tests import sampling
from tests.ascend import harness as ascend
from tests.dispatch import trials
from tests.sampling import stand_in_of

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share one GPU
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

pytest.register_assert_rewrite("tests.support")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--sample",
        choices=("usual", "all", "thin"),
        default="usual",
        help="usual: a sample of the slow kinds; thin: of the others too; all: every test",
    )
    parser.addoption("--seed", help="decides the samples; by default, the last commit's files do")


def pytest_configure(config):
    if config.option.seed is None:
        command = ["git", "rev-parse", "--short=8", "HEAD^{tree}"]
        found = subprocess.run(command, cwd=config.rootpath, capture_output=True, text=True)
        config.option.seed = found.stdout.strip() or "0"


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line(f"samples drawn with --seed={config.option.seed}")


def pytest_collection_modifyitems(config, items):
    for item in filter(stand_in_of, items):
        item.add_marker(pytest.mark.extended)

    wanted = set(filter(_can_run, items))
    if config.option.sample != "all":
        wanted = sampling.draw(wanted, config.option.seed, thin=config.option.sample == "thin")
    config.hook.pytest_deselected(items=[item for item in items if item not in wanted])

    # Optimized tests go first in their file, or they could get another's unoptimized program.
    files = list(dict.fromkeys(item.path for item in items))
    items[:] = sorted(
        (item for item in items if item in wanted),
        key=lambda item: (files.index(item.path), not _is_optimized(item)),
    )


def _can_run(item):
    kind = stand_in_of(item)
    if kind == "interpreter" and not compat.HAS_INTERPRETERS:
        return False  # older interpreters lack instructions, and do not raise on a race
    # Both run on the CPU; an accelerator runs its own kernels instead.
    return kind not in ("interpreter", "ascend") or jax.default_backend() == "cpu"


def _in_full(config):
    return config.option.sample == "all" or jax.default_backend() != "cpu"


def _is_optimized(item):
    if item.get_closest_marker("optimized"):
        return True
    # An interpreter's machine code says nothing about the chip's.
    return _in_full(item.config) and stand_in_of(item) != "interpreter"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """LLVM's optimizer would take a third of the tests' time."""
    jax.config.update("jax_disable_most_optimizations", not _is_optimized(item))


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    beyond = pyfuncitem.get_closest_marker("beyond_ascend")
    if not beyond or stand_in_of(pyfuncitem) != "ascend":
        return (yield)
    with pytest.raises(NotImplementedError, match=f"cannot run on 'ascend': .*{beyond.args[0]}"):
        yield
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A host with one accelerator cannot make the meshes that the CPU's eight devices can."""
    try:
        return (yield)
    except ValueError as error:
        if jax.default_backend() != "cpu" and str(error).startswith("Number of devices"):
            pytest.skip(str(error))
        raise


@pytest.fixture(scope="session")
def ascend_cache(tmp_path_factory):
    """One directory for all of a run's workers, so that nothing is built twice."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def cann(ascend_cache):
    return ascend.build_standin(ascend_cache)


@pytest.fixture
def standin(cann, ascend_cache):
    with ascend.watched(cann, ascend_cache) as hooks:
        yield hooks


@pytest.fixture(autouse=True)
def _on_ascend_if_marked(request):
    if stand_in_of(request.node) == "ascend":
        request.getfixturevalue("standin")


@pytest.fixture
def passed_trials(monkeypatch):
    """Every kernel is taken as if it had passed."""
    monkeypatch.setattr(verdicts, "verdict_on", lambda *_: Verdict())


@pytest.fixture(autouse=True)
def _few_trials_in_a_sample(request):
    """Nearly every test has variants of its own, and the trials have their own tests."""
    if not _in_full(request.config) and "no_verdicts" not in request.fixturenames:
        request.getfixturevalue("passed_trials")


@pytest.fixture
def no_verdicts(monkeypatch, tmp_path):
    """A process and a folder that know no verdict, and whose own do not outlast the test."""
    monkeypatch.setattr(verdicts, "cache_directory", lambda: tmp_path)
    trials.forget(monkeypatch)
    yield tmp_path / "trials"
    jax.clear_caches()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    """Each program holds memory maps, of which a process may have only so many."""
    yield
    jax.clear_caches()
