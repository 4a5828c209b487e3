"""Times a race's entrants, and checks at that size too that the back ends agree."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxaclnn.selfcheck.check import verdict_on
from jaxaclnn.selfcheck.races import Race

SECONDS = 240.0  # no entrant starts later, which leaves the last one a minute of five
TOLERANCE = 3e-2  # between two back ends that both round to bfloat16
_ROUNDS = 3
_ROUND_SECONDS = 0.1  # calls are queued, since waiting for a device takes as long as a short one
_MOST_QUEUED = 50


class Lap(NamedTuple):
    entrant: str
    verdict: str  # as a `Row`'s, or "not run"
    seconds: float | None = None
    speedup: float | None = None  # over the peer
    detail: str = ""

    @property
    def failed(self) -> bool:
        return self.verdict in ("MISMATCH", "ERROR")


def laps(race: Race, backends: Sequence[str], deadline: float) -> Iterator[Lap]:
    """The peer's lap, and then each back end's, whose result is compared with the first one's."""
    arrays, first, peer_seconds = functools.cache(race.draw), None, None
    for name in (race.peer_name, *backends):
        if time.monotonic() > deadline:
            yield Lap(name, "not run", detail="out of time")
            continue
        is_peer = name == race.peer_name
        try:
            function = race.peer if is_peer else functools.partial(race.run, name)
            seconds, result = _timed(function, arrays())
        except Exception as error:  # a peer may lack a library, or run out of memory
            verdict, detail = verdict_on(error)
            yield Lap(name, "not run" if is_peer else verdict, detail=detail)
            continue
        if is_peer:
            peer_seconds = seconds
            yield Lap(name, "ok", seconds, 1.0)
            continue
        first = first or (name, result)
        speedup, apart = peer_seconds and peer_seconds / seconds, _difference(result, first[1])
        if apart <= TOLERANCE:
            yield Lap(name, "ok", seconds, speedup)
        else:
            yield Lap(name, "MISMATCH", seconds, speedup, f"{apart:.1e} from {first[0]}")


def _timed(function: Callable[..., Any], arrays: Sequence[Any]) -> tuple[float, Any]:
    """The median seconds of a call after a warm-up, and its result."""
    compiled = jax.jit(function).lower(*arrays).compile()

    def each_of(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            compiled(*arrays)
        jax.block_until_ready(compiled(*arrays))
        return (time.perf_counter() - start) / calls

    result = jax.block_until_ready(compiled(*arrays))
    calls = min(int(_ROUND_SECONDS / each_of(1)) + 1, _MOST_QUEUED)
    return statistics.median(each_of(calls) for _ in range(_ROUNDS)), result


def _difference(got: Any, wanted: Any) -> float:
    """The largest in any array, as a share of its largest magnitude; infinite for NaN."""

    def share(a: jax.Array, b: jax.Array) -> float:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return float(jnp.nan_to_num(jnp.abs(a - b), nan=jnp.inf).max() / jnp.abs(b).max())

    return max(jax.tree.leaves(jax.tree.map(share, got, wanted)))
