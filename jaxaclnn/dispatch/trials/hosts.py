"""Makes all the processes that share a program pick the same back end.

Each votes in the store of `jax.distributed`. The first to know the outcome writes it under a key
that can be set only once, and all follow that. It is the kernel only if every vote was for it, so
nobody is ever given a kernel that failed on their chip.
"""

import hashlib
import time
from typing import Any

import jax

from jaxaclnn.core import compat
from jaxaclnn.core.sharding import mesh_of

PATIENCE_SECONDS = 120.0
_POLL_SECONDS = 0.05
_FOR_THE_KERNEL = "yes"

# The processes of the mesh, for code that XLA's partitioner has traced, where none is set.
assumed = jax.make_user_context(None)
_missed: list[tuple[str, int]] = []  # the last vote that ran out of time, and how many it needed


def processes_of(mesh: Any) -> tuple[int, ...]:
    return tuple(sorted({device.process_index for device in mesh.devices.flat}))


def voters(arrays: Any) -> tuple[int, ...]:
    """The processes that build the program that is being traced; all, if that cannot be told."""
    if assumed.value is not None:
        return assumed.value
    if jax.process_count() == 1 or mesh_of(arrays).size <= 1:
        return (jax.process_index(),)
    mesh = compat.concrete_mesh()
    return tuple(range(jax.process_count())) if mesh is None else processes_of(mesh)


def objection(
    question: str, processes: tuple[int, ...], own: str | None, *, votes: bool = True
) -> str | None:
    """Why another of the `processes` keeps the kernel out, given this one's `own` reason."""
    store, me = compat.distributed_store(), jax.process_index()
    if store is None:
        return "without jax.distributed.initialize, its processes cannot hear each other"
    folder = f"jaxaclnn/{hashlib.sha256(repr((question, processes)).encode()).hexdigest()}"

    def propose(outcome: str) -> None:
        try:
            store.key_value_set(f"{folder}/outcome", outcome)
        except jax.errors.JaxRuntimeError as error:
            if "ALREADY_EXISTS" not in str(error):  # which says that another process was first
                raise

    if votes:
        if own is not None:  # before it is counted, so that nobody can propose the kernel
            propose(f"in process {me}, {own}")
        store.key_value_set(f"{folder}/{me}", "here", allow_overwrite=True)
    if own is not None:
        return None
    # Processes that never came to the last vote are running other programs.
    are_away = any(len(_entries(store, earlier)) <= count for earlier, count in _missed)
    deadline = time.monotonic() + PATIENCE_SECONDS * (not are_away)
    while "outcome" not in (entries := _entries(store, folder)):
        absent = [process for process in processes if str(process) not in entries]
        if not votes:
            return None
        if not absent:
            propose(_FOR_THE_KERNEL)
        elif time.monotonic() >= deadline:
            _missed[:] = [(folder, len(processes))]
            propose(
                f"process {absent[0]} did not trace the call within {PATIENCE_SECONDS:g} s; if the "
                "mesh does not span all processes, set it with jax.set_mesh"
            )
        else:
            time.sleep(_POLL_SECONDS)
    return None if entries["outcome"] == _FOR_THE_KERNEL else entries["outcome"]


def _entries(store: Any, folder: str) -> dict[str, str]:
    return {key.rpartition("/")[2]: value for key, value in store.key_value_dir_get(folder)}
