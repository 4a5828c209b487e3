"""The CPU back end, which takes every call once its kernels are loaded."""

import functools
from pathlib import Path

from jaxaclnn.attention.cpu import passes
from jaxaclnn.attention.problem import ALL_BUT_TABLES, TABLES, Backward, Forward
from jaxaclnn.dispatch import Backend
from jaxaclnn.ffi.cpu.kernels import Kernels

KERNELS = Kernels("attention", Path(__file__).parent)
FORWARD = Backend[Forward](
    "cpu",
    lambda: functools.partial(passes.forward, KERNELS.loaded().call),
    ALL_BUT_TABLES | TABLES,
    KERNELS.hardware,
)
BACKWARD: Backend[Backward] = FORWARD.for_pass(
    lambda: functools.partial(passes.backward, KERNELS.loaded().call)
)
