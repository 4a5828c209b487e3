"""Loads a library, and offers its handlers to XLA."""

import ctypes
from pathlib import Path

import jax

from jaxaclnn.ffi.build import Unavailable


def load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(f"the library does not load: {error}") from error


def register(target: str, address: int, platform: str) -> None:
    """Makes the handler at `address` the one for custom calls to `target`."""
    capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(address))
    jax.ffi.register_ffi_target(target, capsule, platform=platform)
