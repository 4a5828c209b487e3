"""Turns CANN's size ranges into reasons."""

from collections.abc import Callable
from typing import Any

from jaxaclnn.errors import AclnnError
from jaxaclnn.vendor.limits import STRICT


def outside(check: Callable[..., None], *sizes: Any) -> str | None:
    """What `check`, one of `vendor.limits`, has against `sizes`."""
    try:
        check(*sizes)
    except AclnnError as error:
        return error.args[0].removesuffix(STRICT)
    return None
