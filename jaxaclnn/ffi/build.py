"""Compiles handlers on this machine, since a runtime refuses those built for a newer FFI."""

import os
import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax

from jaxaclnn.core.folders import PACKAGE

FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-w")


class Unavailable(Exception):
    """A piece that a native back end needs is missing; the message names it."""


class Unit(NamedTuple):
    """Sources that are compiled as one, so that their headers are read once."""

    sources: tuple[Path, ...]
    flags: tuple[str, ...]


class Recipe(NamedTuple):
    """How to build one shared library."""

    name: str
    units: tuple[Unit, ...]
    headers: tuple[Path, ...] = ()
    link_flags: tuple[str, ...] = ()


def compiler() -> list[str]:
    """The command that runs it."""
    try:
        command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise Unavailable(f"CXX is not a command: {error}") from error
    if (program := shutil.which(command[0])) is None:
        raise Unavailable(f"there is no C++ compiler {command[0]!r}; install one, or set CXX")
    return [program, *command[1:]]


def include_directory() -> Path:
    return Path(os.environ.get("JAXACLNN_FFI_INCLUDE_DIR") or jax.ffi.include_dir())


def ffi_version() -> str:
    header = include_directory() / "xla/ffi/api/c_api.h"
    text = header.read_text() if header.is_file() else ""
    version = re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", text)
    if len(version) != 2:
        where = include_directory()
        raise Unavailable(f"XLA's FFI headers are not in {where}; set JAXACLNN_FFI_INCLUDE_DIR")
    return ".".join(version)


def unit_arguments(unit: Unit) -> list[str]:
    """All but the output. Sources include one another by their paths in the package."""
    earlier = [word for source in unit.sources[:-1] for word in ("-include", str(source))]
    return [*FLAGS, *unit.flags, f"-I{PACKAGE}", *earlier, str(unit.sources[-1])]


def build(recipe: Recipe, scratch: Path) -> Path:
    """Compiles the units side by side, and links them into a file in `scratch`."""
    command, library = compiler(), scratch / f"{recipe.name}.so"
    objects = [str(scratch / f"{number}.o") for number in range(len(recipe.units))]

    def compile_unit(unit: Unit, output: str) -> None:
        _run([*command, f"-I{include_directory()}", *unit_arguments(unit), "-c", "-o", output])

    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_unit, recipe.units, objects))
    _run([*command, "-shared", *objects, "-o", str(library), *recipe.link_flags])
    return library


def _run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        raise Unavailable(f"{shlex.join(command)} failed:\n{done.stderr[-2000:]}")
