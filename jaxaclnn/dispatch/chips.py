"""The chips that the kernels know, with their constants, and the one that a call is traced for."""

import contextlib
import functools
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxaclnn.core.compat import setting
from jaxaclnn.core.sharding import meshes_of

LANES = 128  # of a TPU's vector registers
SUBLANES = 8
SHARED_BYTES = 227 * 1024  # the most shared memory that a block may have on Hopper
HOPPER_CAPABILITY = 9, 0
# The community plugin's back end has the first name and its client the second. Huawei's is npu.
ASCEND_PLATFORMS = ("ascend", "ASCEND", "npu")
_MIB = 2**20
_USUAL_MULTIPROCESSORS = 100


class Tpu(NamedTuple):
    name: str
    vmem_bytes: int  # of one core
    matrix_width: int  # of a matrix unit
    native_e4m3: bool = False
    cores: int = 1  # that one kernel can spread over


# The most shared memory that a block may have, in KiB. A multiprocessor has 1 more.
_SHARED_KIB: dict[tuple[int, ...], int] = {
    **dict.fromkeys([(8, 0), (8, 7)], 163),
    **dict.fromkeys([(8, 6), (8, 9), (12, 0), (12, 1)], 99),
    **dict.fromkeys([HOPPER_CAPABILITY, (10, 0), (10, 3), (11, 0)], SHARED_BYTES // 1024),
}


class Gpu(NamedTuple):
    capability: tuple[int, ...]
    multiprocessors: int  # a wrong count costs time only, since no block waits for another

    @property
    def shared_bytes(self) -> int:
        """The most that a block may have."""
        return _SHARED_KIB[self.capability] * 1024

    def shared_bytes_of_each(self, blocks: int) -> int:
        """Of so many blocks on one multiprocessor, which keeps 1 KiB for each."""
        return (self.shared_bytes + 1024) // blocks - 1024


_HOPPERS = r"\bG?H(100|200|800)[A-Z]*\b"  # a virtual GPU has a suffix, as in "H100L-2-24C"
# By name, for an abstract device that this process does not have. The first match counts.
_CHIPS: dict[str, Tpu | Gpu] = {
    r"^TPU v5( lite|e)$": Tpu("v5e", 128 * _MIB, LANES),
    r"^TPU v5p?$": Tpu("v5p", 64 * _MIB, LANES, cores=2),
    r"^TPU v6( lite|e)$": Tpu("v6e", 128 * _MIB, 2 * LANES),
    r"^TPU7x?$": Tpu("7x", 64 * _MIB, 2 * LANES, native_e4m3=True),
    # A MIG instance of n slices, as in "MIG 3g.40gb", has at least 14 multiprocessors for each.
    **{rf"{_HOPPERS}.*MIG {n}g": Gpu((9, 0), 14 * n) for n in range(1, 5)},
    r"\bH20\b": Gpu((9, 0), 78),
    rf"{_HOPPERS}.*PCIe": Gpu((9, 0), 114),
    _HOPPERS: Gpu((9, 0), 132),
    r"^(NVIDIA|GRID) A(100|800)[A-Z]*\b": Gpu((8, 0), 108),
    r"^NVIDIA A30\b": Gpu((8, 0), 56),
    r"^NVIDIA L4\b": Gpu((8, 9), 58),
    r"^NVIDIA (L20|L40S?|GeForce RTX 40\d0|RTX \d{3,4}.* Ada)\b": Gpu((8, 9), 128),
    r"^NVIDIA (A(2|10G?|16|40)|GeForce RTX 30\d0|RTX A\d{3,4})\b": Gpu((8, 6), 80),
    r"^NVIDIA G?B[12]00\b": Gpu((10, 0), 148),
    r"^NVIDIA G?B300\b": Gpu((10, 3), 148),
    r"^NVIDIA (GeForce RTX 50\d0|RTX PRO \d+.* Blackwell)\b": Gpu((12, 0), 170),
}
SMALLEST_VMEM_BYTES = min(x.vmem_bytes for x in _CHIPS.values() if isinstance(x, Tpu))


@dataclass(frozen=True)
class Chip:
    """A kind of device, by the name that JAX gives it."""

    kind: str

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def is_tpu(self) -> bool:
        """Whether it is one that the TPU kernels serve."""
        return isinstance(self._constants, Tpu)

    @property
    def is_hopper(self) -> bool:
        return self.is_gpu and self.gpu.capability == HOPPER_CAPABILITY

    @property
    def is_gpu(self) -> bool:
        """Whether it is one of NVIDIA's that some kernels serve."""
        return isinstance(self._constants, Gpu)

    @property
    def is_ascend(self) -> bool:
        device = ascend_device()
        return device is not None and device.device_kind == self.kind

    @property
    def is_partitioned_by_callback(self) -> bool:
        """Whether its compiler can be told how to split a call over automatic mesh axes."""
        return not (self.kind.startswith("TPU") or self.is_ascend)

    @property
    def tpu(self) -> Tpu:
        """Its constants, or those of the chip that the interpreter stands in for."""
        return self._constants if isinstance(self._constants, Tpu) else V5E.tpu

    @property
    def gpu(self) -> Gpu:
        """Likewise."""
        return self._constants if isinstance(self._constants, Gpu) else H100.gpu

    @property
    def _constants(self) -> Tpu | Gpu | None:
        named = next((x for pattern, x in _CHIPS.items() if re.search(pattern, self.kind)), None)
        device: Any = next((x for x in cuda_devices() if x.device_kind == self.kind), None)
        if not hasattr(device, "compute_capability"):
            return named
        capability = tuple(map(int, device.compute_capability.split(".")))
        usual = named.multiprocessors if isinstance(named, Gpu) else _USUAL_MULTIPROCESSORS
        found = Gpu(capability, getattr(device, "core_count", usual))
        return found if capability in _SHARED_KIB else None


# What the interpreters stand in for.
V5E, H100, A100 = map(Chip, ["TPU v5 lite", "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"])


@functools.cache
def cuda_devices() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def ascend_device() -> Any:
    """A device of this process from an Ascend PJRT plugin, or None."""
    for platform in ASCEND_PLATFORMS:
        with contextlib.suppress(RuntimeError):
            return jax.local_devices(backend=platform)[0]
    return None


@functools.cache
def cpu_features() -> frozenset[str]:
    """This processor's instruction sets in lower case, as its system names them, if it tells."""
    try:
        if sys.platform == "darwin":
            command = ["/usr/sbin/sysctl", "hw.optional"]
            listed = subprocess.run(command, capture_output=True, text=True).stdout
            return frozenset(re.findall(r"(?m)(\w+): 1$", listed.lower()))
        line = re.search(r"(?m)^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text())
    except OSError:
        return frozenset()
    return frozenset(line[1].split() if line else ())


# For code that XLA's partitioner has traced, where no mesh tells the chip.
assumed = jax.make_user_context(None)


def traced_for(operands: Any = ()) -> Chip:
    """The chip of the current mesh, or else of the mesh of `operands`, or else the default one."""
    if assumed.value is not None:
        return assumed.value
    for mesh in meshes_of(operands):
        if mesh.abstract_device is not None:
            return Chip(mesh.abstract_device.device_kind)
    default = setting("jax_default_device")
    device = default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
    return Chip(device.device_kind)
