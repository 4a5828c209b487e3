"""The processor that a call is being traced for."""

import re
from dataclasses import dataclass
from typing import Any

import jax

LANES = 128  # of a TPU's vector registers
SHARED_BYTES = 226 * 1024  # the 227 KiB that a block may have on Hopper, less room for barriers

_MIB = 2**20
_TPU_NAMES = {
    "TPU v5 lite": "v5e",
    "TPU v5e": "v5e",
    "TPU v5": "v5p",
    "TPU v5p": "v5p",
    "TPU v6 lite": "v6e",
    "TPU v6e": "v6e",
    "TPU7x": "7x",
}
# The public plugin's back end has the first name, and its client the second.
ASCEND_PLATFORMS = ("ascend", "ASCEND")
_VMEM_BYTES = {"v5e": 128 * _MIB, "v5p": 64 * _MIB, "v6e": 128 * _MIB, "7x": 64 * _MIB}


@dataclass(frozen=True)
class Chip:
    """A kind of device, by the name that JAX gives it."""

    kind: str

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def tpu(self) -> str | None:
        """One of v5e, v5p, v6e and 7x; None for a chip that the TPU kernels do not serve."""
        return _TPU_NAMES.get(self.kind)

    @property
    def vmem_bytes(self) -> int:
        """The vector memory of one of a TPU's cores."""
        return _VMEM_BYTES[_TPU_NAMES[self.kind]]

    @property
    def multiprocessors(self) -> int:
        """Of a Hopper GPU. A wrong count costs time only, since no block waits for another."""
        if re.search(r"\bH20\b", self.kind):
            return 78
        return 114 if "PCIe" in self.kind else 132

    @property
    def is_hopper(self) -> bool:
        # By name, since an abstract device carries no compute capability.
        return re.search(r"\bG?H(20|100|200|800)\b", self.kind) is not None

    @property
    def is_ascend(self) -> bool:
        device = ascend_device()
        return device is not None and device.device_kind == self.kind


# What the interpreters stand in for.
V5E, H100 = Chip("TPU v5 lite"), Chip("NVIDIA H100 80GB HBM3")


def ascend_device() -> Any:
    """A device of this process from an Ascend PJRT plugin, or None."""
    try:
        return jax.local_devices(backend=ASCEND_PLATFORMS[0])[0]
    except RuntimeError:
        return None


def traced_for(operands: Any = ()) -> Chip:
    """The chip of the current mesh, or else of the mesh of `operands`, or else the default one."""
    arrays = (x for x in jax.tree.leaves(operands) if isinstance(x, jax.Array))
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    for mesh in meshes:
        if mesh.abstract_device is not None:
            return Chip(mesh.abstract_device.device_kind)
    default = jax.config.values["jax_default_device"]
    device = default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
    return Chip(device.device_kind)
