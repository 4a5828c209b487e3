"""Computes in the middle of a trace. JAX's trace, mesh and settings belong to a thread."""

import atexit
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import jax

Result = TypeVar("Result")
_TICK_SECONDS = 0.1
_EXIT_SECONDS = 5.0


def outside_the_trace(
    function: Callable[[], Result], device: Any, seconds: float | None = None
) -> Result:
    """`function()` on a fresh thread, for `device`. After `seconds` it raises `TimeoutError`."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            with (
                jax.default_device(device),
                jax.disable_jit(False),
                jax.debug_nans(False),
                jax.debug_infs(False),
                jax.check_tracer_leaks(False),
                jax.transfer_guard("allow"),
            ):
                future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    # A daemon, so that a hung kernel cannot keep the process from ending.
    thread = threading.Thread(target=run, name="jaxaclnn", daemon=True)
    finished = threading.Event()
    future.add_done_callback(lambda _: finished.set())
    thread.start()
    try:
        # Ticks are counted and no clock is read, since the process may be suspended.
        for _ in itertools.count() if seconds is None else range(round(seconds / _TICK_SECONDS)):
            if finished.wait(_TICK_SECONDS):
                return future.result()
        raise TimeoutError(f"it had not finished after {seconds:g} s")
    finally:
        if not finished.is_set():  # Python may abort if it exits while a thread is inside XLA
            atexit.register(thread.join, _EXIT_SECONDS)
