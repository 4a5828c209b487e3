"""Tries a handler out, since a registration that returns proves nothing."""

from collections.abc import Callable
from typing import Any

from jaxaclnn.core.threads import outside_the_trace


def failure(call: Callable[[], None], device: Any) -> str | None:
    """What `call` raises when it runs on `device`, if anything."""
    try:
        outside_the_trace(call, device)
    except Exception as error:  # a plugin may raise anything
        return str(error).strip() or repr(error)
    return None
