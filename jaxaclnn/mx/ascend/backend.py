"""CANN's MX matmul, which takes any size."""

from jaxaclnn.ascend import plugin
from jaxaclnn.dispatch import Backend
from jaxaclnn.mx.ascend import passes
from jaxaclnn.mx.problem import FIELDS, Forward

FORWARD = Backend[Forward](
    "ascend",
    lambda: passes.forward,
    FIELDS,
    plugin.HARDWARE,
    default_refusal=lambda *_: plugin.refusal(plugin.MX_MATMUL),
)
