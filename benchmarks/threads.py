"""The CPU kernels on two threads against one, each in a process that is given so many cores."""

import contextlib
import functools
import os
import subprocess
import sys

from benchmarks import attention, timing
from benchmarks import grouped_matmul_calls as calls
from benchmarks.peers import Ask

_ROWS, _EXPERTS = 2048, 16
_CASES = {
    "attention, the long mix, forward": lambda: attention.timer(
        attention.ours, attention.MIXES["long"]
    ),
    "attention, the long mix, both passes": lambda: attention.timer(
        attention.ours, attention.MIXES["long"], backward=True
    ),
    "attention, one head of one sequence, both passes": lambda: attention.timer(
        attention.ours, [4096], backward=True, heads=1
    ),
    "W4A8, 2,048 rows": lambda: _w4a8(_EXPERTS),
    "W4A8, 2,048 rows of one expert": lambda: _w4a8(1),
}


def _w4a8(experts: int) -> timing.Timer:
    return timing.timer(
        calls.ours, *calls.draw(calls.Sizes(calls.K, calls.N, experts, 0, 0), _ROWS, "even")
    )


def main(ask: Ask | None) -> None:
    timing.heading("Two threads against one")
    if not hasattr(os, "sched_setaffinity") or len(os.sched_getaffinity(0)) < 2:
        print("  not measured: it takes two cores, and a system that can confine a process to them")
        return

    def seconds(process: subprocess.Popen[str], case: str) -> float:
        assert process.stdin and process.stdout
        print(case, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", "benchmarks.threads"]
        processes = {n: stack.enter_context(subprocess.Popen([*command, n], **pipes)) for n in "12"}
        for case in _CASES:
            taken = timing.race(
                {n: functools.partial(seconds, x, case) for n, x in processes.items()}
            )
            timing.speedup(case, taken["2"], taken["1"], least=1.7)


def _serve(cores: int) -> None:
    """Times each case that is named on stdin. XLA sizes its pool by the cores that it may use."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    timer = functools.lru_cache(1)(lambda case: _CASES[case]())
    for line in sys.stdin:
        print(timer(line.strip())(), flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
