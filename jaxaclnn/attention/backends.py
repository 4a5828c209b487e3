"""Attention's back ends, from the most preferred, and the passes that run on them."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxaclnn import dispatch
from jaxaclnn.attention import reference
from jaxaclnn.attention.ampere import backend as ampere
from jaxaclnn.attention.ampere.tiles import AmpereAttentionTiles
from jaxaclnn.attention.ascend import backend as ascend
from jaxaclnn.attention.cpu import backend as cpu
from jaxaclnn.attention.hopper import backend as hopper
from jaxaclnn.attention.hopper.tiles import GpuAttentionTiles
from jaxaclnn.attention.problem import (
    ALL_BUT_TABLES,
    TABLES,
    Backward,
    Forward,
    Operands,
    Problem,
    Result,
)
from jaxaclnn.attention.tpu import backend as tpu
from jaxaclnn.attention.tpu.tiles import TpuAttentionTiles
from jaxaclnn.attention.xla import backend as xla
from jaxaclnn.attention.xla.tiles import AttentionTiles
from jaxaclnn.dispatch import Backend, Plan, Request
from jaxaclnn.dispatch.layouts import NamedAxes

_REFERENCE = Backend[Forward]("reference", lambda: reference.forward, ALL_BUT_TABLES | TABLES)
FORWARD: tuple[Backend[Forward], ...] = (
    ascend.FORWARD,
    tpu.FORWARD,
    hopper.FORWARD,
    ampere.FORWARD,
    cpu.FORWARD,
    xla.FORWARD,
    _REFERENCE,
)
BACKWARD: tuple[Backend[Backward], ...] = (
    ascend.BACKWARD,
    tpu.BACKWARD,
    hopper.BACKWARD,
    ampere.BACKWARD,
    cpu.BACKWARD,
    xla.BACKWARD,
    _REFERENCE.for_pass(lambda: reference.backward),
)
Implementation = (
    str | AttentionTiles | TpuAttentionTiles | GpuAttentionTiles | AmpereAttentionTiles | None
)


def request(operator: str, implementation: Any, split: NamedAxes | None = None) -> Request:
    return replace(dispatch.request(operator, implementation, FORWARD), split=split)


@dataclass(frozen=True)
class Planned:
    """Both passes of a call, of which the first has its plan. The other may never be traced."""

    first: Plan

    def forward(self, problem: Problem, operands: Operands) -> Result:
        return self.first.run(problem, operands)

    def backward(
        self,
        problem: Problem,
        operands: Operands,
        result: Result,
        d_out: jax.Array,
        d_lse: jax.Array,
        wanted: Collection[str],
    ) -> Operands:
        plan = dispatch.choose(self.first.request, BACKWARD, problem, operands)
        return plan.run(problem, operands, result, d_out, d_lse, wanted=wanted)
