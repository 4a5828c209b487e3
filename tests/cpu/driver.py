"""Builds an operator's kernels into a plain program, driver.cc, and sends calls to it."""

import contextlib
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxaclnn.ffi import build
from jaxaclnn.ffi.cpu.variants import VARIANTS, supported

HERE = Path(__file__).parent
TIMEOUT = 300  # seconds, for each call
TYPES = {"float16": 3, "bfloat16": 4, "float32": 5, "int32": 2, "uint32": 2}  # as in call.h
TYPES |= dict.fromkeys(
    ["bool", "int8", "uint8", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"], 1
)


class Build(NamedTuple):
    variant: str
    compiler: str
    flags: tuple = ()  # after the kernels' own
    runner: tuple = ()

    def program(self, kernels, folder):
        path = folder / kernels.name
        unit = kernels.unit(VARIANTS[self.variant])
        unit = unit._replace(sources=(*unit.sources, HERE / "driver.cc"))
        command = [self.compiler, *build.unit_arguments(unit), *self.flags, "-o", path]
        subprocess.run(command, check=True)
        return [*self.runner, path]


def _builds():
    """Each by its name, with whether CI runs it."""
    own = [variant.name for variant in supported()]
    stops = "-g1", "-O1", "-fno-sanitize-recover=all"
    for name in own:
        yield (
            f"{name}-gcc-asan-ubsan",
            Build(name, "g++", ("-fsanitize=address,undefined", *stops)),
            True,
        )
    # Older runtimes cannot place their shadow memory among randomized addresses.
    racing = Build(own[0], "clang++", ("-fsanitize=thread", *stops), ("setarch", "-R"))
    yield f"{own[0]}-clang-tsan", racing, True
    for name in own:
        yield f"{name}-clang", Build(name, "clang++"), False
    qemu, target = ("qemu-aarch64", "-cpu", "neoverse-n1"), "--target=aarch64-linux-gnu"
    yield "neon-gcc-qemu", Build("neon", "aarch64-linux-gnu-g++", ("-static",), qemu), True
    yield "neon-clang-qemu", Build("neon", "clang++", ("-static", target), qemu), False
    simde = "-mno-avx512f", "-isystem", str(HERE / "standin"), "-fsanitize=address", *stops
    simde += ("-D__SANITIZE_ADDRESS__",)  # as GCC does
    for name in ("avx512_bf16", "avx512"):
        yield f"{name}-clang-simde", Build(name, "clang++", simde), False


BUILDS = {name: (build, in_ci) for name, build, in_ci in _builds()}


class Driver:
    """A running program. Whatever it says on stderr, as a sanitizer would, is an error."""

    def __init__(self, command):
        self.command, self.process = command, None

    def run(self, name, inputs, outputs, options, threads):
        if self.process is None:
            self.errors = tempfile.TemporaryFile()  # noqa: SIM115
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
            self.process = subprocess.Popen(self.command, **pipes)
        settings = [word for key, value in options.items() for word in (key, float(value))]
        message = _words(name, threads, len(options), *settings, len(inputs) + len(outputs))
        for key, x in inputs.items():
            message += _describe(key, x) + b"<" + x.tobytes()
        message += b"".join(_describe(key, x) + b">" for key, x in outputs.items())
        with self._killed_if_late(self.process) as process:
            with contextlib.suppress(BrokenPipeError):  # `close` says why it ended
                process.stdin.write(message)
                process.stdin.flush()
            replies = [process.stdout.read(x.size * x.dtype.itemsize) for x in outputs.values()]
            has_answered = process.stdout.read(1) == b"k"
        if not has_answered:
            self.close()
        return {
            key: np.frombuffer(reply, x.dtype).reshape(x.shape)
            for (key, x), reply in zip(outputs.items(), replies, strict=True)
        }

    def close(self):
        if self.process is None:
            return
        process, self.process = self.process, None
        with self._killed_if_late(process):
            process.communicate()
        with self.errors:
            self.errors.seek(0)
            report = self.errors.read().decode(errors="replace")
        assert not report and process.returncode == 0, f"status {process.returncode}: {report}"

    @contextlib.contextmanager
    def _killed_if_late(self, process):
        """Pipes have no timeout of their own, but a read or a write ends with the program."""

        def kill():
            self.errors.write(f"killed after {TIMEOUT} s".encode())
            process.kill()

        timer = threading.Timer(TIMEOUT, kill)
        timer.start()
        try:
            yield process
        finally:
            timer.cancel()


def _words(*words):
    return "".join(f"{word} " for word in words).encode()


def _describe(name, x):
    return _words(name, TYPES[x.dtype.name], x.ndim, *x.shape)
