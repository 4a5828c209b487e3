"""The grouped matmul's back ends for each pass, from the most preferred."""

from typing import Any

from jaxaclnn import dispatch
from jaxaclnn.dispatch import Backend, Registry, Request
from jaxaclnn.moe import reference, sample
from jaxaclnn.moe.ampere import backend as ampere
from jaxaclnn.moe.ampere.tiles import AmpereGroupedMatmulTiles
from jaxaclnn.moe.ascend import backend as ascend
from jaxaclnn.moe.cpu import backend as cpu
from jaxaclnn.moe.hopper import backend as hopper
from jaxaclnn.moe.hopper.tiles import GpuGroupedMatmulTiles
from jaxaclnn.moe.problem import GRADIENT_FIELDS, Forward, RowSums, WeightGradient
from jaxaclnn.moe.tpu import backend as tpu
from jaxaclnn.moe.tpu.tiles import TpuGroupedMatmulTiles
from jaxaclnn.moe.xla import backend as xla
from jaxaclnn.moe.xla.tiles import GroupedMatmulTiles

_REFERENCE = Backend[Forward]("reference", lambda: reference.forward, GRADIENT_FIELDS)
FORWARD = Registry[Forward](
    "the grouped matmul",
    (
        ascend.FORWARD,
        tpu.FORWARD,
        hopper.FORWARD,
        ampere.FORWARD,
        cpu.FORWARD,
        xla.FORWARD,
        _REFERENCE,
    ),
    sample.FORWARD,
)
WEIGHT_GRADIENT = Registry[WeightGradient](
    "the grouped matmul's weight gradient",
    (
        tpu.WEIGHT_GRADIENT,
        hopper.WEIGHT_GRADIENT,
        ampere.WEIGHT_GRADIENT,
        cpu.WEIGHT_GRADIENT,
        xla.WEIGHT_GRADIENT,
        _REFERENCE.for_pass(lambda: reference.weight_gradient),
    ),
    sample.WEIGHT_GRADIENT,
)
ROW_SUMS = Registry[RowSums](
    "the gradient of gathering rows",
    (hopper.ROW_SUMS, ampere.ROW_SUMS, xla.ROW_SUMS),
    sample.ROW_SUMS,
)
Implementation = (
    str
    | GroupedMatmulTiles
    | TpuGroupedMatmulTiles
    | GpuGroupedMatmulTiles
    | AmpereGroupedMatmulTiles
    | None
)


def request(operator: str, implementation: Any) -> Request:
    return dispatch.request(operator, implementation, FORWARD)


def may_get_gpu_kernels(request: Request) -> bool:
    """Whether a pinned request names a GPU's kernels, or leaves the choice on such a chip."""
    assert request.chip is not None
    names = *hopper.FORWARD.names, *ampere.FORWARD.names
    return request.chip.is_gpu if request.name is None else request.name in names
