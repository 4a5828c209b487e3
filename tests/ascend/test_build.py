"""Building the handlers, and their cache."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jaxaclnn.ascend import build

ROOT = Path(__file__).parents[2]
TO_OUTPUT = 'while [ "$1" != -o ]; do shift; done'  # leaves the output's path in $2


def compiler(folder, script):
    """Settings for an empty cache and a compiler that logs each run before `script`."""
    path = folder / "c++"
    path.write_text(f'#!/bin/sh\necho "$@" >> {shlex.quote(str(folder / "log"))}\n{script}\n')
    path.chmod(0o755)
    return {"CXX": shlex.quote(str(path)), "JAXACLNN_CACHE_DIR": str(folder / "cache")}


def runs(folder):
    return (folder / "log").read_text().splitlines()


@pytest.fixture
def use(monkeypatch, tmp_path):
    def use(script=f'{TO_OUTPUT}; touch "$2"'):
        for name, value in compiler(tmp_path, script).items():
            monkeypatch.setenv(name, value)

    return use


@pytest.fixture
def built(ascend_cache, monkeypatch):
    monkeypatch.setenv("JAXACLNN_CACHE_DIR", str(ascend_cache))
    return build.library()


def test_nothing_of_cann_is_linked(built):
    needed = subprocess.run(["nm", "-Du", built], capture_output=True, text=True, check=True).stdout
    assert "dlopen" in needed and " acl" not in needed


def test_two_processes_at_once_compile_once(built, tmp_path):
    """The compiler writes half of the library, and dawdles before it writes the whole."""
    source = shlex.quote(str(built))
    script = f'{TO_OUTPUT}; head -c 9999 {source} > "$2"; sleep 4; cat {source} > "$2"'
    settings = compiler(tmp_path, script)
    command = [sys.executable, "-m", "jaxaclnn.ascend"]
    options = {"cwd": ROOT, "env": os.environ | settings, "stdout": subprocess.PIPE, "text": True}
    both = [subprocess.Popen(command, **options) for _ in range(2)]
    (path,) = {Path(process.communicate()[0].strip()) for process in both}
    assert [process.returncode for process in both] == [0, 0] and len(runs(tmp_path)) == 1
    assert set(path.parent.iterdir()) == {path, path.with_suffix(".lock")}
    assert path.read_bytes() == built.read_bytes()


def test_the_cache_is_keyed_by_source_and_ffi_version(use, monkeypatch, tmp_path):
    use()
    first = build.library()
    assert build.library() == first and len(runs(tmp_path)) == 1
    assert f"-I{jax.ffi.include_dir()}" in runs(tmp_path)[0]

    header = tmp_path / "include/xla/ffi/api/c_api.h"
    header.parent.mkdir(parents=True)
    header.write_text("#define XLA_FFI_API_MAJOR 0\n#define XLA_FFI_API_MINOR 2\n")
    monkeypatch.setenv("JAXACLNN_FFI_INCLUDE_DIR", str(tmp_path / "include"))
    older = build.library()
    assert "ffi0.2" in older.name and f"-I{tmp_path}/include" in runs(tmp_path)[1]

    monkeypatch.setattr(build, "SOURCE", header)
    assert len({first, older, build.library()}) == len(runs(tmp_path)) == 3
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build.library().exists()


def test_a_failed_build_shows_the_compilers_words_and_leaves_no_library(use, tmp_path):
    use(f'{TO_OUTPUT}; touch "$2"; echo "too old" >&2; exit 1')
    with pytest.raises(build.Unavailable, match="failed:\ntoo old"):
        build.library()
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".lock"]


@pytest.mark.parametrize(
    ("setting", "reason"),
    [("JAXACLNN_FFI_INCLUDE_DIR", "headers are not in"), ("JAXACLNN_CACHE_DIR", "cannot be built")],
)
def test_a_bad_directory(use, setting, reason, monkeypatch, tmp_path):
    use()
    monkeypatch.setenv(setting, str(tmp_path / "c++" / "inside a file"))
    with pytest.raises(build.Unavailable, match=reason):
        build.library()
