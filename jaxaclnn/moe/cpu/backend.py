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
    refusal=lambda _, p: (
        "not yet" if hasattr(p.weights, "element") and not p.multiplies_integers else None
    ),
)
WEIGHT_GRADIENT: Backend[WeightGradient] = FORWARD.for_pass(
    lambda: functools.partial(passes.weight_gradient, KERNELS.loaded().call)
)
