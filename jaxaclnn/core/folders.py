"""Where the package lies, and where it keeps what it has built and found out."""

import os
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


def cache_directory() -> Path:
    if chosen := os.environ.get("JAXACLNN_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxaclnn"
