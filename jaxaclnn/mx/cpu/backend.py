"""The CPU back end, which takes every call once its kernel is loaded."""

import functools
from pathlib import Path

from jaxaclnn.dispatch import Backend
from jaxaclnn.ffi.cpu.kernels import Kernels
from jaxaclnn.mx.cpu import passes
from jaxaclnn.mx.problem import FIELDS, Forward

KERNELS = Kernels("mx_matmul", Path(__file__).parent)
FORWARD = Backend[Forward](
    "cpu",
    lambda: functools.partial(passes.forward, KERNELS.loaded().call),
    FIELDS,
    KERNELS.hardware,
)
