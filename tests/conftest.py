import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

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
        "--all-kernels",
        action="store_true",
        help="run every interpreted and compiled kernel test, not only those marked `sampled`",
    )


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        if "interpreted" in marks and jax.__version_info__ < (0, 12):
            return False  # older interpreters lack instructions, and do not raise on a race
        slow_kind = marks & {"interpreted", "compiled"}
        return not slow_kind or "sampled" in marks or config.getoption("--all-kernels")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    """Each program holds memory maps, of which a process may have only so many."""
    yield
    jax.clear_caches()
