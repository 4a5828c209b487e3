"""The package, as a user would get it."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.manual import ROOT


@pytest.mark.extended
def test_a_wheel_has_every_file_and_runs_by_itself_without_a_compiler(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    (path,) = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(path) as wheel:
        wheel.extractall(tmp_path)
        packed = set(wheel.namelist())
    files = (x for x in (ROOT / "jaxaclnn").rglob("*") if x.is_file() and x.suffix != ".pyc")
    assert {x.relative_to(ROOT).as_posix() for x in files} <= packed

    bare = {name: x for name, x in os.environ.items() if name != "CXX"}
    bare |= {"PATH": "", "JAX_PLATFORMS": "cpu", "JAXACLNN_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "jaxaclnn.selfcheck"]  # which takes the package from `cwd`
    report = subprocess.check_output(command, cwd=tmp_path, env=bare, text=True)
    assert any(x.startswith("| cpu ") and "unavailable" in x for x in report.splitlines())


@pytest.mark.slow
def test_a_wheel_and_a_git_url_install_and_work_with_a_compiler_and_without():
    subprocess.run([ROOT / "scripts/check-install"], check=True)
