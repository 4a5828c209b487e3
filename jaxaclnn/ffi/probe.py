"""Tries a handler out, since a registration that returns proves nothing."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax


def failure(trial: Callable[[], None], device: Any) -> str | None:
    """What `trial` raises when it runs on `device`, if anything."""

    def run() -> None:
        with (
            jax.default_device(device),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
        ):
            trial()

    try:
        # On a thread of its own, because the caller is in the middle of a trace.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(run).result()
    except Exception as error:  # a plugin may raise anything
        return str(error).strip() or repr(error)
    return None
