"""Calls to CANN's own operators, through an Ascend PJRT plugin."""

from jaxaclnn.ascend.plugin import export_checks, obstacles

__all__ = ["export_checks", "obstacles"]
