"""Building a library once, and finding it again."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jaxaclnn.ffi import cache, register
from jaxaclnn.ffi.build import Recipe, Unavailable, Unit

TO_OUTPUT = 'while [ "$1" != -o ]; do shift; done'  # leaves the output's path in $2
WRITES = f'{TO_OUTPUT}; echo "a whole library" > "$2"'


@pytest.fixture
def recipe(tmp_path):
    for name in ("toy.cc", "toy.h"):
        (tmp_path / name).write_text("// the first version\n")
    return Recipe("toy", (Unit((tmp_path / "toy.cc",), ("-O1",)),), (tmp_path / "toy.h",))


@pytest.fixture
def use(monkeypatch, tmp_path):
    """Sets up an empty cache, and a compiler that logs each run before `script`."""

    def use(script=WRITES, name="my c++"):
        path = tmp_path / name
        path.write_text(f'#!/bin/sh\necho "$@" >> {shlex.quote(str(tmp_path / "log"))}\n{script}\n')
        path.chmod(0o755)
        monkeypatch.setenv("CXX", shlex.quote(str(path)))
        monkeypatch.setenv("JAXACLNN_CACHE_DIR", str(tmp_path / "cache"))

    return use


def compiles(folder):
    return [line for line in (folder / "log").read_text().splitlines() if " -c " in line]


def test_a_build_is_announced_in_one_line_and_happens_once(use, recipe, tmp_path, capsys):
    use()
    assert cache.library(recipe) == cache.library(recipe) and len(compiles(tmp_path)) == 1
    assert capsys.readouterr() == ("", f"jaxaclnn: compiling toy once, into {tmp_path}/cache\n")
    assert f"-I{jax.ffi.include_dir()}" in compiles(tmp_path)[0]


def test_two_processes_at_once_compile_once(use, tmp_path):
    use(f'{TO_OUTPUT}; echo "half" > "$2"; sleep 2; echo "a whole library" > "$2"')
    command = [sys.executable, "-m", "jaxaclnn.ascend"]
    both = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    (path,) = {Path(process.communicate()[0].strip()) for process in both}
    assert [process.returncode for process in both] == [0, 0] and len(compiles(tmp_path)) == 1
    assert sorted(file.suffix for file in path.parent.iterdir()) == [".lock", ".so"]
    assert path.read_text() == "a whole library\n"


def test_whatever_could_change_a_library_changes_its_name(use, recipe, monkeypatch, tmp_path):
    use()
    paths = [cache.library(recipe)]
    for name in ("toy.cc", "toy.h"):
        (tmp_path / name).write_text("// the second version\n")
        paths.append(cache.library(recipe))
    paths.append(cache.library(recipe._replace(units=(recipe.units[0]._replace(flags=("-O2",)),))))
    use(name="another c++")
    paths.append(cache.library(recipe))

    header = tmp_path / "include/xla/ffi/api/c_api.h"
    header.parent.mkdir(parents=True)
    header.write_text("#define XLA_FFI_API_MAJOR 0\n#define XLA_FFI_API_MINOR 2\n")
    monkeypatch.setenv("JAXACLNN_FFI_INCLUDE_DIR", str(tmp_path / "include"))
    paths.append(cache.library(recipe))
    assert "ffi0.2" in paths[-1].name and f"-I{tmp_path}/include" in compiles(tmp_path)[-1]
    assert len(set(paths)) == len(compiles(tmp_path)) == 6


def test_a_cached_library_needs_no_compiler(use, recipe, monkeypatch):
    use()
    path = cache.library(recipe)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert cache.library(recipe) == path
    with pytest.raises(Unavailable, match=r"there is no C\+\+ compiler 'no-such-compiler'"):
        cache.library(recipe._replace(name="another"))


def test_a_failed_build_shows_the_compilers_words_and_leaves_no_library(use, recipe, tmp_path):
    use(f'{WRITES}; echo "too old" >&2; exit 1')
    with pytest.raises(Unavailable, match="failed:\ntoo old"):
        cache.library(recipe)
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".lock"]


def test_a_damaged_library_is_never_returned_and_is_built_again(use, recipe):
    use()
    path = cache.library(recipe)
    os.truncate(path, 7)
    with pytest.raises(Unavailable, match="is damaged; it has been removed"):
        cache.library(recipe)
    assert cache.library(recipe).read_text() == "a whole library\n"


def test_a_library_that_does_not_load(use, recipe):
    use()
    with pytest.raises(Unavailable, match=r"the library does not load: .*toy"):
        register.load(cache.library(recipe))


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    [
        ("JAXACLNN_FFI_INCLUDE_DIR", "toy.cc/inside", "headers are not in"),
        ("JAXACLNN_CACHE_DIR", "toy.cc/inside", "must name a folder that can be written"),
        ("CXX", "'unclosed", "CXX is not a command"),
    ],
)
def test_a_bad_setting(use, recipe, setting, value, reason, monkeypatch, tmp_path):
    use()
    monkeypatch.setenv(setting, str(tmp_path / value))
    with pytest.raises(Unavailable, match=reason):
        cache.library(recipe)
