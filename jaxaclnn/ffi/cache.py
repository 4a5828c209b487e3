"""Keeps built libraries in a folder that processes, and machines, may share.

A file's name says what it was built from, by which compiler, and what its own bytes hash to. That
is checked before it is loaded, because loading a damaged library can end the process.
"""

import contextlib
import hashlib
import os
import platform
import sys
import tempfile
from pathlib import Path

from jaxaclnn.core import compat
from jaxaclnn.core.folders import cache_directory
from jaxaclnn.ffi import build
from jaxaclnn.ffi.build import Recipe, Unavailable


def library(recipe: Recipe) -> Path:
    """The compiled library, built now unless it is in the cache."""
    try:
        stem = _stem(recipe)
        try:
            stem += f"-{_compiler_digest()}"
        except Unavailable:
            if not _find(stem):  # any compiler's will do, as in an image that was built elsewhere
                raise
        return _intact(_find(stem) or _add(recipe, stem))
    except OSError as error:
        raise Unavailable(
            f"the library cannot be built or read: {error}; "
            "JAXACLNN_CACHE_DIR must name a folder that can be written"
        ) from error


def _stem(recipe: Recipe) -> str:
    files = [*(source for unit in recipe.units for source in unit.sources), *recipe.headers]
    flags = build.FLAGS, [unit.flags for unit in recipe.units], recipe.link_flags
    settings = repr((flags, compat.JAXLIB_VERSION, sys.platform)).encode()
    digest = _digest(b"".join(path.read_bytes() for path in files) + settings)
    return f"{recipe.name}-ffi{build.ffi_version()}-{platform.machine()}-{digest}"


def _compiler_digest() -> str:
    """Tells compilers apart without running one, which would delay every process."""
    program, *options = build.compiler()
    status = os.stat(program)
    return _digest(repr((os.path.realpath(program), status.st_size, options)).encode())


def _find(stem: str) -> Path | None:
    return min(cache_directory().glob(f"{stem}-*.so"), default=None)


def _add(recipe: Recipe, stem: str) -> Path:
    import fcntl  # not on Windows, where the package must still import

    folder = cache_directory()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder / f"{stem}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a job's processes all get here at once
        if found := _find(stem):
            return found
        print(f"jaxaclnn: compiling {recipe.name} once, into {folder}", file=sys.stderr)
        # Renamed when complete, so that no process ever finds half a file.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = build.build(recipe, Path(scratch))
            return built.replace(folder / f"{stem}-{_digest(built.read_bytes())}.so")


def _intact(path: Path) -> Path:
    if path.stem.endswith(_digest(path.read_bytes())):
        return path
    cure = "delete it"
    with contextlib.suppress(OSError):
        path.unlink()
        cure = "it has been removed, and the next process will build it again"
    raise Unavailable(f"the cached library {path} is damaged; {cure}")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
