"""The XLA back end, which takes every call."""

from jaxaclnn.dispatch import Backend
from jaxaclnn.moe.problem import GRADIENT_FIELDS, Forward, RowSum, RowSums, WeightGradient
from jaxaclnn.moe.xla import passes
from jaxaclnn.moe.xla.tiles import GroupedMatmulTiles, default_tiles

FORWARD = Backend[Forward](
    "xla",
    lambda: passes.forward,
    GRADIENT_FIELDS,
    None,
    GroupedMatmulTiles,
    default_tiles,
)
WEIGHT_GRADIENT: Backend[WeightGradient] = FORWARD.for_pass(lambda: passes.weight_gradient)
ROW_SUMS: Backend[RowSums] = FORWARD.for_pass(
    lambda: passes.row_sums, honours=frozenset(RowSum._fields)
)
