"""Which calls CANN's attention operators take."""

from jaxaclnn.ascend import plugin
from jaxaclnn.ascend.limits import outside
from jaxaclnn.attention.ascend import options, passes
from jaxaclnn.attention.problem import (
    ALIBI,
    PLAIN,
    RANGES,
    TABLES,
    Backward,
    Forward,
    Operands,
    Problem,
)
from jaxaclnn.dispatch import Backend
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.vendor import limits


def _refusal(chip: Chip, problem: Problem, operands: Operands) -> str | None:
    query, key, value = operands[:3]
    slopes = operands.slopes
    mask, padded = problem.mask, problem.mask_layout == "padded"
    lacks = {
        "has no soft cap": problem.softcap is not None,
        "draws no dropout bits, and takes them only as aclnn's drop_mask": (
            problem.dropout_seed is not None
        ),
        "takes a bias only as aclnn's compressed table": (
            operands.bias is not None and problem.bias_layout != "diagonal"
        ),
        "takes no mask that broadcasts along rows or keys": (
            mask is not None and padded and 1 in mask.shape[2:]
        ),
        "takes a drop mask or a bias only with a mask that all sequences and heads share": (
            options.mask_varies(problem) and options.is_one_call(problem, operands)
        ),
        "takes segments with no dense mask, and with slopes that all rows of the batch share": (
            problem.segments is not None
            and (mask is not None or (slopes is not None and len(slopes) > 1))
        ),
        "is given whole sequences only, not the pieces of a ring": problem.origins is not None,
        f"takes values no wider than the keys, not {value.shape[2]} with {key.shape[2]}": (
            value.shape[2] > key.shape[2]
        ),
    }
    for what, applies in lacks.items():
        if applies:
            return f"CANN's operator {what}"
    sequences = problem.query_offsets.size - 1
    return outside(limits.attention, query.shape, len(key), sequences, problem.prefix is not None)


FORWARD = Backend[Forward](
    "ascend",
    lambda: passes.forward,
    PLAIN
    | (RANGES - {"key_ranges"})
    | ALIBI
    | TABLES
    | {"sinks", "keep_probability", "shared_dropout"},
    plugin.HARDWARE,
    refusal=_refusal,
    default_refusal=lambda *_: plugin.refusal(plugin.ATTENTION),
)
BACKWARD: Backend[Backward] = FORWARD.for_pass(
    lambda: passes.backward, default_refusal=lambda *_: plugin.refusal(plugin.ATTENTION_GRAD)
)
