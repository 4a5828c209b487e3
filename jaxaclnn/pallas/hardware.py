"""The chips that the Pallas kernels serve, as the dispatch asks about them."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxaclnn.core import compat
from jaxaclnn.dispatch import Hardware, chips
from jaxaclnn.dispatch.chips import Chip

# Room for the barriers, where a kernel does not count them itself.
HOPPER_BUFFER_BYTES = chips.SHARED_BYTES - 1024

compat.settle_jit_cache_key()


@functools.cache
def _software() -> tuple[Any, ...]:
    """JAX's client names libtpu's build and CUDA's runtime, but not NVIDIA's driver."""
    driver = Path("/proc/driver/nvidia/version")
    flags = (os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))
    return driver.read_bytes() if os.access(driver, os.R_OK) else None, *flags


def _few_blocks(tiles: Any) -> Any:
    """So that each takes several tiles of a sample in turn, as it does those of a call."""
    return dataclasses.replace(tiles, blocks=3) if hasattr(tiles, "blocks") else tiles


def _hardware(
    name: str, platform: str, needs: str, serves: Callable[[Chip], bool], interpreted_as: Chip
) -> Hardware:
    def refusal(chip: Chip) -> str | None:
        elsewhere = (
            f"it needs {needs}, and the call is being traced for {chip.kind}; "
            f"'{name}_interpret' runs the same kernel anywhere, slowly"
        )
        return compat.kernel_refusal() or (None if serves(chip) else elsewhere)

    return Hardware(
        (platform,), serves, refusal, interpreted_as, software=_software, sample_tiles=_few_blocks
    )


TPU = _hardware("pallas_tpu", "tpu", "a TPU v5e, v5p, v6e or 7x", lambda x: x.is_tpu, chips.V5E)
HOPPER = _hardware("pallas_gpu", "cuda", "a Hopper GPU", lambda x: x.is_hopper, chips.H100)


def uncompiled_on_tpu(chip: Chip, *_: Any) -> str | None:
    """The default refusal of a kernel that no compiler has met, and so only a trial vouches for."""
    reason = "the kernel has never been compiled, and its trial needs the chip; name it to try it"
    return reason if TPU.device(chip) is None else None


def _absent_gpu(chip: Chip) -> str | None:
    assumed = compat.mosaic_capability() or chip.gpu.capability
    if chip.gpu.capability < chips.HOPPER_CAPABILITY <= assumed:
        return f"Mosaic GPU compiles for {chip.kind} only where that is JAX's default device"
    return None


AMPERE = dataclasses.replace(
    _hardware("pallas_ampere", "cuda", "an NVIDIA GPU since sm_80", lambda x: x.is_gpu, chips.A100),
    serves=lambda x: x.is_gpu and not x.is_hopper,  # which runs them only if they are named
    compiler_refusal=_absent_gpu,
)
# What turns a back end for Hopper into one of the other family. A program for those GPUs is
# exported as XLA, which needs no safety check disabled.
AS_AMPERE: dict[str, Any] = {
    "name": "pallas_ampere",
    "hardware": AMPERE,
    "exported_only_if_named": lambda *_: True,
}
