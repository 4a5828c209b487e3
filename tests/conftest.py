import hashlib
import os
import subprocess

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from jaxaclnn.core import compat
from tests.ascend import harness as ascend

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


ROTATING_SHARE = 8  # of the stand-in tests that are not in every sample, one in so many runs
THIN_SHARE = 6


def pytest_addoption(parser):
    parser.addoption(
        "--sample",
        choices=("usual", "all", "thin"),
        default="usual",
        help="usual: a sample of the stand-in tests; thin: of the others too; all: every test",
    )
    parser.addoption("--seed", help="decides the samples; by default the commit's hash")


def pytest_configure(config):
    if config.option.seed is None:
        command = ["git", "rev-parse", "--short=8", "HEAD"]
        found = subprocess.run(command, cwd=config.rootpath, capture_output=True, text=True)
        config.option.seed = found.stdout.strip() or "0"


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line(f"samples drawn with --seed={config.option.seed}")


def pytest_collection_modifyitems(config, items):
    def lot(name):
        return int(hashlib.sha256(f"{config.option.seed} {name}".encode()).hexdigest(), 16)

    # Of a promise's test, each back end gets one case that it does not refuse.
    keepers = {}
    for item in sorted(items, key=lambda item: lot(item.nodeid)):
        if item.get_closest_marker("promise") and not _is_refused(item):
            keepers[item.function, item.callspec.params["backend"]] = item

    def wanted(item):
        kind = _stand_in(item)
        if kind == "interpreter" and not compat.HAS_INTERPRETERS:
            return False  # older interpreters lack instructions, and do not raise on a race
        if kind in ("interpreter", "ascend") and jax.default_backend() != "cpu":
            return False  # both run on the CPU; an accelerator runs its own kernels instead
        if config.option.sample == "all":
            return True
        if not item.get_closest_marker("stand_in"):
            function = item.nodeid.partition("[")[0]  # whose cases share their compiles
            return config.option.sample == "usual" or lot(function) % THIN_SHARE == 0
        always = any(mark.args in ((), (kind,)) for mark in item.iter_markers("sampled"))
        always = always or _is_refused(item) or item in keepers.values()
        return always or lot(item.nodeid) % ROTATING_SHARE == 0

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def _stand_in(item):
    return next((mark.args[0] for mark in item.iter_markers("stand_in") if mark.args), None)


def _is_refused(item):
    return item.get_closest_marker("beyond_ascend") and _stand_in(item) == "ascend"


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    if not _is_refused(pyfuncitem):
        return (yield)
    beyond = pyfuncitem.get_closest_marker("beyond_ascend")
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
    if _stand_in(request.node) == "ascend":
        request.getfixturevalue("standin")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    """Each program holds memory maps, of which a process may have only so many."""
    yield
    jax.clear_caches()
