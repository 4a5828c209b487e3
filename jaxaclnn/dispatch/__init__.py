"""Turns `implementation=` into a back end, or into the reason why not."""

from jaxaclnn.dispatch.backends import Backend, Hardware, Registry
from jaxaclnn.dispatch.plans import Plan, Request, choose, request
from jaxaclnn.dispatch.trials.samples import TileSize

__all__ = ["Backend", "Hardware", "Plan", "Registry", "Request", "TileSize", "choose", "request"]
