"""Turns `implementation=` into a back end, or into the reason why not."""

from jaxaclnn.dispatch.backends import Backend, Hardware
from jaxaclnn.dispatch.plans import Plan, Request, choose, request

__all__ = ["Backend", "Hardware", "Plan", "Request", "choose", "request"]
