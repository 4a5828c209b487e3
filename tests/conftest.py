import os
import zlib

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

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


STAND_INS = ("tests/ascend/", "tests/pallas/", "tests/test_selfcheck.py")
EXAMPLES = ("tests/demo/", "tests/test_package.py::test_manual_example")


def pytest_addoption(parser):
    parser.addoption(
        "--one-in",
        type=int,
        default=1,
        help="run a fixed sample of this share of the tests, and all those against a stand-in",
    )
    parser.addoption(
        "--all-kernels",
        action="store_true",
        help="run every interpreted, compiled and ascend test, not only those marked `sampled`",
    )


def pytest_itemcollected(item):
    """Sorts tests into the Makefile's targets."""
    marks = {mark.name for mark in item.iter_markers()}
    if marks & {"interpreted", "ascend"} or item.nodeid.startswith(STAND_INS):
        item.add_marker("stand_in")
    elif item.nodeid.startswith(EXAMPLES):
        item.add_marker("example")


def pytest_collection_modifyitems(config, items):
    def drawn(item):
        # By function, since its cases share their compiles.
        return (
            zlib.crc32(item.nodeid.partition("[")[0].encode()) % config.getoption("--one-in") == 0
        )

    def wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        if "stand_in" not in marks and not drawn(item):
            return False
        if "interpreted" in marks and jax.__version_info__ < (0, 12):
            return False  # older interpreters lack instructions, and do not raise on a race
        if marks & {"interpreted", "ascend"} and jax.default_backend() != "cpu":
            return False  # both run on the CPU; an accelerator runs its own kernels instead
        if "ascend" in marks and marks & {"sampled_on_ascend", "beyond_ascend"}:
            return True
        slow_kind = marks & {"interpreted", "compiled", "ascend"}
        return not slow_kind or "sampled" in marks or config.getoption("--all-kernels")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    beyond = pyfuncitem.get_closest_marker("beyond_ascend")
    if not beyond or not pyfuncitem.get_closest_marker("ascend"):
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
    if request.node.get_closest_marker("ascend"):
        request.getfixturevalue("standin")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    """Each program holds memory maps, of which a process may have only so many."""
    yield
    jax.clear_caches()
