"""Turns the CPU into an Ascend device whose CANN is the stand-in under standin/."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import shlex
import subprocess
from pathlib import Path

import jax
import pytest

from jaxaclnn.ascend import plugin
from tests import compat

SOURCES = sorted(Path(__file__).with_name("standin").iterdir())
LIBRARIES = ("libascendcl.so", "libnnopbase.so", "libopapi.so")
COMPILER = shlex.split(os.environ.get("CXX", "c++"))

# Joins a shared suite. `@pytest.mark.beyond_ascend(reason)` says that a case must be refused there.
ASCEND = pytest.param("ascend", id="ascend", marks=pytest.mark.stand_in("ascend"))


def beyond(reason, *values):
    """A test's parameters that the Ascend back end must refuse."""
    return pytest.param(*values, marks=pytest.mark.beyond_ascend(reason))


# Part of jit's cache key, so that neither platform is handed the other's programs.
_world = jax.make_user_context(None)


def build_standin(cache, *flags):
    """A directory that holds the stand-in under the names of CANN's libraries."""
    text = b"".join(source.read_bytes() for source in SOURCES) + repr(flags).encode()
    folder = cache / f"standin-{hashlib.sha256(text).hexdigest()[:16]}"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / LIBRARIES[-1]).exists():
            # One unit, since the standard headers take most of the time.
            unit = "".join(f'#include "{x}"\n' for x in SOURCES if x.suffix == ".cc")
            command = [*COMPILER, "-std=c++17", "-O1", "-shared", "-fPIC", *flags, "-xc++", "-"]
            command += ["-Wl,-Bsymbolic", "-o", folder / "standin.so"]
            subprocess.run(command, input=unit, text=True, check=True)
            for name in LIBRARIES:
                (folder / name).symlink_to("standin.so")
    return folder


def forget():
    """Makes the library load CANN and probe it anew."""
    plugin._load.cache_clear()
    plugin._probe_failure.cache_clear()


class Standin:
    """The stand-in's hooks."""

    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.library.standin_calls.restype = self.library.standin_faults.restype = ctypes.c_char_p
        self.fail_at = self.library.standin_fail_at

    def lack(self, operator):
        self.library.standin_lack(operator.encode())

    def calls(self):
        """The operators that were planned since the last time."""
        return self.library.standin_calls().decode().splitlines()

    def faults(self):
        """The leaks and misuses since the last time."""
        return self.library.standin_faults().decode().splitlines()


@contextlib.contextmanager
def ascend_device(cann, cache, *, lowers_for="ascend", world="standin"):
    client = jax.devices("cpu")[0].client
    with pytest.MonkeyPatch.context() as patch, _world(world):
        compat.add_platform(patch, "ascend", client, lowers_for)
        patch.setenv("JAXACLNN_CANN_LIBRARY_DIR", str(cann))
        patch.setenv("JAXACLNN_CACHE_DIR", str(cache))
        patch.setenv("JAXACLNN_DISABLE", "cpu")  # the device is a CPU underneath
        try:
            yield patch
        finally:
            compat.forget_platforms()


@contextlib.contextmanager
def _quick_compiles():
    """The arithmetic is the stand-in's, so optimising the code around it only costs time."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


@contextlib.contextmanager
def watched(cann, cache):
    """`ascend_device`, with its probes done, which fails if anything was leaked or misused."""
    with ascend_device(cann, cache) as patch, _quick_compiles():
        assert not any(plugin.obstacles().values()), plugin.obstacles()
        # The shared suites export with the default options.
        compat.export_by_default(patch, "ascend", plugin.OPERATORS)
        standin = Standin(cann / LIBRARIES[0])
        standin.calls()
        try:
            yield standin
        finally:
            standin.fail_at(0)
            standin.lack("")
            for array in jax.live_arrays():  # a call that is still running owns descriptors
                with contextlib.suppress(jax.errors.JaxRuntimeError):
                    array.block_until_ready()
            faults = standin.faults()
        assert not faults
