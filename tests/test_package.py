"""The package's layering, and the examples in its docstrings and its manual."""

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

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "jaxaclnn"
OPERATORS = {"attention", "moe", "mx", "exchange"}
# A package may import from the levels before its own. Top-level modules are level 0.
LEVELS = {"vendor": 1, "pallas": 1, "ascend": 2, **dict.fromkeys(OPERATORS, 3)}
LEVELS |= {"layers": 4, "aclnn": 5, "demo": 6, "selfcheck": 6}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (name.split(".")[1] for name in names if name.startswith("jaxaclnn."))


def test_packages_import_only_from_lower_levels():
    assert {folder.parent.name for folder in PACKAGE.glob("*/__init__.py")} <= set(LEVELS)
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0]
        for other in set(imported_parts(path)) & set(LEVELS) - {own}:
            assert LEVELS[other] < LEVELS.get(own, 0), f"{path} imports {other}"


def test_importing_starts_no_back_end_and_loads_no_extra():
    program = """
import sys, jax, jaxaclnn
jax.config.update("jax_num_cpu_devices", 3)  # raises once a back end has started
assert not {"jaxaclnn.demo", "optax", "tqdm", "tokenizers"} & set(sys.modules)
assert "jax.experimental.pallas.mosaic_gpu" not in sys.modules
"""
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True, cwd=ROOT)


PUBLIC = {name: getattr(module, name) for module in (jaxaclnn, aclnn) for name in module.__all__}


@pytest.mark.parametrize("name", [name for name, x in PUBLIC.items() if ">>>" in x.__doc__])
def test_docstring_example(name):
    names = {"jax": jax, "jnp": jnp, "jaxaclnn": jaxaclnn, "aclnn": aclnn}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, "", 0)
    assert doctest.DocTestRunner().run(example).failed == 0


def python_in(page):
    return "\n".join(re.findall(r"(?s)```python\n(.*?)```", page.read_text()))


@pytest.mark.parametrize("page", list(filter(python_in, PAGES)), ids=lambda page: page.name)
def test_manual_example(page):
    """Each page runs as one program, with JAX's default settings."""
    subprocess.run([sys.executable, "-c", python_in(page)], check=True, cwd=ROOT)
