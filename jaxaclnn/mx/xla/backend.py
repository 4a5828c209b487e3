"""The XLA back end, which takes every call."""

from jaxaclnn.dispatch import Backend
from jaxaclnn.mx.problem import FIELDS, Forward
from jaxaclnn.mx.xla import passes

FORWARD = Backend[Forward]("xla", lambda: passes.forward, FIELDS)
