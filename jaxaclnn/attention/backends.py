"""Attention's back ends, from the most preferred, and the passes that run on them."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxaclnn import dispatch
from jaxaclnn.attention import reference, sample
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
    result_shapes,
)
from jaxaclnn.attention.tpu import backend as tpu
from jaxaclnn.attention.tpu.tiles import TpuAttentionTiles
from jaxaclnn.attention.xla import backend as xla
from jaxaclnn.attention.xla.tiles import AttentionTiles
from jaxaclnn.dispatch import Backend, Plan, Registry, Request
from jaxaclnn.dispatch.layouts import NamedAxes

_REFERENCE = Backend[Forward]("reference", lambda: reference.forward, ALL_BUT_TABLES | TABLES)
FORWARD = Registry[Forward](
    "attention's forward pass",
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
BACKWARD = Registry[Backward](
    "attention's backward pass",
    (
        ascend.BACKWARD,
        tpu.BACKWARD,
        hopper.BACKWARD,
        ampere.BACKWARD,
        cpu.BACKWARD,
        xla.BACKWARD,
        _REFERENCE.for_pass(lambda: reference.backward),
    ),
    sample.BACKWARD,
)
Implementation = (
    str | AttentionTiles | TpuAttentionTiles | GpuAttentionTiles | AmpereAttentionTiles | None
)


def request(operator: str, implementation: Any, split: NamedAxes | None = None) -> Request:
    return replace(dispatch.request(operator, implementation, FORWARD), split=split)


def plan_forward(request: Request, problem: Problem, operands: Operands) -> Plan:
    return dispatch.choose(request, FORWARD, problem, operands)


def plan_backward(
    request: Request, problem: Problem, operands: Operands, wanted: Collection[str] = ()
) -> Plan:
    result = result_shapes(operands)
    more = result, result.out, result.row_sum
    learned = tuple(name for name in ("bias", "slopes") if name in wanted)  # no other needs code
    return dispatch.choose(request, BACKWARD, problem, operands, more=more, wanted=learned)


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
        """Two back ends round a large logit differently, so the weights come from only one."""
        request = replace(self.first.request, earlier=self.first.backend.name)
        plan = plan_backward(request, problem, operands, wanted)
        if plan.backend.name != request.earlier and not problem.shares_statistics:
            assert self.first.portable is not None
            result = self.first.portable.run(problem, operands)
        return plan.run(problem, operands, result, d_out, d_lse, wanted=wanted)
