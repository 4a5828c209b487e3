"""Keeps verdicts in the cache folder, which processes and machines may share.

While a kernel is at work, a ".running" file holds the verdict that it ended its process. Whoever
holds the trial also holds a lock, which the system frees when a process dies. So a process that
gets the lock and still finds that file knows that it is true.
"""

import atexit
import base64
import contextlib
import functools
import hashlib
import json
import os
import pickle
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxaclnn.core import compat
from jaxaclnn.core.folders import PACKAGE, cache_directory
from jaxaclnn.dispatch.backends import Registry
from jaxaclnn.dispatch.trials import trial as steps
from jaxaclnn.dispatch.trials.trial import Trial, Verdict

_ENDED = Verdict("an earlier process ended or hung in the middle of it")
_POLL_SECONDS = 0.05
_WITHOUT_KERNELS = frozenset({"__pycache__", "aclnn", "demo", "exchange", "models", "selfcheck"})
_known: dict[str, tuple[Trial, Verdict]] = {}
_one_at_a_time = threading.Lock()  # so that a crash is laid on one kernel


def verdict_on(trial: Trial, registry: Registry[Any], *, again: bool = False) -> Verdict:
    """The known or the stored one. If there is none, or if asked `again`, it holds the trial."""
    name = _name(trial, registry)
    if again or name not in _known:
        with _one_at_a_time:
            if again or name not in _known:
                _known[name] = trial, _settled(_folder() / f"{name}.json", trial, registry, again)
    return _known[name][1]


def known() -> list[Trial]:
    """The trials that this process has needed."""
    return [trial for trial, _ in _known.values()]


def stored(registries: dict[str, Registry[Any]]) -> list[Trial]:
    """The trials that are on record for this machine; last, those that ended their process."""
    found: dict[str, tuple[Trial, bool, float]] = {}
    for path in [*sorted(_folder().glob("*.json")), *sorted(_folder().glob("*.running"))]:
        with contextlib.suppress(Exception):  # a damaged pickle may raise anything
            record = json.loads(path.read_bytes())
            trial = pickle.loads(base64.b64decode(record["trial"]))
            if _name(trial, registries[trial.registry]) == path.stem:
                found[path.stem] = trial, record["failure"] == _ENDED.failure, path.stat().st_mtime
    return [trial for trial, *_ in sorted(found.values(), key=lambda entry: entry[1:])]


def _settled(path: Path, trial: Trial, registry: Registry[Any], again: bool) -> Verdict:
    running = path.with_suffix(".running")
    if not again and not os.path.exists(running) and (verdict := _read(path)):
        return verdict
    with _locked(path.with_suffix(".lock")) as is_locked:
        if is_locked:
            with contextlib.suppress(OSError):
                running.replace(path)
        if not again and (verdict := _read(path)):
            return verdict
        if not is_locked:
            return steps.hold(trial, registry, contextlib.nullcontext)
        verdict = steps.hold(trial, registry, lambda: _marked(running, trial))
        if verdict.stands:
            _write(path, trial, verdict)
        return verdict


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Gives False if the folder cannot be written, or the holder is stuck beyond every limit."""
    import fcntl  # not on Windows, where the package must still import

    with contextlib.ExitStack() as files:
        is_locked = False
        with contextlib.suppress(OSError):
            cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = files.enter_context(path.open("w"))
            deadline = time.monotonic() + 2 * steps.COMPILE_SECONDS
            while not is_locked and time.monotonic() < deadline:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    is_locked = True
                except BlockingIOError:
                    time.sleep(_POLL_SECONDS)
        yield is_locked


@contextlib.contextmanager
def _marked(running: Path, trial: Trial) -> Iterator[None]:
    def unmark() -> None:
        with contextlib.suppress(OSError):
            running.unlink()

    atexit.register(unmark)  # for a Ctrl-C that reaches another thread than this one
    try:
        _write(running, trial, _ENDED)
        yield
    finally:
        unmark()
        atexit.unregister(unmark)


def _read(path: Path) -> Verdict | None:
    try:
        return Verdict(json.loads(path.read_bytes())["failure"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _write(path: Path, trial: Trial, verdict: Verdict) -> None:
    record = {
        "kernel": trial.kernel,
        "chip": trial.chip.kind,
        "variant": str(trial),
        "failure": verdict.failure,
        "trial": base64.b64encode(pickle.dumps(trial)).decode(),
    }
    partial = path.with_suffix(".partial")
    with contextlib.suppress(OSError):  # the next process then holds the trial again
        with partial.open("w") as file:
            json.dump(record, file, indent=1)
            file.flush()
            os.fsync(file.fileno())  # a hung chip may take the machine with it
        partial.replace(path)


def _name(trial: Trial, registry: Registry[Any]) -> str:
    backend = registry.named(trial.backend)
    assert backend is not None and backend.hardware is not None
    driver = backend.hardware.device(trial.chip).client.platform_version
    return _digest(repr((trial, driver, backend.hardware.software())).encode())


def _folder() -> Path:
    return cache_directory() / "trials" / _version()


@functools.cache
def _version() -> str:
    """Of jax and of the package's source."""
    return _digest(b"".join([compat.VERSIONS.encode(), *_sources(str(PACKAGE))]))


def _sources(folder: str) -> Iterator[bytes]:
    """By the fewest system calls, since every process's first trace waits for all these files."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(".py"):
            file = os.open(entry.path, os.O_RDONLY)
            while content := os.read(file, 2**16):
                yield content
            os.close(file)
        elif entry.name not in _WITHOUT_KERNELS and entry.is_dir():
            yield from _sources(entry.path)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]
