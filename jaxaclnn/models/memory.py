"""The host's memory."""

import os
import re
import sys
from pathlib import Path

from jaxaclnn.models.files import ModelError


def require_room(needed: int, what: str, advice: str) -> None:
    """Asked beforehand, since a system that runs out of memory ends the process without a word."""
    if sys.platform == "win32":
        return
    if needed > (present := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise ModelError(
            f"{what} {needed / 1e9:.0f} GB and this machine has {present / 1e9:.0f} GB "
            f"of memory: {advice}"
        )


def peak() -> int | None:
    """The most that this process has held, in bytes; None on Windows."""
    if sys.platform == "win32":
        return None
    if sys.platform == "linux":  # where `getrusage` counts what the parent process held, too
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
