"""The XLA back end, which takes every call."""

from jaxaclnn.attention.problem import ALL_BUT_TABLES, TABLES, Backward, Forward
from jaxaclnn.attention.xla import passes
from jaxaclnn.attention.xla.tiles import AttentionTiles, default_tiles
from jaxaclnn.dispatch import Backend

FORWARD = Backend[Forward](
    "xla", lambda: passes.forward, ALL_BUT_TABLES | TABLES, None, AttentionTiles, default_tiles
)
BACKWARD: Backend[Backward] = FORWARD.for_pass(lambda: passes.backward)
