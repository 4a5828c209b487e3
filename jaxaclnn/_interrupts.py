"""Ctrl-C in `python -m jaxaclnn.demo`. In any other program, importing this does nothing.

Python imports the package, and jax with it, before the demo's own code, so this comes first.
"""

import os
import re
import signal
import sys
import traceback
from types import FrameType

# These wait with something to take back: a trial's mark against its kernel, a build's folder.
_MUST_UNWIND = frozenset({"jaxaclnn.dispatch.trials.verdicts", "jaxaclnn.ffi.cache"})


def _end(number: int, frame: FrameType | None) -> None:
    """Elsewhere a `KeyboardInterrupt` can be lost in a callback, or wait for a download."""
    if any(x.f_globals.get("__name__") in _MUST_UNWIND for x, _ in traceback.walk_stack(frame)):
        raise KeyboardInterrupt
    os._exit(128 + number)


def _demo_is_starting() -> bool:
    """While Python looks for the module, "-m" stands in `sys.argv` in place of its name."""
    if sys.argv[:1] != ["-m"] or len(sys.orig_argv) <= len(sys.argv):
        return False
    return bool(re.fullmatch(r"(-\w*m)?jaxaclnn\.demo", sys.orig_argv[-len(sys.argv)]))


# A shell has its background jobs ignore Ctrl-C, and they should go on doing so.
if _demo_is_starting() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _end)
