"""What a compiled GPU program launches, and the bytes that each launch moves. Nothing is run.

A launch is taken to write its results once and to read its operands once, or only the parts that
it slices or gathers. Caches are left out, and so are the bodies of loops and conditionals.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_LAUNCH_NOTHING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_WAIT_FOR_THE_HOST = {"while", "conditional"}
_READ_A_PART = {"slice", "dynamic-slice", "gather"}


@dataclass(frozen=True)
class Launch:
    name: str  # XLA's, or the kernel's
    origin: str  # the JAX operation that it ends in
    size: int  # in bytes
    is_kernel: bool


@dataclass(frozen=True)
class Traffic:
    launches: tuple[Launch, ...]
    waits: int  # loops and conditionals
    scratch_bytes: int

    @property
    def outside_kernels(self) -> int:
        return sum(launch.size for launch in self.launches if not launch.is_kernel)


def of(compiled: Any) -> Traffic:
    (module,) = compiled.runtime_executable().hlo_modules()
    bodies = {x.name: [_Step(step) for step in x.instructions()] for x in module.computations()}
    entry = re.search(r"(?m)^ENTRY %?(\S+)", compiled.as_text())[1]
    steps = list(_flattened(entry, bodies))
    launches = (_launch(step, bodies) for step in steps if step.launches)
    waits = sum(step.opcode in _WAIT_FOR_THE_HOST for step in steps)
    return Traffic(tuple(launches), waits, compiled.memory_analysis().temp_size_in_bytes)


class _Step:
    """An HLO instruction."""

    def __init__(self, instruction: Any) -> None:
        self._instruction, self.text = instruction, instruction.to_string()
        shape, self.opcode = re.search(r" = (.*?) ([a-z][a-z-]*)\(", self.text).groups()
        arrays = re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
        self.name, self.size = instruction.name, sum(_bytes(*array) for array in arrays)

    def attribute(self, name: str) -> str:
        found = re.search(rf'\b{name}=["%]?([^",\s]+)', self.text)
        return found[1] if found else ""

    @property
    def operands(self) -> list["_Step"]:
        return [_Step(x) for x in self._instruction.operands()]

    @property
    def users(self) -> list["_Step"]:
        return [_Step(x) for x in self._instruction.users()]

    @property
    def launches(self) -> bool:
        allocates = self.attribute("custom_call_target") == "AllocateBuffer"
        return not (allocates or self.opcode in _LAUNCH_NOTHING | _WAIT_FOR_THE_HOST)


def _bytes(bits: str, dimensions: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", dimensions))) * int(bits or 8) // 8


def _flattened(name: str, bodies: dict[str, list[_Step]]) -> Iterator[_Step]:
    for step in bodies[name]:
        if step.opcode == "call":
            yield from _flattened(step.attribute("to_apply"), bodies)
        else:
            yield step


def _launch(step: _Step, bodies: dict[str, list[_Step]]) -> Launch:
    if step.opcode == "fusion":
        inputs = (x for x in bodies[step.attribute("calls")] if x.opcode == "parameter")
        read = sum(map(_read_from, inputs))
    else:
        read = sum(x.size for x in step.operands)
    origin = step.attribute("op_name").rpartition("/")[2]
    if not step.attribute("custom_call_target").startswith("mosaic_gpu"):
        return Launch(step.name, origin, read + step.size, False)
    in_place = "output_to_operand_aliasing" in step.text
    name = re.search(r"jaxaclnn_[a-z_]*?(?=_mosaic_gpu)|$", step.text)[0] or step.name
    return Launch(name, origin, read + (0 if in_place else step.size), True)


def _read_from(array: _Step) -> int:
    """How much of an array inside a fusion its users read. A gather may read a row many times."""

    def by(user: _Step) -> int:
        if user.opcode == "bitcast" and user.users:
            return _read_from(user)
        is_cut = user.opcode in _READ_A_PART and user.operands[0].name == array.name
        return user.size if is_cut else array.size

    return min(sum(map(by, array.users)), array.size)
