"""The CPU back end, which takes every call once its kernels are loaded."""

import functools
from pathlib import Path

from jaxaclnn.dispatch import Backend
from jaxaclnn.ffi.cpu.kernels import Kernels
from jaxaclnn.moe.cpu import passes
from jaxaclnn.moe.problem import GRADIENT_FIELDS, Forward, WeightGradient

KERNELS = Kernels("grouped_matmul", Path(__file__).parent)
FORWARD = Backend[Forward](
    "cpu",
    lambda: functools.partial(passes.forward, KERNELS.loaded().call),
    GRADIENT_FIELDS,
    KERNELS.hardware,
)
WEIGHT_GRADIENT: Backend[WeightGradient] = FORWARD.for_pass(
    lambda: functools.partial(passes.weight_gradient, KERNELS.loaded().call)
)
