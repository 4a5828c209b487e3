"""Reads the TPU compiler's final schedule. A bundle is about a cycle when no DMA stalls.

Import this before the first compile for a TPU: libtpu reads its dump settings once.
"""

import atexit
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import compilers

_DUMPS = Path(tempfile.mkdtemp(prefix="jaxaclnn-schedules-"))
atexit.register(shutil.rmtree, _DUMPS, ignore_errors=True)
os.environ["LIBTPU_INIT_ARGS"] = f"--xla_jf_dump_to={_DUMPS} --xla_jf_dump_llo_text=true"
_BUNDLE = re.compile(r"(?m)^ *(0x[0-9a-f]+|0) +([A-Z]{2})?: *(>*) *\{(.*)$")


@dataclass(frozen=True)
class Block:
    """Consecutive bundles that no branch enters or leaves."""

    first: int
    bundles: int
    depth: int  # how many loops it is in
    used: dict[str, int]  # slots, by unit
    capacity: dict[str, int]  # slots in one bundle

    def filled(self, unit: str = "MATMUL") -> float:
        return self.used[unit] / (self.capacity[unit] * self.bundles)


def kernels(chip: str, function: Callable[..., Any], *arrays: Any) -> dict[str, list[Block]]:
    """The blocks of each Pallas kernel in `function`, by the kernel's name."""
    text = compilers.compile_for(chip, function, *arrays).as_text()
    names = re.findall(r'(?m)^\s*(?:ROOT )?%(\S+) = .*custom_call_target="tpu_custom_call"', text)
    try:
        return {re.sub(r"\.\d+$", "", name): _blocks(name) for name in names}
    finally:
        for path in _DUMPS.iterdir():
            path.unlink()


def with_matmuls(blocks: list[Block]) -> list[Block]:
    return [block for block in blocks if block.used["MATMUL"]]


def _blocks(kernel: str) -> list[Block]:
    (table,) = _DUMPS.glob(f"*-{kernel}-*-final_hlo-static-per-bundle-utilization.txt")
    (program,) = _DUMPS.glob(f"*-{kernel}-*[0-9]-final_bundles.txt")
    _, units, slots, _, *rows = table.read_text().strip().splitlines()
    capacity = dict(zip(units.split(", "), map(int, slots.split()), strict=True))
    used = np.array([row.split() for row in rows], int)

    cuts, depths = {0, len(used)}, np.zeros(len(used), int)
    for address, mark, loops, instructions in _BUNDLE.findall(program.read_text()):
        number = int(address, 16)
        depths[number:] = len(loops)
        if mark:
            cuts.add(number)
        if "sbr.rel" in instructions:
            cuts.add(number + 1)

    def block(first: int, end: int) -> Block:
        slots_used = dict(zip(capacity, used[first:end].sum(0).tolist(), strict=True))
        return Block(first, end - first, int(depths[first]), slots_used, capacity)

    return list(itertools.starmap(block, itertools.pairwise(sorted(cuts))))
