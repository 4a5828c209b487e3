"""The package's layering, its use of JAX, and the examples in its docstrings and its manual."""

import ast
import doctest
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxaclnn
from jaxaclnn import aclnn
from tests import manual

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "jaxaclnn"
OPERATORS = ("attention", "moe", "mx", "exchange")
# A package may import from the levels before its own. `errors` comes before them all.
LEVELS = [("core",), ("dispatch",), ("ffi", "pallas", "vendor"), ("ascend",), OPERATORS]
LEVELS += [("layers",), ("aclnn",), ("precompile", "models"), ("demo", "selfcheck")]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (name.split(".")[1] for name in names if name.startswith("jaxaclnn."))


def test_packages_import_only_from_lower_levels():
    assert {folder.parent.name for folder in PACKAGE.glob("*/__init__.py")} <= set(LEVEL)
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).with_suffix("").parts[0]
        for other in set(imported_parts(path)) & set(LEVEL) - {own}:
            assert LEVEL[other] < LEVEL.get(own, 0), f"{path} imports {other}"


PRIVATE = re.compile(r"\bjax(\.\w+)*\._(?!_)|\bjaxlib\.\w")


def jax_names(tree):
    """The dotted names that a module imports, uses through its imports, or spells in a string."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    yield from imported.values()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            yield f"{imported.get(first, first)}.{rest}"
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def files_where(holds, *folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return {str(path.relative_to(ROOT)) for path in paths if holds(ast.parse(path.read_text()))}


def test_private_jax_names_stand_only_in_compat():
    def has_private_name(tree):
        return any(map(PRIVATE.search, jax_names(tree)))

    found = files_where(has_private_name, "jaxaclnn", "tests", "benchmarks")
    assert found == {"jaxaclnn/core/compat.py", "tests/compat.py", "benchmarks/compat.py"}


def test_jax_versions_are_tested_only_in_compat():
    def reads_the_version(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.JoinedStr):
                node.values = []  # a message may name it
        return any(re.match(r"jax(lib)?\.(__)?version", name) for name in jax_names(tree))

    assert files_where(reads_the_version, "jaxaclnn") == {"jaxaclnn/core/compat.py"}


@pytest.mark.parametrize("gone", ["module", "attribute"])
def test_importing_and_an_xla_call_survive_a_missing_private_name(gone):
    program = f"""
import importlib, re, sys, types
import jax, numpy as np
from jax.experimental import checkify

usual, missed = importlib.import_module, []

def renamed(name, package=None):
    caller = sys._getframe(1).f_globals["__name__"]
    if not (caller.startswith(("jaxaclnn", "tests")) and re.match({PRIVATE.pattern!r}, name)):
        return usual(name, package)
    missed.append(caller)
    if {gone!r} == "module":
        raise ModuleNotFoundError(name)
    return types.ModuleType(name)

importlib.import_module = renamed
import jaxaclnn
import tests.attention.harness, tests.moe.harness, tests.mx.harness

x = np.ones((4, 1, 8), "f4")
attend = jax.jit(lambda cu: jaxaclnn.varlen_attention(x, x, x, cu, implementation="xla"))
np.testing.assert_allclose(attend(np.int32([0, 1, 4])), x, 1e-6)
assert "jaxaclnn.core.compat" in missed
error, _ = checkify.checkify(attend)(np.int32([0, 3, 2]))
assert "cu_seqlens_q" in error.get()
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def test_importing_starts_no_back_end_and_loads_no_extra():
    program = """
import sys, jax, jaxaclnn
jax.config.update("jax_num_cpu_devices", 3)  # raises once a back end has started
assert not {"jaxaclnn.demo", "jaxaclnn.models", "optax", "tqdm", "tokenizers"} & set(sys.modules)
assert "jax.experimental.pallas.mosaic_gpu" not in sys.modules
"""
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True, cwd=ROOT)


PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jaxaclnn, aclnn)
    for name in module.__all__
}


@pytest.mark.parametrize("name", [name for name, x in PUBLIC.items() if ">>>" in x.__doc__])
def test_docstring_example(name):
    names = {"jax": jax, "jnp": jnp, "jaxaclnn": jaxaclnn, "aclnn": aclnn}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, "", 0)
    assert doctest.DocTestRunner().run(example).failed == 0


def without_peers(page):
    return [block for block in manual.examples(page) if not manual.needs_peers(block)]


# tests/models runs that page's, on a folder in place of its download.
WITH_EXAMPLES = [x for x in manual.PAGES if without_peers(x) and x.name != "models.md"]


@pytest.mark.extended
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda x: x.name)
def test_manual_example(page):
    manual.run(without_peers(page))
