"""How the handlers are built."""

from pathlib import Path

from jaxaclnn.ffi import cache
from jaxaclnn.ffi.build import Recipe, Unit

SOURCE = Path(__file__).with_name("handler.cc")


def library() -> Path:
    """The compiled handlers, built now unless they are in the cache."""
    return cache.library(Recipe("ascend", (Unit((SOURCE,), ("-O1",)),), link_flags=("-ldl",)))
