"""The MX matmul's back ends, from the most preferred."""

from typing import Any

from jaxaclnn import dispatch
from jaxaclnn.dispatch import Backend, Registry, Request
from jaxaclnn.mx import reference, sample
from jaxaclnn.mx.ampere import backend as ampere
from jaxaclnn.mx.ascend import backend as ascend
from jaxaclnn.mx.cpu import backend as cpu
from jaxaclnn.mx.hopper import backend as hopper
from jaxaclnn.mx.hopper.tiles import GpuMXTiles
from jaxaclnn.mx.problem import FIELDS, Forward
from jaxaclnn.mx.tpu import backend as tpu
from jaxaclnn.mx.tpu.tiles import TpuMXTiles
from jaxaclnn.mx.xla import backend as xla

FORWARD = Registry[Forward](
    "the MX matmul",
    (
        ascend.FORWARD,
        tpu.FORWARD,
        hopper.FORWARD,
        ampere.FORWARD,
        cpu.FORWARD,
        xla.FORWARD,
        Backend("reference", lambda: reference.forward, FIELDS),
    ),
    sample.FORWARD,
)
Implementation = str | TpuMXTiles | GpuMXTiles | None


def request(operator: str, implementation: Any) -> Request:
    return dispatch.request(operator, implementation, FORWARD)
