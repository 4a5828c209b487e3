"""Compiles the handlers on this machine, since a runtime refuses those built for a newer FFI."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax

SOURCE = Path(__file__).with_name("handler.cc")
_FLAGS = ("-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-w")


class Unavailable(Exception):
    """A piece that the Ascend back end needs is missing; the message names it."""


def library() -> Path:
    """The compiled handlers, built now unless they are in the cache."""
    import fcntl  # not on Windows, where the package must still import

    include = Path(os.environ.get("JAXACLNN_FFI_INCLUDE_DIR") or jax.ffi.include_dir())
    try:
        path = _cache_directory() / _file_name(include)
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with path.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # a job's processes all get here at once
                if not path.exists():
                    _compile(include, path)
    except OSError as error:
        raise Unavailable(f"the handlers cannot be built: {error}") from error
    return path


def _cache_directory() -> Path:
    if chosen := os.environ.get("JAXACLNN_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxaclnn"


def _file_name(include: Path) -> str:
    header = include / "xla/ffi/api/c_api.h"
    text = header.read_text() if header.is_file() else ""
    version = re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", text)
    if len(version) != 2:
        raise Unavailable(f"XLA's FFI headers are not in {include}; set JAXACLNN_FFI_INCLUDE_DIR")
    digest = hashlib.sha256(SOURCE.read_bytes() + " ".join(_FLAGS).encode()).hexdigest()
    return f"handler-{digest[:16]}-ffi{'.'.join(version)}-{platform.machine()}.so"


def _compile(include: Path, path: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(compiler[0]) is None:
        raise Unavailable(f"there is no C++ compiler {compiler[0]!r}; install one, or set CXX")
    # Renamed when complete, so that no process ever loads half a file.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        partial = Path(scratch, path.name)
        command = [*compiler, *_FLAGS, f"-I{include}", str(SOURCE), "-o", str(partial), "-ldl"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode != 0:
            raise Unavailable(f"{shlex.join(command)} failed:\n{done.stderr[-2000:]}")
        partial.replace(path)
