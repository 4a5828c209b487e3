"""Memory, warps and blocks, in the least forgiving order that a GPU may choose.

A warp runs alone up to the next barrier, and a `cp.async` spoils its target at once and lands at
its wait. What was never written is NaN. An access that is unaligned or outside an array fails.
"""

import re
from typing import NamedTuple

import numpy as np

from tests.compiled.simulator import arithmetic
from tests.compiled.simulator.arithmetic import LANES, TYPES

_WARPS = 4
_GAP = 2**20  # between two arrays, the first of which is shared memory


class Instruction(NamedTuple):
    guard: str | None
    name: str
    modifiers: list
    operands: list  # a vector is a list


def parse(ptx):
    """The instructions, and the place of each label."""
    program, labels = [], {}
    for line in re.sub(r"//.*", "", ptx).replace(";", ";\n").splitlines():
        if label := re.match(r"\s*(\$L\w+):", line):
            labels[label[1]] = len(program)
        elif found := re.match(r"[\s{]*(?:@(\S+)\s+)?([a-z][\w.:]*)(\s.*|);", line):
            name, *modifiers = found[2].split(".")
            listed = re.findall(r"\{.*?\}|[^,\s][^,]*", found[3])
            operands = [re.findall(r"[^{},\s]+", x) if x[0] == "{" else x.strip() for x in listed]
            program.append(Instruction(found[1], name, modifiers, operands))
    return program, labels


class Memory:
    def __init__(self, arrays):
        sizes = np.array([x.nbytes for x in arrays])
        self.starts = np.cumsum([_GAP, *(sizes[:-1] // _GAP + 2) * _GAP])
        self.stops = self.starts + sizes
        self.bytes = np.zeros(self.stops[-1], "u1")
        for number, x in enumerate(arrays):
            self.array(number)[:] = np.frombuffer(x.tobytes(), "u1")

    def array(self, number):
        return self.bytes[self.starts[number] : self.stops[number]]

    def places(self, addresses, size):
        addresses = addresses.astype("i8")
        owners = np.searchsorted(self.starts, addresses, "right") - 1
        inside = (owners >= 0) & (addresses + size <= self.stops[owners])
        assert inside.all(), f"{addresses[~inside]} lie outside {self.starts} to {self.stops}"
        assert not (addresses % size).any(), "unaligned"
        return addresses[:, None] + np.arange(size)


class Warp:
    def __init__(self, memory, known):
        self.memory, self.registers = memory, known
        self.started, self.groups = [], []  # of copies on their way

    def read(self, operand):
        if isinstance(operand, list):
            return [self.read(x) for x in operand]
        if operand[0] == "!":
            return self.read(operand[1:]) ^ 1
        if operand[0] == "[":
            return sum(self.read(operand[1:-1].replace(" ", "").split("+")))
        if operand not in self.registers:
            self.registers[operand] = self._constant(operand)
        return self.registers[operand]

    def _constant(self, text):
        if text[0] == "%" or text[0].isalpha():  # a register that nothing has written
            return np.full(32, 2**64 - 1, "u8")
        number = int(text[2:], 16) if text.startswith("0f") else int(text.rstrip("U"), 0)
        return np.full(32, number % 2**64, "u8")

    def write(self, target, bits, active):
        if isinstance(target, list):
            for name, x in zip(target, bits, strict=True):
                self.write(name, x, active)
        elif target != "_":
            self.registers[target] = np.where(active, bits, self.read(target))

    def run(self, program, labels):
        """Yields at each barrier. Of lanes that have parted, those furthest behind go first."""
        places = np.zeros(32, int)
        while (place := places.min()) < len(program):
            (guard, name, modifiers, operands), active = program[place], places == place
            places += active
            if guard:
                active &= self.read(guard) != 0
            if name in ("bra", "ret"):
                places[active] = labels[operands[0]] if operands else len(program)
            elif name == "bar":
                assert active.all()
                if "warp" not in modifiers:
                    yield place
            elif name == "elect":
                assert active.all()
                self.write(operands[0].split("|"), np.array([0 * LANES, LANES == 0], "u8"), active)
            elif name == "cp":
                self._copy(modifiers[1], operands, active)
            elif active.any() and name != "fence":  # for mbarriers, of which there are none
                self._execute(name, modifiers, *operands, active=active)
        assert not self.started and not any(self.groups), "a copy outlives its block"

    def _execute(self, name, modifiers, target, *sources, active):
        memory, inputs = self.memory, self.read(list(sources))
        if name in ("mma", "ldmatrix", "shfl"):
            assert active.all()
        if name == "st":
            data = np.stack(np.atleast_2d(*inputs), 1).astype(f"u{TYPES[modifiers[-1]].itemsize}")
            data = data.view("u1")[active]
            memory.bytes[memory.places(self.read(target)[active], data.shape[1])] = data
            return
        if name == "mma":
            result = arithmetic.mma(modifiers, *inputs)
        elif name == "ldmatrix":
            rows = memory.bytes[memory.places(inputs[0][: 8 * len(target)], 16)]
            result = arithmetic.matrices(rows, len(target), "trans" in modifiers)
        elif name == "shfl":
            lanes = inputs[1].astype(int) % 32
            result = inputs[0][{"bfly": LANES ^ lanes, "idx": lanes}[modifiers[1]]]
        elif name == "ld":
            result = self._load(modifiers, target, *inputs, active)
        elif isinstance(target, list):  # a mov that unpacks
            result = arithmetic.parts(*inputs, len(target), int(modifiers[0][1:]) // len(target))
        elif isinstance(sources[0], list):
            result = arithmetic.joined(*inputs, int(modifiers[0][1:]) // len(sources[0]))
        else:
            result = arithmetic.compute(name, modifiers, *inputs)
        self.write(target, result, active)

    def _load(self, modifiers, target, addresses, active):
        if modifiers[0].startswith("param"):
            return addresses
        kind, is_vector = modifiers[-1], isinstance(target, list)
        size = TYPES[kind].itemsize * (len(target) if is_vector else 1)
        data = np.zeros((32, size), "u1")
        data[active] = self.memory.bytes[self.memory.places(addresses[active], size)]
        words = arithmetic.bits_of(data.view(TYPES[kind]).T, kind)
        return words if is_vector else words[0]

    def _copy(self, action, operands, active):
        memory = self.memory
        if action == "commit_group":
            self.groups.append(self.started)
            self.started = []
        elif action == "wait_group":
            while len(self.groups) > int(operands[0]):
                for places, data in self.groups.pop(0):
                    memory.bytes[places] = data
        else:
            size, (target, source, *sizes) = int(operands[2]), self.read(operands)
            places, wanted = memory.places(target[active], size), sizes[-1][active] != 0
            data = np.zeros(places.shape, "u1")
            data[wanted] = memory.bytes[memory.places(source[active][wanted], size)]
            memory.bytes[places] = 255
            self.started.append((places, data))


def launch(ptx, grid, shared_bytes, arrays):
    """Runs blocks of one warpgroup, and gives `arrays` as they are afterwards."""
    (program, labels), memory = parse(ptx), Memory([np.zeros(shared_bytes, "u1"), *arrays])
    names = [re.search(r"__dynamic_shmem\w*|$", ptx)[0], *re.findall(r"\.param .* (\w+),?\n", ptx)]
    for block in np.ndindex(*grid):
        memory.array(0)[:] = 255
        known = dict(zip(names, memory.starts, strict=True))
        known |= {f"%ctaid.{axis}": n for axis, n in zip("xyz", [*block[::-1], 0, 0], strict=False)}
        warps = []
        for number in range(_WARPS):
            own = known | {"%tid.x": 32 * number + LANES}
            registers = {name: np.full(32, x, "u8") for name, x in own.items()}
            warps.append(Warp(memory, registers).run(program, labels))
        with np.errstate(all="ignore"):
            for barriers in zip(*warps, strict=True):
                assert len(set(barriers)) == 1
    return [memory.array(n + 1).view(x.dtype).reshape(x.shape) for n, x in enumerate(arrays)]
