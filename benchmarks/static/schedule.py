"""Reads the TPU compiler's schedule.

The final program leaves out bundles that only wait for a unit. The stage before still has them, and
there a bundle is a cycle when no DMA stalls.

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
os.environ["LIBTPU_INIT_ARGS"] = (
    f"--xla_jf_dump_to={_DUMPS} --xla_jf_dump_llo_text=true "
    "--xla_jf_dump_llo_pass_label_regex=.*(final_bundles|packed-bundles-post-ra|utilization).*"
)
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
    """The final blocks of each Pallas kernel in `function`, by the kernel's name."""
    return stages(chip, function, *arrays)[0]


def stages(chip: str, function: Callable[..., Any], *arrays: Any) -> list[dict[str, list[Block]]]:
    """What `kernels` gives, and then the same with the waits left in."""
    text = compilers.compile_for(chip, function, *arrays).as_text()
    names = re.findall(r'(?m)^\s*(?:ROOT )?%(\S+) = .*custom_call_target="tpu_custom_call"', text)
    try:
        return [
            {re.sub(r"\.\d+$", "", name): _blocks(name, *stage) for name in names}
            for stage in (("final", "final_bundles"), ("pre-delay", "packed-bundles-post-ra"))
        ]
    finally:
        for path in _DUMPS.iterdir():
            path.unlink()


def with_matmuls(blocks: list[Block]) -> list[Block]:
    return [block for block in blocks if block.used["MATMUL"]]


def _blocks(kernel: str, table_stage: str, program_stage: str) -> list[Block]:
    (table,) = _DUMPS.glob(f"*-{kernel}-*-{table_stage}_hlo-static-per-bundle-utilization.txt")
    (program,) = _DUMPS.glob(f"*-{kernel}-*[0-9]-{program_stage}.txt")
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
