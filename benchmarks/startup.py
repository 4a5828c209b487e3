"""What importing the library adds to importing jax."""

import subprocess
import sys

from benchmarks import timing
from benchmarks.peers import Ask

_PROGRAM = """
import time
start = time.perf_counter()
import jax
middle = time.perf_counter()
import jaxaclnn
print(middle - start, time.perf_counter() - middle)
"""
_MOST_SECONDS = 0.5


def main(ask: Ask | None) -> None:
    timing.heading("Importing, the best of five new processes")
    runs = [subprocess.check_output([sys.executable, "-c", _PROGRAM]).split() for _ in range(5)]
    theirs, ours = (min(map(float, seconds)) for seconds in zip(*runs, strict=True))
    timing.slowdown(
        "jaxaclnn's time over jax's", ours, theirs, most=round(_MOST_SECONDS / theirs, 2)
    )
